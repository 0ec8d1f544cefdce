"""Output for a person at a terminal."""

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress


def printable(value: object) -> str:
    """`value` as one line of text, with any control characters spelled out so that they do nothing."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(value))


def console(stderr: bool = False) -> Console:
    """A console that prints strings as they are, since they may hold names from a user's files."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def progress(shown: bool = True) -> Progress:
    """Progress bars on standard error, if that is a terminal. They vanish when done."""
    errors = console(stderr=True)
    return Progress(
        *Progress.get_default_columns(),
        MofNCompleteColumn(),
        console=errors,
        transient=True,
        redirect_stdout=False,
        disable=not (shown and errors.is_terminal),
    )
