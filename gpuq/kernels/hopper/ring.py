"""Slots of shared memory that the producer fills in turn, and that the consumers give back."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier


class Ring(NamedTuple):
    """Two barriers for each slot. Its uses are numbered from 0, in the order of filling."""

    full: gl.shared_memory_descriptor
    empty: gl.shared_memory_descriptor


@gluon.jit
def barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    made = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT):
        mbarrier.init(made.index(index), count=ARRIVALS)
    return made


@gluon.jit
def make_ring(SLOTS: gl.constexpr, READERS: gl.constexpr) -> Ring:
    return Ring(barriers(SLOTS, 1), barriers(SLOTS, READERS))


@gluon.jit
def _place(ring: Ring, use: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """The slot, and the parity of its barriers' phase."""
    lap = (gl.to_tensor(use).to(gl.uint32) // ring.full.shape[0]).to(gl.int32)
    return use - lap * ring.full.shape[0], lap & 1


@gluon.jit
def wait_until_empty(ring: Ring, use: gl.tensor) -> gl.tensor:
    slot, parity = _place(ring, use)
    mbarrier.wait(ring.empty.index(slot), parity ^ 1)  # the phase before the first counts as complete
    return slot


@gluon.jit
def wait_until_full(ring: Ring, use: gl.tensor) -> gl.tensor:
    slot, parity = _place(ring, use)
    mbarrier.wait(ring.full.index(slot), parity)
    return slot


@gluon.jit
def give_back(ring: Ring, use: gl.tensor, wanted: gl.tensor) -> None:
    slot, _ = _place(ring, use)
    mbarrier.arrive(ring.empty.index(slot), pred=wanted)
