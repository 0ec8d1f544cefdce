"""Arithmetic on bytes that are packed into words: inline PTX on a GPU, and shifts in the interpreter."""

import triton
import triton.language as tl

from gpuq.kernels import INTERPRETED

_INTERPRETED = tl.constexpr(INTERPRETED)
# Each takes four neighbouring elements at once. Together they transpose 4x4 bytes.
_PAIRS = tl.constexpr(
    "{.reg .b32 a, b; mov.b32 a, $2; mov.b32 b, $3; prmt.b32 $0, a, b, 0x5140; prmt.b32 $1, a, b, 0x7362;}"
)
_WORDS = tl.constexpr(
    "{.reg .b32 a, b, c, d; mov.b32 a, $4; mov.b32 b, $5; mov.b32 c, $6; mov.b32 d, $7;"
    "prmt.b32 $0, a, c, 0x5410; prmt.b32 $1, a, c, 0x7632;"
    "prmt.b32 $2, b, d, 0x5410; prmt.b32 $3, b, d, 0x7632;}"
)
_SELECT = tl.constexpr(
    "{.reg .b32 m, a, b; mov.b32 m, $1; mov.b32 a, $2; mov.b32 b, $3; lop3.b32 $0, m, a, b, 0xCA;}"
)
# By whether the inputs are signed.
_DOT_BYTES = tl.constexpr(tuple(f"dp4a.{kind}.s32 $0, $1, $2, $3;" for kind in ("u32", "s32")))
_DOT_SHORTS = tl.constexpr(
    tuple(
        f"{{.reg .s32 t; dp2a.lo.s32.{kind} t, $2, $1, $4; dp2a.hi.s32.{kind} $0, $3, $1, t;}}"
        for kind in ("u32", "s32")
    )
)
# Only sm90 compares pairs of integers. Small ones are ordered as float16 too, which every card compares.
_LARGER = tl.constexpr(
    "{.reg .b32 w, a, b; xor.b32 w, $4, $5; prmt.b32 a, w, 0, 0x4140; prmt.b32 b, w, 0, 0x4342;"
    "max.f16x2 a, $2, a; max.f16x2 $1, $3, b; mov.b32 $0, a;}"
)


@triton.jit
def pair_of(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """Two bytes as an int16."""
    if _INTERPRETED:
        return ((low.to(tl.int32) & 0xFF) | (high.to(tl.int32) << 8)).to(tl.int16)
    else:
        return tl.inline_asm_elementwise(_PAIRS, "=r,=r,r,r", [low, high], tl.int16, True, 4)


@triton.jit
def word_of(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """Two int16 as an int32."""
    if _INTERPRETED:
        return (low.to(tl.int32) & 0xFFFF) | (high.to(tl.int32) << 16)
    else:
        return tl.inline_asm_elementwise(_WORDS, "=r,=r,=r,=r,r,r,r,r", [low, high], tl.int32, True, 4)


@triton.jit
def select_bytes(condition: tl.tensor, a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """`tl.where`, which would take the bytes out of their words."""
    if _INTERPRETED:
        return tl.where(condition, a, b)
    else:
        return tl.inline_asm_elementwise(
            _SELECT, "=r,r,r,r", [-condition.to(tl.int8), a, b], a.dtype, True, 4
        )


@triton.jit
def dot_bytes(inputs: tl.tensor, weights: tl.tensor, total: tl.tensor, SIGNED: tl.constexpr) -> tl.tensor:
    """`total`, plus the products of four input bytes and four int8 weights."""
    if _INTERPRETED:
        for i in tl.static_range(4):
            total += _byte(inputs, i, SIGNED) * _byte(weights, i, True)
        return total
    else:
        return tl.inline_asm_elementwise(
            _DOT_BYTES[1 * SIGNED], "=r,r,r,r", [inputs, weights, total], tl.int32, True, 1
        )


@triton.jit
def dot_shorts(
    inputs: tl.tensor, low: tl.tensor, high: tl.tensor, total: tl.tensor, SIGNED: tl.constexpr
) -> tl.tensor:
    """Likewise for four int16 weights, in two words."""
    if _INTERPRETED:
        total += _byte(inputs, 0, SIGNED) * (low << 16 >> 16) + _byte(inputs, 1, SIGNED) * (low >> 16)
        return total + _byte(inputs, 2, SIGNED) * (high << 16 >> 16) + _byte(inputs, 3, SIGNED) * (high >> 16)
    else:
        arguments = [inputs, low, high, total]
        return tl.inline_asm_elementwise(_DOT_SHORTS[1 * SIGNED], "=r,r,r,r,r", arguments, tl.int32, True, 1)


@triton.jit
def larger_of(total: tl.tensor, data: tl.tensor, flips: tl.tensor) -> tl.tensor:
    """The larger of an int16 from 0 to 255 and the unsigned byte `data ^ flips`."""
    if _INTERPRETED:
        return tl.maximum(total, (data.to(tl.int16) ^ flips.to(tl.int16)) & 0xFF).to(tl.int16)
    else:
        return tl.inline_asm_elementwise(_LARGER, "=r,=r,r,r,r,r", [total, data, flips], tl.int16, True, 4)


@triton.jit
def larger_short(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Of two int16 from 0 to 255."""
    if _INTERPRETED:
        return tl.maximum(a, b)
    else:
        return tl.inline_asm_elementwise("max.f16x2 $0, $1, $2;", "=r,r,r", [a, b], tl.int16, True, 2)


@triton.jit
def _byte(word: tl.tensor, PLACE: tl.constexpr, SIGNED: tl.constexpr) -> tl.tensor:
    return word << (24 - 8 * PLACE) >> 24 if SIGNED else (word >> (8 * PLACE)) & 0xFF
