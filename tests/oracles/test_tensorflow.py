"""The reference of TensorFlow's ops equals TensorFlow. It is too large for CI, so these run where it is."""

import numpy as np
import pytest
import torch

from gpuq import ranges
from tests.support import assert_same

tf = pytest.importorskip("tensorflow")
pytestmark = pytest.mark.usefixtures("reference")


def random_ranges(count, seed):
    """Decimals, powers of two and arbitrary floats, over six orders of magnitude, with and without zero."""
    rng = np.random.default_rng(seed)
    ends = rng.normal(size=(count, 2))
    ends[::3] = ends[::3].round(1)
    ends[1::3] = np.sign(ends[1::3]) * 2 ** ends[1::3].round()
    ends = (np.sort(ends) + np.array([0, 0.5])) * 10.0 ** rng.integers(-3, 3, (count, 1))
    return ends.astype(np.float32).tolist()


def stored(x):
    return tf.bitcast(x.numpy(), tf.quint8 if x.dtype == torch.uint8 else tf.qint32)


def plain(x):
    return torch.from_numpy(np.array(tf.bitcast(x, tf.uint8 if x.dtype == tf.quint8 else tf.int32)))


# Beyond these kinds of broadcast, TensorFlow's results are wrong.
@pytest.mark.parametrize(
    "shapes",
    [((999,), (999,)), ((999,), (1,)), ((), (9, 99)), ((1,), (1,)), ((9, 99), (99,)), ((4, 9), (7, 4, 9))],
    ids=str,
)
def test_quantized_add(shapes):
    generator = torch.Generator().manual_seed(0)
    for x_range, y_range in zip(random_ranges(300, 0), random_ranges(300, 1)):
        x, y = (torch.randint(256, shape, dtype=torch.uint8, generator=generator) for shape in shapes)
        bounds = dict(zip(("min_x", "max_x", "min_y", "max_y"), x_range + y_range))
        z, low, high = tf.raw_ops.QuantizedAdd(x=stored(x), y=stored(y), **bounds)
        total, total_range = ranges.quantized_add(x, y, x_range, y_range)
        assert_same(total, plain(z))
        assert total_range == (float(low), float(high))


def test_requantize():
    x = torch.randint(-(2**18), 2**18, (5000,), dtype=torch.int32, generator=torch.Generator().manual_seed(0))
    for index, (low, high) in enumerate(random_ranges(300, 2)):
        low, high = min(low, 0), abs(high) + 0.25  # TensorFlow wants zero within the result's range
        limit = max(-low, high) * 2**14
        wide = (-limit, limit * (1 + index % 2 / 2**15))
        names = ("input_min", "input_max", "requested_output_min", "requested_output_max")
        bounds = dict(zip(names, (*wide, low, high)))
        expected = tf.raw_ops.Requantize(input=stored(x), out_type=tf.quint8, **bounds)[0]
        assert_same(ranges.tf_requantize(x, wide, (low, high)), plain(expected))


def test_conversions_agree_with_the_float32_ops():
    """QuantizeV2 and Dequantize compute in float32 what QuantizedAdd's own conversions do in float64."""
    for low, high in random_ranges(100, 3):
        low, high = min(low, 0), abs(high) + 0.25
        t = torch.linspace(1.1 * low, 1.1 * high, 5000)
        q = ranges.tf_quantize(t, (low, high))
        expected = plain(tf.quantization.quantize(t.numpy(), low, high, tf.quint8, "MIN_FIRST")[0])
        differences = (q.int() - expected.int()).abs()
        assert differences.max() <= 1 and differences.sum() <= 10
        for x in (q, (q.int() - 128) << 24):
            real = torch.from_numpy(tf.quantization.dequantize(stored(x), low, high, "MIN_FIRST").numpy())
            actual = ranges.tf_dequantize(x, (low, high))
            torch.testing.assert_close(actual, real, rtol=0, atol=1e-6 * (high - low))
