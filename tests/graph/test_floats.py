"""Models whose layers read, add and write floats, on the kernels."""

import pytest
import torch

import gpuq
from tests.quantizer.models import images, quantized
from tests.quantizer.test_floats import transformer
from tests.support import assert_kernel_matches


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    with gpuq.use_reference():
        return quantized(transformer(width=16), images(8, 3, 16, 16), check=False)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_transformer_gives_the_reference_bits(model, dtype):
    result, _ = assert_kernel_matches(model, images(1, 3, 16, 16).to(dtype))
    assert result.dtype == dtype
