"""The implicit GEMM that quantizes a float input as it loads it.

That saves the pass that stages the input, but repeats the work for each tap and each tile of channels.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from gpuq.core.config import Config
from gpuq.core.operand import VECTOR, Operand
from gpuq.gpus import Gpu
from gpuq.kernels.float_input import FloatInput
from gpuq.ops.conv.gemm import Gemm
from gpuq.ops.conv.kernel import Rules, Tensors, TileCost
from gpuq.ops.conv.layer import Layer
from gpuq.quant import RANGES
from gpuq.runtime.plan import Builder

# For each input: the quotient, the rounding and the packing, counted in the machine code for sm90.
_INSTRUCTIONS = 10


class FloatGemm(Gemm):
    reads_floats = True

    @classmethod
    def candidates(cls, layer: Layer, gpu: Gpu) -> Iterator[Config]:
        if layer.float_itemsize:
            yield from (replace(config, kernel="float_gemm") for config in super().candidates(layer, gpu))

    def rules(self) -> Rules:
        yield (
            "float_gemm needs floats in rows of 16 channels, and a constant scale",
            self.layer.float_itemsize > 0,
        )
        yield "float_gemm is not persistent", not self.config.persistent
        yield from super().rules()

    @property
    def shared_memory(self) -> int:
        """The stages hold floats."""
        stages = min(self.config.stages, self.steps + 1)
        return super().shared_memory + stages * self._inputs_per_step * (self.layer.float_itemsize - 1)

    @property
    def registers(self) -> int:
        return super().registers + self._inputs_per_step // self.threads

    @property
    def _inputs_per_step(self) -> int:
        return self.config.block_m * self.config.block_k

    def tile_cost(self) -> TileCost:
        cost, inputs = super().tile_cost(), self._inputs_per_step * self.steps
        more_bytes = inputs * (self.layer.float_itemsize - 1)
        return cost._replace(
            instructions=cost.instructions + inputs * _INSTRUCTIONS + more_bytes / VECTOR * 4,
            l2_bytes=cost.l2_bytes + more_bytes,
        )

    def gemm_arguments(
        self, tensors: Tensors, builder: Builder, partial_sums: Operand | None = None
    ) -> dict[str, Any]:
        arguments, q = super().gemm_arguments(tensors, builder, partial_sums), tensors.x.params
        scale, zero_point = np.float32(q.scale), q.zero_point - (RANGES[q.dtype][0] + 128)
        low, high = (float(scale * (bound - zero_point)) for bound in RANGES[torch.int8])
        parameters = FloatInput(q.scale, float(1 / scale), zero_point, low, high)
        return arguments | {
            "operands": arguments["operands"]._replace(float_input=parameters),
            "G": arguments["G"]._replace(padding="none" if self.layer.padding == "none" else "zero"),
        }
