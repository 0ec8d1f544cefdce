"""Writing a file so that readers see all of it or none."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a draft to write, which takes the place of `path` if the block succeeds."""
    with TemporaryDirectory(dir=path.parent, prefix=".gpuq-") as folder:
        draft = Path(folder, path.name)
        yield draft
        with draft.open("rb") as written:
            os.fsync(written.fileno())
        draft.replace(path)
