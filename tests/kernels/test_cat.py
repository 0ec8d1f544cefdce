import random

import pytest
import torch

import gpuq
from gpuq import QParams
from tests.kernels import draws
from tests.support import assert_kernel_matches, assert_same, random_q


@draws.cases(50)
def test_any_concatenation(rng):
    shape = [rng.choice([1, 2, 3, 16]) for _ in range(rng.randint(1, 4))]
    dim = rng.randrange(-len(shape), len(shape))
    lengths = [rng.choice([0, 1, 3, 16, 24]) for _ in range(rng.randint(0, 4))] + [rng.choice([1, 16])]
    rng.shuffle(lengths)
    axis, shape[dim] = rng.randrange(len(shape)), sum(lengths)
    y, inputs, layout = (
        draws.qparams(rng, channels=shape[axis], axis=axis),
        [],
        rng.choice([None, "channels_last"]),
    )
    for shape[dim] in lengths:
        own = draws.qparams(rng, channels=shape[axis], axis=axis)
        inputs.append(draws.tensor(rng, shape, y if y.axis is None and rng.random() < 0.3 else own, layout))
    assert_kernel_matches(gpuq.cat, inputs, dim, qparams=y, numerics=rng.choice(draws.NUMERICS))


@pytest.mark.parametrize("dim", [0, 1, -1])
def test_one_launch_serves_many_inputs(dim):
    rng = random.Random(0)
    shapes = [[rng.randint(1, 3) if axis == dim % 4 else 2 for axis in range(4)] for _ in range(100)]
    inputs = [random_q(shape, QParams(0.01 * (i + 1), i), seed=i) for i, shape in enumerate(shapes)]
    _, launches = assert_kernel_matches(gpuq.cat, inputs, dim, qparams=QParams(0.3, -1))
    assert len(launches) == 4


@pytest.mark.parametrize("numerics", draws.NUMERICS)
@pytest.mark.parametrize("as_tensor", [False, True])
def test_an_input_with_the_results_parameters_is_copied(numerics, as_tensor):
    # At this scale, dequantizing overflows.
    x = random_q((2, 40), QParams(torch.tensor(3e37) if as_tensor else 3e37, 7))
    result, _ = assert_kernel_matches(gpuq.cat, [x, x], 1, qparams=QParams(3e37, 7), numerics=numerics)
    assert_same(result.data, torch.cat([x.data, x.data], 1))
