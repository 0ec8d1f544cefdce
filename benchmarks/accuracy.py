"""Agreement of int8 models with their float source, under the quantizer's defaults.

    python benchmarks/accuracy.py PHOTOS [MODEL ...] [--splits 0 2 4] [--scored N]

In name order, every sixth photo calibrates, and the others are scored by the integer model. A model is
timm's, or from the package transformers if its name has a slash. It exits with status 1 if one misses its
target.
"""

import argparse
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

import timm
import torch
import torch.nn.functional as F
from PIL import Image
from torchvision.ops import box_convert, box_iou
from torchvision.transforms import functional as T

import gpuq
from gpuq import terminal


class Target(NamedTuple):
    agreement: float = 0
    int8_share: float = 0.95


TARGETS = {
    "resnet18.a1_in1k": Target(0.95),
    "resnet34.a1_in1k": Target(0.95),
    "resnet50.a1_in1k": Target(0.98),
    "mobilenetv2_100.ra_in1k": Target(0.975),
    "efficientnet_b0.ra_in1k": Target(0.95),
    "mobilenetv3_small_100.lamb_in1k": Target(0.95),
    "vit_tiny_patch16_224.augreg_in21k_ft_in1k": Target(0.95, 0.75),
    "google/vit-base-patch16-224": Target(0.95, 0.75),
    "facebook/dinov2-small": Target(0.95, 0.75),
    "facebook/detr-resnet-50": Target(0.95, 0.75),
}
BATCH, SPLITS = 5, 6
# A detection counts above the first score. It is kept if int8 has its label above the second, in a box that
# overlaps it by the third.
CONFIDENT, FOUND, OVERLAP = 0.9, 0.5, 0.5


def load(paths: list[Path], config: dict) -> torch.Tensor:
    """The photos' centres. One that has the model's size is taken as it is."""
    size = config["input_size"][1]
    photos = [T.center_crop(T.resize(Image.open(path).convert("RGB"), size), size) for path in paths]
    return T.normalize(torch.stack(list(map(T.to_tensor, photos))), config["mean"], config["std"])


def pretrained(name: str) -> tuple[torch.nn.Module, dict]:
    """The model, and how its photos are prepared."""
    if "/" not in name:
        model = timm.create_model(name, pretrained=True)
        return model.eval(), model.pretrained_cfg
    import transformers

    kind = getattr(transformers, transformers.AutoConfig.from_pretrained(name).architectures[0])
    processor = transformers.AutoImageProcessor.from_pretrained(name)
    config = {"input_size": (3, 224, 224), "mean": processor.image_mean, "std": processor.image_std}
    return kind.from_pretrained(name, use_kernels=False).eval(), config


def results(model: torch.nn.Module, paths: list[Path], config: dict, device: str) -> dict[str, Any]:
    """The logits, boxes or embeddings of all the photos."""
    batches = []
    with terminal.progress() as bars:
        for first in bars.track(range(0, len(paths), BATCH), description="Scoring"):
            y = model(load(paths[first : first + BATCH], config).to(device))
            fields = {"logits": y} if torch.is_tensor(y) else y
            batches.append({k: fields[k] for k in ("logits", "pred_boxes", "pooler_output") if k in fields})
    return {key: torch.cat([batch[key] for batch in batches]) for key in batches[0]}


def agreed(actual: dict[str, Any], expected: dict[str, Any]) -> torch.Tensor:
    """For each photo's class or nearest other photo, or for each detection, whether int8 has it too."""
    if "pred_boxes" in expected:
        return torch.cat([_kept(actual, expected, index) for index in range(len(expected["logits"]))])
    if "logits" in expected:
        return actual["logits"].argmax(1) == expected["logits"].argmax(1)
    gallery = F.normalize(expected["pooler_output"])
    got, wanted = ((y["pooler_output"] @ gallery.T).fill_diagonal_(-torch.inf) for y in (actual, expected))
    return got.argmax(1) == wanted.argmax(1)


def _kept(actual: dict[str, Any], expected: dict[str, Any], photo: int) -> torch.Tensor:
    def detections(y: dict[str, Any], threshold: float) -> tuple[torch.Tensor, torch.Tensor]:
        scores, labels = y["logits"][photo].softmax(1)[:, :-1].max(1)  # the last class is "no object"
        return labels[scores > threshold], box_convert(
            y["pred_boxes"][photo][scores > threshold], "cxcywh", "xyxy"
        )

    (labels, boxes), (found_labels, found) = detections(expected, CONFIDENT), detections(actual, FOUND)
    return ((labels[:, None] == found_labels) & (box_iou(boxes, found) > OVERLAP)).any(1)


@torch.no_grad()
def measure(name: str, paths: list[Path], device: str, split: int, most: int | None) -> bool:
    """Print one row, and return whether it meets its target."""
    model, config = pretrained(name)
    calibration = load(paths[split::SPLITS], config).split(BATCH)
    wall, cpu = time.perf_counter(), time.process_time()
    quantized = gpuq.quantize_model(model.to(device), calibration)
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu

    scored = [path for index, path in enumerate(paths) if index % SPLITS != split]
    scored = scored[:: len(scored) // min(most or len(scored), len(scored))][:most]
    matches = agreed(*(results(each, scored, config, device) for each in (quantized, model)))
    report, agreement, target = quantized.report, float(matches.double().mean()), TARGETS.get(name, Target())
    print(
        f"| {name} | {split} | {agreement:.1%} of {len(matches)} | {target.agreement:.1%} "
        f"| {report.int8_share:.1%} | {len(report.float_layers)} | {report.error:.1%} "
        f"| {quantized.traffic((32, *config['input_size'])).ratio:.2f} | {wall:.0f} s ({cpu:.0f} s of CPU) |",
        flush=True,
    )
    return agreement >= target.agreement and report.int8_share >= target.int8_share


def photo_paths(parser: argparse.ArgumentParser, folder: Path) -> list[Path]:
    paths = sorted(p for p in folder.glob("*") if p.suffix.lower() in (".jpg", ".jpeg", ".png"))
    if len(paths) < SPLITS:
        parser.error(f"{folder} holds {len(paths)} photos, and at least {SPLITS} are needed")
    return paths


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("photos", type=Path, help="a folder of .jpg or .png files")
    parser.add_argument("models", nargs="*", default=list(TARGETS), help="timm or Hugging Face names")
    parser.add_argument(
        "--splits",
        nargs="+",
        type=int,
        choices=range(SPLITS),
        default=[0],
        help="each first calibration photo",
    )
    parser.add_argument("--scored", type=int, help="score only this many photos, evenly spread")
    arguments = parser.parse_args()
    paths = photo_paths(parser, arguments.photos)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    print(
        "| model | split | agreement | target | int8 multiplies | float layers | output error "
        "| bytes against fp16's, batch 32 | quantizing |"
    )
    print("|---" * 9 + "|")
    met = [
        measure(name, paths, device, split, arguments.scored)
        for name in arguments.models
        for split in arguments.splits
    ]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
