"""One distinct layer of what is being tuned, which can be run again on tensors of the tuner's own."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from gpuq import launch
from gpuq.gpus import Gpu
from gpuq.packing import PackedWeight
from gpuq.plans.config import Config
from gpuq.plans.conv import cost, tiles
from gpuq.plans.conv.layer import Layer, layers
from gpuq.plans.steps import Launch
from gpuq.quant import RANGES, QParams, unchecked
from gpuq.spec.conv import Weighted
from gpuq.spec.operand import VECTOR, Operand

_GUARD_BYTES = 1024


@dataclass(eq=False)
class Workload:
    plan: launch.Plan
    packed: PackedWeight
    gpu: Gpu
    uses: int = 1

    @cached_property
    def layers(self) -> list[Layer]:
        """More than one only for the phases of a transposed convolution, which share a configuration."""
        assert isinstance(self.plan.spec, Weighted)
        return layers(self.plan.spec, self.packed.centered_fits_int8)

    @property
    def key(self) -> str:
        return self.layers[0].key

    def is_legal(self, config: Config) -> bool:
        return not any(tiles.objection(layer, config, self.gpu) for layer in self.layers)

    def estimate(self, config: Config) -> float:
        return sum(cost.seconds(layer, config, self.gpu) for layer in self.layers)

    @cached_property
    def candidates(self) -> list[Config]:
        """In the order of trying: the cost model's, but each kind's best and each new tile come early."""
        ranked = [
            config for config in cost.ranked(self.layers[0].typical(), self.gpu) if self.is_legal(config)
        ]
        kinds = _first_of_each(ranked, lambda c: (c.kernel, c.persistent, c.split_k > 1, c.stages > 1))
        shapes = _first_of_each(ranked, lambda c: (c.kernel, c.persistent, c.block_m, c.block_n, c.warps))
        mixed = [config for pair in zip(ranked, shapes) for config in pair]
        return list(dict.fromkeys([*kinds, *mixed, *ranked]))

    def run(self, config: Config | None, *operands: Any, out: torch.Tensor | None = None) -> torch.Tensor:
        request = self.plan.request
        return launch.call(
            type(self.plan.spec), operands, request.qparams, request.options, out, self.packed, config
        )

    def launches(
        self, config: Config, operands: tuple[Any, ...], out: torch.Tensor | None = None
    ) -> list[Launch]:
        with launch.dry_run(self.gpu) as dry:
            self.run(config, *operands, out=out)
        return dry.calls[0][0].launches

    def operands(self, fill: bool = True) -> tuple[Any, ...]:
        """Random tensors with the shapes, strides and alignment of the recorded ones."""
        spec, generator = self.plan.spec, torch.Generator(self.plan.device).manual_seed(0)
        assert isinstance(spec, Weighted)
        made: list[Any] = []
        for operand, qparams in zip((spec.x, spec.residual), self.plan.request.operand_qparams):
            if operand is None or qparams is None:
                made.append(None)
                continue
            buffer, view = allocate(operand, self.plan.device)
            if fill:
                buffer.view(operand.dtype).copy_(
                    _random(buffer.nbytes // view.itemsize, operand, qparams, generator)
                )
            made.append(unchecked(view, qparams))
        bias = (
            None
            if spec.bias is None or spec.bias_is_packed
            else allocate(spec.bias, self.plan.device)[1].zero_()
        )
        return (*made, bias)


def record(work: Callable[[], Any], gpu: Gpu) -> list[Workload]:
    """The distinct layers that `work` calls, the costliest first. None of its ops runs."""
    with torch.no_grad(), launch.dry_run(gpu) as dry:
        work()
    found: dict[str, Workload] = {}
    for plan, packed in dry.calls:
        if packed is not None and plan.config is not None:
            workload = Workload(plan, packed, gpu, uses=0)
            found.setdefault(workload.key, workload).uses += 1
    return sorted(found.values(), key=lambda w: -w.uses * w.estimate(w.candidates[0]))


def allocate(operand: Operand, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """Uninitialized bytes, and a view of the operand's form in them with guard bytes on both sides."""
    size = operand.dtype.itemsize
    start = _GUARD_BYTES + operand.alignment % VECTOR
    buffer = torch.empty(start + operand.span * size + _GUARD_BYTES, dtype=torch.uint8, device=device)
    return buffer, buffer.view(operand.dtype).as_strided(operand.shape, operand.strides, start // size)


def _random(count: int, operand: Operand, qparams: QParams, generator: torch.Generator) -> torch.Tensor:
    """Stretches from faint to full range, so that at any output scale many results are unclipped."""
    device, stretches = generator.device, 16
    amplitudes = 2.0 ** (torch.arange(stretches, device=device) % 8)
    steps = torch.randn(stretches, -(-count // stretches), generator=generator, device=device)
    steps = steps.mul_(amplitudes[:, None]).flatten()[:count]
    constants = qparams.snapshot()
    if operand.dtype.is_floating_point:
        return steps * torch.tensor(constants.scale).mean().item()
    return (
        steps.add_(torch.tensor(constants.zero_point).float().mean().item())
        .round_()
        .clamp_(*RANGES[operand.dtype])
    )


def _first_of_each(configs: list[Config], trait: Callable[[Config], Any]) -> Iterator[Config]:
    seen = set()
    for config in configs:
        if trait(config) not in seen:
            seen.add(trait(config))
            yield config
