"""Top-1 agreement with float of exported timm models, beside that of ONNX Runtime's own quantizer.

    python -m benchmarks.export_accuracy PHOTOS [MODEL ...] [--cache FOLDER]

The photos are split as in benchmarks/accuracy.py, and ONNX Runtime runs every file. It exits with status 1
if target="onnxruntime" agrees less than the runtime's quantizer does, or misses its goal.
"""

import argparse
import json
import sys
import warnings
from pathlib import Path
from tempfile import TemporaryDirectory

import timm
import torch

import gpuq
from benchmarks.accuracy import BATCH, TARGETS, load, photo_paths
from tests.importers.onnx import files
from tests.importers.onnx.runtime import session

MODELS = [name for name in TARGETS if "/" not in name and not name.startswith("vit")]
GOALS = {"efficientnet_b0.ra_in1k": 0.90}
RUNTIMES = ("onnxruntime", "tensorrt")


def classes(path: Path, photos: torch.Tensor, has_int8: bool = True) -> list[int]:
    runtime = session(str(path), False if has_int8 else None)
    name = runtime.get_inputs()[0].name
    return [int(n) for x in photos.split(BATCH) for n in runtime.run(None, {name: x.numpy()})[0].argmax(1)]


def baselines(model: torch.nn.Module, calibration: torch.Tensor, scored: torch.Tensor, folder: Path) -> dict:
    """The classes from the float model, and from the runtime's quantizer: QDQ, int8, weights per channel."""
    source = files.export(model, calibration, folder / "float.onnx")
    theirs = files.quantize(source, folder / "theirs.onnx", calibration)
    return {"float": classes(source, scored), "theirs": classes(theirs, scored)}


@torch.no_grad()
def measure(name: str, paths: list[Path], runtimes: list[str], folder: Path, cache: Path) -> bool:
    """Print one row, and return whether it meets its goals."""
    model = timm.create_model(name, pretrained=True).eval()
    calibration = load(paths[::6], model.pretrained_cfg)
    scored = load([path for index, path in enumerate(paths) if index % 6], model.pretrained_cfg)
    cached, photos = cache / f"{name}.json", [str(path.resolve()) for path in paths]
    known = json.loads(cached.read_text()) if cached.exists() else {}
    if known.get("photos") != photos:
        known = {"photos": photos, **baselines(model, calibration, scored, folder)}
        cached.write_text(json.dumps(known))

    def agreement(found: list[int]) -> float:
        return sum(a == b for a, b in zip(found, known["float"], strict=True)) / len(found)

    cells, met = [name, f"{agreement(known['theirs']):.1%}"], True
    for target in runtimes:
        quantized = gpuq.quantize_model(model, calibration.split(BATCH), target=target)
        with warnings.catch_warnings(action="ignore"):
            gpuq.export_onnx(quantized, folder / f"{name}.{target}.onnx")
        found = classes(folder / f"{name}.{target}.onnx", scored, has_int8=target == "tensorrt")
        ours, report = agreement(found), quantized.report
        cells += [f"{ours:.1%}", f"{report.int8_share:.1%}"]
        met &= target != "onnxruntime" or ours >= max(agreement(known["theirs"]), GOALS.get(name, 0))
    print("| " + " | ".join(cells) + " |", flush=True)
    return met


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("photos", type=Path, help="a folder of .jpg or .png files")
    parser.add_argument("models", nargs="*", default=MODELS, help="timm names")
    parser.add_argument("--targets", nargs="+", choices=RUNTIMES, default=RUNTIMES)
    parser.add_argument("--cache", type=Path, help="a folder that keeps the results that are not gpuq's")
    arguments = parser.parse_args()
    paths = photo_paths(parser, arguments.photos)
    titles = ["model", "the runtime's quantizer"]
    titles += [title for target in arguments.targets for title in (target, "its int8 multiplies")]
    print("| " + " | ".join(titles) + " |\n" + "|---" * len(titles) + "|")
    with TemporaryDirectory() as folder:
        cache = arguments.cache or Path(folder)
        cache.mkdir(parents=True, exist_ok=True)
        met = [measure(name, paths, arguments.targets, Path(folder), cache) for name in arguments.models]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
