"""Top-1 agreement of int8 timm models with their float source, under the quantizer's defaults.

    python benchmarks/accuracy.py PHOTOS [MODEL ...]

In name order, every sixth photo from the first calibrates, and the others are scored by the integer model.
It exits with status 1 if a model misses its target.
"""

import argparse
import sys
import time
from pathlib import Path

import timm
import torch
from PIL import Image
from torchvision.transforms import functional as T

import gpuq
from gpuq import terminal

TARGETS = {
    "resnet18.a1_in1k": 0.95,
    "resnet34.a1_in1k": 0.95,
    "resnet50.a1_in1k": 0.98,
    "mobilenetv2_100.ra_in1k": 0.975,
    "efficientnet_b0.ra_in1k": 0.95,
    "mobilenetv3_small_100.lamb_in1k": 0.90,
    "vit_tiny_patch16_224.augreg_in21k_ft_in1k": 0.90,
}
LEAST_INT8_SHARE = 0.95
BATCH = 5


def load(paths: list[Path], config: dict) -> torch.Tensor:
    """The photos' centres. One that has the model's size is taken as it is."""
    size = config["input_size"][1]
    photos = [T.center_crop(T.resize(Image.open(path).convert("RGB"), size), size) for path in paths]
    return T.normalize(torch.stack(list(map(T.to_tensor, photos))), config["mean"], config["std"])


@torch.no_grad()
def measure(name: str, paths: list[Path], device: str) -> bool:
    """Print one row, and return whether it meets its target."""
    model = timm.create_model(name, pretrained=True).eval().to(device)
    calibration = load(paths[::6], model.pretrained_cfg).split(BATCH)
    wall, cpu = time.perf_counter(), time.process_time()
    quantized = gpuq.quantize_model(model, calibration)
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu

    scored, agreed = [path for index, path in enumerate(paths) if index % 6], 0
    with terminal.progress() as bars:
        for first in bars.track(range(0, len(scored), BATCH), description=name):
            x = load(scored[first : first + BATCH], model.pretrained_cfg).to(device)
            agreed += int((quantized(x).argmax(1) == model(x).argmax(1)).sum())

    report, agreement = quantized.report, agreed / len(scored)
    target = f"{TARGETS[name]:.1%}" if name in TARGETS else ""
    print(
        f"| {name} | {agreement:.1%} | {target} | {report.int8_share:.1%} | {len(report.float_layers)} "
        f"| {report.error:.1%} | {wall:.0f} s ({cpu:.0f} s of CPU) |",
        flush=True,
    )
    return agreement >= TARGETS.get(name, 0) and report.int8_share >= LEAST_INT8_SHARE


def photo_paths(parser: argparse.ArgumentParser, folder: Path) -> list[Path]:
    paths = sorted(p for p in folder.glob("*") if p.suffix.lower() in (".jpg", ".jpeg", ".png"))
    if len(paths) < 2:
        parser.error(f"{folder} holds {len(paths)} photos, and at least 2 are needed")
    return paths


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("photos", type=Path, help="a folder of .jpg or .png files")
    parser.add_argument("models", nargs="*", default=list(TARGETS), help="timm names")
    arguments = parser.parse_args()
    paths = photo_paths(parser, arguments.photos)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    print("| model | agreement | target | int8 multiplies | float layers | output error | quantizing |")
    print("|---" * 7 + "|")
    met = [measure(name, paths, device) for name in arguments.models]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
