"""The names of a model's classes, and which class each folder of a data set stands for."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from gpuq.extras import require

# As in ImageNet's own list: "n01440764 tench, Tinca tinca".
_SYNSET = re.compile(r"(n\d{8})[\s,:;]+(.+)")
_NUMBERED = re.compile(r"(\d+)[\s,:;]+(.+)")
# ImageNet-21k's list takes under 1 MB.
_MAX_BYTES = 16 * 2**20


def count(shape: Sequence[int]) -> int | None:
    """How many classes a result of this shape, without its batch, scores. None unless it is one vector."""
    return prod(shape) if prod(shape) == max(shape, default=1) > 0 else None


def best(scores: np.ndarray, top: int) -> np.ndarray:
    """The classes with the highest scores. Among equal ones the lower index comes first."""
    return np.argsort(-scores.astype(np.float64), kind="stable")[:top]


def remembered(metadata: Mapping[str, Any]) -> list[str] | None:
    names = metadata.get("classes")
    if names is None:
        return None
    if not isinstance(names, (list, tuple)) or not all(isinstance(name, str) for name in names):
        raise ValueError("the model's metadata holds classes that are not a list of names")
    return list(names)


def imagenet(subset: str = "imagenet-1k") -> list[str]:
    info = require("timm.data", "timm", "ImageNet's list of classes").ImageNetInfo(subset)
    return [f"{name} {info.label_name_to_description(name)}" for name in info.label_names()]


def read(path: Path) -> list[str]:
    """A text file with a line for each class, in the order of the outputs. Lines may be numbered from 0."""
    with path.open("rb") as file:
        contents = file.read(_MAX_BYTES + 1)
    if len(contents) > _MAX_BYTES:
        raise ValueError(f"{str(path)!r} is too large for a list of classes: the limit is {_MAX_BYTES} bytes")
    try:
        text = contents.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{str(path)!r} is not UTF-8 text: save it as that") from error
    names = [name for line in text.splitlines() if (name := line.strip())]
    if not names or "\0" in text:
        raise ValueError(f"{str(path)!r} must be UTF-8 text with a line for each class")
    if names[0][0] in "[{" and names[-1][-1] in "]}":
        raise ValueError(f"{str(path)!r} looks like JSON, but must be plain text with a line for each class")
    numbered = [match for name in names if (match := _NUMBERED.fullmatch(name))]
    by_index = {int(match[1]): match[2] for match in numbered}
    is_numbered = sorted(by_index) == list(range(len(names)))
    return [by_index[index] for index in range(len(names))] if is_numbered else names


def short(name: str) -> str:
    """A class as a person calls it."""
    return synset[2].partition(",")[0] if (synset := _SYNSET.fullmatch(name)) else name


def label(index: int, names: Sequence[str] | None) -> str:
    return short(names[index]) if names and index < len(names) else f"class {index}"


def of_folders(folders: Iterable[str], names: Sequence[str] | None, classes: int) -> dict[str, int]:
    """Each folder's class, by name, WordNet id or index. Raises a ValueError unless all are certain."""
    folders = sorted(folders)
    # Classes that are named by numbers may come in any order, such as ImageFolder's "0", "1", "10", "2".
    if all(map(str.isdecimal, folders)) and not any(map(str.isdecimal, names or ())):
        if beyond := [folder for folder in folders if int(folder) >= classes]:
            raise ValueError(
                f"the folder {beyond[0]!r} is no class: the model's indices run from 0 to {classes - 1}"
            )
        return {folder: int(folder) for folder in folders}
    if names is None:
        raise ValueError(
            f"the model does not know its classes' names, so it cannot place the folders ({_some(folders)}). "
            "Give --classes FILE, --classes imagenet or --classes folders, or name the folders by index"
        )
    found = dict(zip(folders, map(_by_spelling(names), folders)))
    if unknown := [folder for folder in folders if not found[folder]]:
        raise ValueError(
            f"{len(unknown)} of {len(folders)} folders ({_some(unknown)}) name no class of the model "
            f"({_some([*map(short, names)])}). Rename them, or give --classes"
        )
    for folder, candidates in found.items():
        if len(candidates) > 1:
            raise ValueError(
                f"the folder {folder!r} may be any of the classes {sorted(candidates)}: name the folders by "
                "WordNet id or index"
            )
    return {folder: index for folder, (index,) in found.items()}


def _by_spelling(names: Sequence[str]) -> Callable[[str], set[int]]:
    """A function from a folder's name to the classes that it may mean. An exact spelling decides."""
    exact, loose = (defaultdict[str, set[int]](set) for _ in range(2))
    for index, name in enumerate(names):
        synset = _SYNSET.fullmatch(name)
        for whole in (name, synset[1]) if synset else (name,):
            exact[whole].add(index)
            loose[_loose(whole)].add(index)
        described = synset[2] if synset else name
        for synonym in (described, *described.split(",")):
            loose[_loose(synonym)].add(index)
    return lambda folder: exact[folder] or loose[_loose(folder)]


def _loose(name: str) -> str:
    """Without the differences that making a folder of a name brings."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())


def _some(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names[:3])) + ", ..." * (len(names) > 3)
