"""Hypothesis strategies for tensors in every layout, with every form of parameters."""

import torch
from hypothesis import strategies as st

from gpuq import QParams, QTensor
from gpuq.quant import RANGES
from tests.support import DEVICE, random_q

SCALES = st.sampled_from([0.5, 0.25, 0.03, 0.07, 1.0])


@st.composite
def strided_like(draw, tensor):
    """A copy with its axes in any order in memory, and perhaps with gaps and an odd start."""
    order = draw(st.permutations(range(tensor.dim())))
    step, start = draw(st.sampled_from([(1, 0), (1, 0), (1, 1), (2, 0)]))
    permuted = tensor.permute(order)
    buffer = tensor.new_zeros(start + tensor.numel() * step)
    return buffer[start::step].view(permuted.shape).copy_(permuted).movedim(tuple(range(len(order))), order)


@st.composite
def qparams(draw, shape=(), axis=None):
    """Constants or tensors, each per tensor or along `axis`."""
    dtype = draw(st.sampled_from([torch.int8, torch.uint8]))
    parameters = []
    for values, kind in ((SCALES, torch.float32), (st.integers(*RANGES[dtype]), dtype)):
        count = 1 if axis is None else draw(st.sampled_from([shape[axis], 1]))
        numbers = (draw(st.lists(values, min_size=3, max_size=3)) * count)[:count]
        parameters.append(
            torch.tensor(numbers, dtype=kind, device=DEVICE) if draw(st.booleans()) else numbers
        )
    return QParams(*parameters, dtype, axis)


@st.composite
def activations(draw, shape, axis=None):
    x = random_q(shape, draw(qparams(shape, axis)), seed=draw(st.integers(0, 9)))
    return QTensor(draw(strided_like(x.data)), x.qparams)
