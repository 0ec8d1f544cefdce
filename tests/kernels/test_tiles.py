"""The kernels that walk tiles use 64-bit offsets where a tensor spans 2**31 elements, and only there."""

from functools import partial

import pytest
import torch
import triton.language as tl

import gpuq
from gpuq import QParams, QTensor
from gpuq.kernels.tiles import Tile
from tests.support import DEVICE, assert_kernel_matches, random_q

OPS = {
    "pad": partial(gpuq.pad, pad=(1, 1, 2, 2), mode="reflect"),
    "nearest": partial(gpuq.resize, size=5),
    "bilinear": partial(gpuq.resize, size=5, mode="bilinear"),
    "softmax_across": partial(gpuq.softmax, dim=1, qparams=QParams(1 / 256, -128)),
    "softmax_along": partial(gpuq.softmax, dim=2, qparams=QParams(1 / 256, -128)),
}


def index_types(launches):
    values = [getattr(argument, "value", None) for step in launches for argument in step.args]
    return {value.index_type for value in values if isinstance(value, Tile)}


@pytest.mark.parametrize("op", OPS)
def test_the_last_row_is_right(op):
    near = random_q((1, 16, 3, 4))
    # Only the pages that hold values are ever touched.
    far = torch.empty_strided(near.shape, (0, 1, 2**30 + 16, 16), dtype=torch.int8, device=DEVICE)
    for data, index_type in ((near.data, tl.int32), (far.copy_(near.data), tl.int64)):
        _, launches = assert_kernel_matches(OPS[op], QTensor(data, near.qparams))
        assert index_types(launches) == {index_type}
