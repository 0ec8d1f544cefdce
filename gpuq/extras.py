"""Packages that only some features need."""

from importlib import import_module, metadata
from types import ModuleType

_DISTRIBUTION = "gpuq-kernels"


def require(module: str, extra: str, purpose: str) -> ModuleType:
    """Import `module`, or say how to install the extra that brings it."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        # For a name that is installed, pip reads the extras from that copy, wherever it came from.
        if any(metadata.distributions(name=_DISTRIBUTION)):
            advice = f'Run: pip install "{_DISTRIBUTION}[{extra}]"'
        else:
            advice = f'In the gpuq checkout, run: pip install ".[{extra}]"'
        raise ModuleNotFoundError(
            f"{purpose} needs the {module} package. {advice}", name=error.name
        ) from error
