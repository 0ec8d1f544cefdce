"""Packages that only some features need."""

from importlib import import_module
from types import ModuleType


def require(module: str, extra: str, purpose: str) -> ModuleType:
    """Import `module`, or say how to install the extra that brings it."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f'{purpose} needs the {module} package. In the gpuq checkout, run: pip install ".[{extra}]"',
            name=error.name,
        ) from error
