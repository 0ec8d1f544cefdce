"""A kernel configuration for a convolution or a linear layer."""

import re
from dataclasses import dataclass

_TEXT = re.compile(
    r"(\w+) (\d+)x(\d+)x(\d+) w(\d+) s(\d+)(?: split(\d+))?( persistent)?( ptx)?(?: columns(\d+))?"
    r"( reuse)?"
)


@dataclass(frozen=True)
class Config:
    """One block computes `block_m` pixels by `block_n` output channels.

    kernel: "gemm" (loads by pointer), "tma" (loads by tensor descriptor), "hopper" (warp-specialized, for
        sm90), "float_gemm" (quantizes as it loads) or "depthwise". A model's fused layers also run on
        "chain", "hopper_chain", "depthwise_chain" and "halo_chain".
    warps: for "hopper", 4 if its two groups of warps take turns, and 8 if they take each step together.
        Each group has a tile of `block_m` pixels.
    block_k: the inputs summed per step. For "depthwise", the rows of outputs that share their loads.
    columns: for "depthwise", the columns of outputs that share their loads. For "gemm" with `reuse`, the
        pixels in each of a tile's rows.
    split_k: how many blocks share each sum.
    persistent: each block keeps its weights and walks over many tiles of pixels.
    reuse: a tile's rows of pixels share their loads across the rows of taps.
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
    reuse: bool = False

    @classmethod
    def parse(cls, text: str) -> "Config":
        """The inverse of `str`."""
        found = _TEXT.fullmatch(" ".join(text.lower().split()))
        if found is None:
            raise ValueError(f"config must look like 'gemm 128x128x64 w8 s3', got {text!r}")
        kernel, *sizes, persistent, ptx, columns, reuse = found.groups()
        m, n, k, warps, stages, split_k = (int(size or 1) for size in sizes)
        flags = bool(persistent), bool(ptx), int(columns or 1), bool(reuse)
        return cls(kernel, m, n, k, warps, stages, split_k, *flags)

    @property
    def form(self) -> str:
        """Without the sizes."""
        extras = {"split": self.split_k > 1, "persistent": self.persistent, "reuse": self.reuse}
        return " ".join([self.kernel, *filter(extras.get, extras)])

    def __str__(self) -> str:
        extras = {f"split{self.split_k}": self.split_k > 1, "persistent": self.persistent, "ptx": self.ptx}
        extras |= {f"columns{self.columns}": self.columns > 1, "reuse": self.reuse}
        tile = f"{self.block_m}x{self.block_n}x{self.block_k}"
        return " ".join([self.kernel, tile, f"w{self.warps}", f"s{self.stages}", *filter(extras.get, extras)])
