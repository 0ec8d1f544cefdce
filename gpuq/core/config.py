"""A kernel configuration for a convolution or a linear layer."""

import re
from dataclasses import dataclass

_TEXT = re.compile(
    r"(\w+) (\d+)x(\d+)x(\d+) w(\d+) s(\d+)(?: split(\d+))?( persistent)?( ptx)?(?: columns(\d+))?"
)


@dataclass(frozen=True)
class Config:
    """One block computes `block_m` pixels by `block_n` output channels.

    kernel: "gemm" (loads by pointer), "tma" (loads by tensor descriptor), "float_gemm" (quantizes as it
        loads) or "depthwise". A model's fused layers also run on "chain" and "depthwise_chain".
    block_k: the inputs summed per step. For "depthwise", the rows of outputs that share their loads.
    columns: for "depthwise", the columns of outputs that share their loads.
    split_k: how many blocks share each sum.
    persistent: each block keeps its weights and walks over many tiles of pixels.
    ptx: changes nothing. Stored configurations have it: the card now decides how results are rounded.
    """

    kernel: str
    block_m: int
    block_n: int
    block_k: int
    warps: int = 4
    stages: int = 3
    split_k: int = 1
    persistent: bool = False
    ptx: bool = False
    columns: int = 1

    @classmethod
    def parse(cls, text: str) -> "Config":
        """The inverse of `str`."""
        found = _TEXT.fullmatch(" ".join(text.lower().split()))
        if found is None:
            raise ValueError(f"config must look like 'gemm 128x128x64 w8 s3', got {text!r}")
        kernel, *sizes, persistent, ptx, columns = found.groups()
        m, n, k, warps, stages, split_k = (int(size or 1) for size in sizes)
        return cls(kernel, m, n, k, warps, stages, split_k, bool(persistent), bool(ptx), int(columns or 1))

    def __str__(self) -> str:
        extras = {f"split{self.split_k}": self.split_k > 1, "persistent": self.persistent, "ptx": self.ptx}
        extras[f"columns{self.columns}"] = self.columns > 1
        tile = f"{self.block_m}x{self.block_n}x{self.block_k}"
        return " ".join([self.kernel, tile, f"w{self.warps}", f"s{self.stages}", *filter(extras.get, extras)])
