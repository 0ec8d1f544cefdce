"""Output for a person at a terminal."""

import unicodedata

from rich.console import Console, RenderableType
from rich.progress import MofNCompleteColumn, Progress

_UNLIMITED = 2**16


def printable(value: object) -> str:
    """`value` as one line of text, with any control characters spelled out so that they do nothing."""
    return "".join(c if _is_text(c) else repr(c)[1:-1] for c in str(value))


def _is_text(character: str) -> bool:
    """Python calls the wider and narrower spaces unprintable, and the joiners of Persian and of emoji."""
    return character.isprintable() or unicodedata.category(character) == "Zs" or character in "\u200c\u200d"


def console(stderr: bool = False) -> Console:
    """A console that prints strings as they are, since they may hold names from a user's files."""
    plain = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not (plain.is_terminal or plain.is_jupyter):  # a file or a pipe has no margin to cut names at
        plain.width = _UNLIMITED
    return plain


def rendered(table: RenderableType, width: int = 400) -> str:
    """Plain text, by default so wide that no cell is cut."""
    plain = Console(width=width, markup=False, emoji=False, color_system=None, force_jupyter=False)
    with plain.capture() as captured:
        plain.print(table)
    return "\n".join(line.rstrip() for line in captured.get().splitlines())


def progress(shown: bool = True) -> Progress:
    """Progress bars on standard error, if that is a terminal or a notebook. They vanish when done."""
    errors = console(stderr=True)
    return Progress(
        *Progress.get_default_columns(),
        MofNCompleteColumn(),
        console=errors,
        transient=True,
        redirect_stdout=False,
        disable=not (shown and (errors.is_terminal or errors.is_jupyter)),
    )
