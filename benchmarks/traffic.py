"""Launches and bytes of third-party models in int8, against fp16's. It needs no GPU, and downloads nothing.

    python benchmarks/traffic.py [MODEL ...]

Each model has random weights. It is calibrated at a small size if it takes one, and counted at its serving
size. Models whose package is not installed are left out. It exits with status 1 if one misses its target.
"""

import argparse
import sys
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import nn

import gpuq
from gpuq.graph.model import Model


class Case(NamedTuple):
    package: str
    make: Callable[[Any], nn.Module]  # given the imported package
    calibrated: tuple[int, ...]
    served: tuple[int, ...]
    target: float | None  # the most bytes, as a multiple of fp16's


class Called(nn.Module):
    """One use of a model, such as its decoder."""

    def __init__(self, model: nn.Module, use: Callable[[Any, torch.Tensor], Any]) -> None:
        super().__init__()
        self.model, self.use = model, use

    def forward(self, x: torch.Tensor) -> Any:
        return self.use(self.model, x)


class SrResNet(nn.Module):
    """SRGAN's generator, which enlarges four times."""

    def __init__(self) -> None:
        super().__init__()

        def conv() -> list[nn.Module]:
            return [nn.Conv2d(64, 64, 3, padding=1), nn.BatchNorm2d(64)]

        def double() -> list[nn.Module]:
            return [nn.Conv2d(64, 256, 3, padding=1), nn.PixelShuffle(2), nn.PReLU(64)]

        self.first = nn.Sequential(nn.Conv2d(3, 64, 9, padding=4), nn.PReLU(64))
        self.blocks = nn.ModuleList(nn.Sequential(*conv(), nn.PReLU(64), *conv()) for _ in range(16))
        self.middle = nn.Sequential(*conv())
        self.last = nn.Sequential(*double(), *double(), nn.Conv2d(64, 3, 9, padding=4))

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        x = first = self.first(image)
        for block in self.blocks:
            x = x + block(x)
        return self.last(first + self.middle(x))


def compact_upscaler(_: Any) -> nn.Module:
    """As Real-ESRGAN's small model: plain convs with PReLU, and one shuffle at the end."""
    body = [layer for n in (3, *[64] * 16) for layer in (nn.Conv2d(n, 64, 3, padding=1), nn.PReLU(64))]
    return nn.Sequential(*body, nn.Conv2d(64, 48, 3, padding=1), nn.PixelShuffle(4))


def monai_unet(networks: Any) -> nn.Module:
    return networks.UNet(3, 1, 2, channels=(16, 32, 64, 128, 256), strides=(2, 2, 2, 2), num_res_units=2)


def vae_decoder(diffusers: Any) -> nn.Module:
    """Stable Diffusion's."""
    vae = diffusers.AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        block_out_channels=(128, 256, 512, 512),
        layers_per_block=2,
    )
    vae.encoder = None
    return Called(vae, lambda vae, latents: vae.decode(latents).sample)


def vit(transformers: Any) -> nn.Module:
    return transformers.ViTForImageClassification(transformers.ViTConfig(num_labels=1000))


def dinov2(transformers: Any) -> nn.Module:
    return transformers.Dinov2Model(transformers.Dinov2Config(hidden_size=384, num_attention_heads=6))


def detr(transformers: Any) -> nn.Module:
    backbone = transformers.ResNetConfig(out_features=["stage4"])
    config = transformers.DetrConfig(backbone_config=backbone, num_labels=91)
    return transformers.DetrForObjectDetection(config)


def yolo(name: str) -> Case:
    def make(tasks: Any) -> nn.Module:
        detector = tasks.DetectionModel(f"{name}.yaml", verbose=False)
        detector.model[-1].dynamic = True  # or it keeps the anchors of its last input
        for branch in detector.model[-1].cv3:
            nn.init.zeros_(branch[-1].bias)  # so that it finds something
        return Called(detector, lambda model, x: model(x)[0])

    return Case("ultralytics.nn.tasks", make, (2, 3, 128, 128), (16, 3, 640, 640), 0.7)


def classifier(package: str, make: Callable[[Any], nn.Module]) -> Case:
    return Case(package, make, (2, 3, 64, 64), (32, 3, 224, 224), 0.7)


CASES = {
    "srresnet": Case("torch", lambda _: SrResNet(), (2, 3, 16, 16), (1, 3, 360, 640), 0.7),
    "compact_upscaler": Case("torch", compact_upscaler, (2, 3, 16, 16), (1, 3, 360, 640), 0.7),
    "monai_unet": Case("monai.networks.nets", monai_unet, (2, 1, 32, 32, 32), (4, 1, 160, 160, 160), 0.7),
    "vae_decoder": Case("diffusers", vae_decoder, (2, 4, 4, 4), (1, 4, 64, 64), 0.75),
    "timm_convnext_tiny": classifier("timm", lambda timm: timm.create_model("convnext_tiny")),
    "torchvision_convnext_tiny": classifier("torchvision.models", lambda models: models.convnext_tiny()),
    "densenet121": classifier("torchvision.models", lambda models: models.densenet121()),
    "smp_unet": Case(
        "segmentation_models_pytorch",
        lambda smp: smp.Unet("resnet34", encoder_weights=None),
        (2, 3, 64, 64),
        (8, 3, 512, 512),
        0.7,
    ),
    "yolov8n": yolo("yolov8n"),
    "yolo11n": yolo("yolo11n"),
    "monai_segresnet": Case(
        "monai.networks.nets",
        lambda networks: networks.SegResNet(init_filters=16, in_channels=4, out_channels=3),
        (2, 4, 16, 16, 16),
        (1, 4, 128, 128, 128),
        None,
    ),
    "lraspp": Case(
        "torchvision.models.segmentation",
        lambda models: models.lraspp_mobilenet_v3_large(weights_backbone=None),
        (2, 3, 64, 64),
        (8, 3, 512, 512),
        None,
    ),
    "vit_base": Case("transformers", vit, (1, 3, 224, 224), (32, 3, 224, 224), 1.0),
    "dinov2_small": Case("transformers", dinov2, (1, 3, 224, 224), (32, 3, 224, 224), 1.0),
    "detr": Case("transformers", detr, (2, 3, 96, 128), (4, 3, 800, 1056), None),
}


@torch.no_grad()
def _fit_batch_norms(model: nn.Module, batch: torch.Tensor) -> None:
    """Activations then have a trained model's size. Without this they fade, and need float32."""
    norms = [module for module in model.modules() if isinstance(module, nn.BatchNorm2d)]
    for norm in norms:
        norm.train().momentum = 1.0
    if norms:
        model(batch)
    model.eval()


def quantized(case: Case) -> Model:
    """Without the accuracy check, which random weights would fail."""
    torch.manual_seed(0)
    model, batch = case.make(import_module(case.package)).eval(), torch.randn(case.calibrated)
    _fit_batch_norms(model, batch)
    return gpuq.quantize_model(model, [batch], check=False, progress=False)


def measure(name: str, case: Case) -> bool:
    """Print one row, and return whether it meets its target."""
    model = quantized(case)
    traffic, shape = model.traffic(case.served), "×".join(map(str, case.served))
    print(
        f"| {name} | {shape} | {traffic.launches} | {traffic.fp16_launches} | {traffic.bytes / 1e6:,.0f} "
        f"| {traffic.fp16_bytes / 1e6:,.0f} | {traffic.ratio:.2f} | {case.target or ''} |",
        flush=True,
    )
    return case.target is None or traffic.ratio <= case.target


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"any of {', '.join(CASES)}")
    names = parser.parse_args().models
    if unknown := [name for name in names if name not in CASES]:
        parser.error(f"unknown models: {', '.join(unknown)}")
    installed = [name for name, case in CASES.items() if find_spec(case.package.partition(".")[0])]
    print("| model | input | launches | fp16's | MB | fp16's | ratio | target |")
    print("|---" * 8 + "|")
    met = [measure(name, CASES[name]) for name in names or installed]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
