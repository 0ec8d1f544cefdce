"""The inputs of the commands that read photos or an .npy file."""

import argparse
import sys
from collections.abc import Generator, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from gpuq import files, terminal
from gpuq.cli._options import positive
from gpuq.cli._outputs import protect_inputs
from gpuq.graph.ir import Input
from gpuq.inference import classes, preprocessing
from gpuq.inference.predict import CPU_BATCH, GPU_BATCH, Step
from gpuq.inference.sources import Photos, Rows, Source, Unreadable
from gpuq.terminal import printable

# The exit status when the result was written, but without some unreadable inputs.
INCOMPLETE = 3
_IMAGE_OPTIONS = ("size", "mean", "std", "crop", "fit", "interpolation", "bgr")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "inputs", metavar="INPUTS", type=Path, help="a folder of images, an image or an .npy file"
    )
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    parser.add_argument(
        "--classes",
        metavar="FILE",
        help="the classes' names: a file with one on each line, 'imagenet', or 'folders' for the subfolders "
        "in sorted order (default: the model's own)",
    )
    group = parser.add_argument_group(
        "images", "A pixel becomes (pixel / 255 - MEAN) / STD. These default to what the model says."
    )
    group.add_argument("--size", type=positive, nargs="+", metavar="N", help="a side, or height and width")
    group.add_argument("--mean", type=float, nargs="+", help="one number, or one for each channel")
    group.add_argument("--std", type=float, nargs="+", help="likewise")
    group.add_argument("--crop", type=float, help="the middle share of each side to keep, such as 0.875")
    group.add_argument("--fit", choices=preprocessing.FITS, help="cut the longer side, or squeeze it")
    group.add_argument("--interpolation", choices=preprocessing.INTERPOLATIONS)
    group.add_argument("--bgr", action=argparse.BooleanOptionalAction, help="put blue first, as OpenCV does")


def add_running_arguments(parser: argparse.ArgumentParser) -> None:
    """For the commands that run a quantized model."""
    parser.add_argument("model", metavar="MODEL", type=Path, help="a saved, ONNX or TFLite model")
    add_arguments(parser)
    parser.add_argument(
        "--batch", metavar="N", type=positive, help="inputs at a time (default: 128 on a GPU, 8 on the CPU)"
    )


def batch_size(args: argparse.Namespace, device: torch.device) -> int:
    return args.batch or (GPU_BATCH if device.type == "cuda" else CPU_BATCH)


def class_files(args: argparse.Namespace) -> list[Path]:
    return [] if args.classes in (None, "imagenet", "folders") else [Path(args.classes)]


def class_names(
    args: argparse.Namespace, metadata: Mapping[str, Any], source: Source, count: int | None
) -> list[str] | None:
    """Those of --classes, or else the model's own. `count` is the number of classes that it scores."""
    if args.classes is None:
        names = classes.remembered(metadata)
    elif args.classes == "imagenet":
        names = classes.imagenet()
    elif args.classes == "folders":
        names = sorted(source.subfolders()) if isinstance(source, Photos) else []
    else:
        check_exists(Path(args.classes))
        names = classes.read(Path(args.classes))
    if names is not None and len(names) != count:
        where = f"--classes {args.classes}" if args.classes else "the model's metadata"
        scored = f"scores {count}" if count else "has no one output that scores classes"
        raise ValueError(f"{where} lists {len(names)} classes, but the model {scored}")
    return names


def image_options(args: argparse.Namespace) -> dict[str, Any]:
    """The fields of a Preprocessing that the user gave."""
    values = {name: value for name in _IMAGE_OPTIONS if (value := getattr(args, name)) is not None}
    if values and is_array(args.inputs):
        raise ValueError(f"--{next(iter(values))} is for images: an .npy file goes to the model as it is")
    if len(values.get("size", ())) == 1:
        values["size"] = values["size"] * 2
    return {name: tuple(value) if isinstance(value, list) else value for name, value in values.items()}


def is_array(path: Path) -> bool:
    return path.suffix.lower() == ".npy" and not path.is_dir()


def check_exists(path: Path) -> None:
    if not path.exists():
        raise FileNotFoundError(f"there is no file or folder {str(path)!r}")


def check_paths(outputs: Sequence[Path | None], model: str | Path, inputs: Path) -> None:
    """Fail before the work, and not after it. The files within a folder are checked once they are listed."""
    check_exists(inputs)
    if inputs.suffix.lower() == ".npz" and not inputs.is_dir():
        raise ValueError(f"{str(inputs)!r} is an archive of arrays: save the one to use with numpy.save")
    protect_inputs(outputs, [model], [inputs])
    for path in filter(None, outputs):
        files.destination(path)


def source_for(
    inputs: Sequence[Input], metadata: Mapping[str, Any], args: argparse.Namespace, quiet: bool = False
) -> Source:
    if len(inputs) != 1:
        raise ValueError(f"this command needs a model with one input, and this one has {len(inputs)}")
    given, declared = image_options(args), inputs[0]
    if is_array(args.inputs):
        return Rows(args.inputs, declared)
    chosen, is_guess = preprocessing.for_input(declared, metadata, **given)
    source = photos(args.inputs, chosen, quiet)
    if declared.qparams is None and not declared.dtype.is_floating_point:
        source.dtype = declared.dtype
    if is_guess and not quiet:
        note(f"the model does not say how pixels are scaled. Assuming: {chosen}")
    return source


def photos(path: Path, chosen: preprocessing.Preprocessing, quiet: bool = False) -> Photos:
    from gpuq.inference import images

    if not path.is_dir():
        return Photos(path.parent, [path.name], chosen)
    names, others = images.find(path)
    if not names:
        raise ValueError(f"there are no images in {str(path)!r}")
    if others and not quiet:
        note(
            f"passing over {len(others)} of the files, such as '{others[0]}', whose names are not an image's"
        )
    return Photos(path, names, chosen)


def tracked(
    steps: Iterator[Step], source: Source, description: str, shown: bool = True
) -> Generator[Step, None, None]:
    """With a progress bar, and a line for each input that cannot be read."""
    with terminal.progress(shown) as progress:
        bar = progress.add_task(description, total=len(source))
        for step in steps:
            report(source, step.unreadable)
            yield step
            progress.advance(bar, len(step.names) + len(step.unreadable))


def report(source: Source, unreadable: list[Unreadable]) -> int:
    for name, cause in unreadable:
        note(f"cannot read {source.describe(name)}: {cause}")
    return len(unreadable)


def note(text: str) -> None:
    print(f"gpuq: {printable(text)}", file=sys.stderr)
