"""The `gpuq` command.

Each module here is a subcommand: its docstring is the help, `add_arguments(parser)` declares its options, and
`run(args)` does the work and returns the exit status. A module whose name starts with `_` is not a command.
"""

import argparse
import io
import os
import pkgutil
import re
import signal
import sys
from collections.abc import Sequence
from importlib import import_module

import gpuq
from gpuq import signals
from gpuq.terminal import printable

# What a bad argument, a bad file, a missing package or an unsuitable GPU raises.
USER_ERRORS = (ValueError, TypeError, OSError, ImportError, RuntimeError, MemoryError)


def main(argv: Sequence[str] | None = None) -> int:
    args = parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):  # the locale may lack a letter of a file's or a class's name
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with signals.raising_on_interrupt():
            status = import_module(f"{__name__}.{args.command}").run(args)
            sys.stdout.flush()
            return status
    except BrokenPipeError:  # as when `head` has read enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # for Python's own last flush
        return 128 + signal.SIGPIPE
    except KeyboardInterrupt:
        print(f"gpuq {args.command}: interrupted", file=sys.stderr)
        return signals.INTERRUPTED
    except USER_ERRORS as error:
        if args.traceback:
            raise
        cause = re.sub(r"\s*\n\s*", " ", str(error).strip()) or type(error).__name__
        print(f"gpuq {args.command}: error: {printable(cause)}", file=sys.stderr)
        return 1


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(prog="gpuq", description=gpuq.__doc__)
    commands = top.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name in (found.name for found in pkgutil.iter_modules(__path__) if not found.name.startswith("_")):
        module = import_module(f"{__name__}.{name}")
        description = module.__doc__ or ""
        command = commands.add_parser(
            name,
            help=description.partition("\n")[0],
            description=description,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        module.add_arguments(command)
        command.add_argument("--traceback", action="store_true", help="show where an error was raised")
    return top
