"""Random quantized graphs, with the odd channel counts and the patterns that lowering rewrites."""

import random

import torch

import gpuq
from gpuq.graph.infer import infer
from gpuq.graph.ir import Graph
from gpuq.graph.passes.rewrite import remove_dead
from gpuq.quant import RANGES
from tests.support import random_q

COUNTS = (1, 3, 4, 6, 12, 16, 24, 40)


class Network:
    """A graph under construction. Scales are tie-heavy, so that a changed formula changes bits."""

    def __init__(self, seed=0, dtype=torch.int8, numerics="onnx", channels=3, size=6, quantized_input=False):
        self.random, self.dtype, self.numerics = random.Random(seed), dtype, numerics
        self.graph, shape = Graph(), (2, channels, size, size)
        self.shared, self.weight_zero_points = self.qparams(), True
        if quantized_input:
            self.x = self.graph.input("x", shape, dtype, self.shared, free=(0, 2, 3))
        else:
            x = self.graph.input("x", shape, free=(0, 2, 3))
            self.x = self.graph.add("quantize", x, qparams=self.shared)

    def qparams(self, channels=1):
        middle = RANGES[self.dtype][0] + 128
        scales = [self.random.choice((0.03, 0.05, 0.06, 0.0625, 0.125)) for _ in range(channels)]
        zero_points = [middle + self.random.randint(-40, 40) for _ in range(channels)]
        return gpuq.QParams(scales, zero_points, self.dtype, 1 if channels > 1 else None)

    def value(self, name):
        return infer(self.graph)[name]

    def count(self, name):
        return self.value(name).shape[1]

    def op(self, op, *inputs, qparams=None, **options):
        qparams = qparams or self.random.choice((self.shared, self.qparams()))
        return self.graph.add(op, *inputs, qparams=qparams, numerics=self.numerics, **options)

    def constant(self, shape, qparams):
        return self.graph.constant(random_q(shape, qparams, self.random.getrandbits(30), "cpu"))

    def conv(self, x, out, kernel=1, groups=1, residual=None, transposed=False, **options):
        depth = self.count(x) // groups
        scales = [self.random.uniform(0.5, 1) / 70 / (depth * kernel**2) ** 0.5 for _ in range(out)]
        middle = RANGES[self.dtype][0] + 128
        zero_points = [middle + self.random.randint(-3, 3) * self.weight_zero_points for _ in range(out)]
        shape = (depth, out, kernel, kernel) if transposed else (out, depth, kernel, kernel)
        weight = self.constant(shape, gpuq.QParams(scales, zero_points, self.dtype, int(transposed)))
        bias = torch.tensor([self.random.randint(-999, 999) for _ in range(out)], dtype=torch.int32)
        op = "conv_transpose" if transposed else "conv"
        inputs = (x, weight, self.graph.constant(bias), residual)
        return self.op(op, *inputs, groups=groups, **{"padding": kernel // 2} | options)

    def shuffle(self, x):
        count = self.count(x)
        split = self.graph.add("reshape", x, shape=(None, 2, count // 2, *self.value(x).shape[2:]))
        swapped = self.graph.add("permute", split, dims=(0, 2, 1, 3, 4))
        return self.graph.add("reshape", swapped, shape=(None, count, *self.value(x).shape[2:]))

    def finish(self, outputs):
        self.graph.outputs = outputs
        return remove_dead(self.graph)

    def block(self, x, earlier):
        """One random layer or block after `x`. `earlier` values have the same spatial size."""
        pick, add, count = self.random.choice, self.graph.add, self.count(x)
        twin = pick([name for name in earlier if self.count(name) == count])
        match self.random.randrange(17):
            case 0:
                return self.conv(x, pick(COUNTS), pick((1, 3)), activation=pick((None, "relu", "silu")))
            case 1:
                return self.conv(x, count * pick((1, 1, 2)), 3, groups=count, activation="relu6")
            case 2:
                groups = pick([n for n in (1, 2, 3, 4) if count % n == 0])
                return self.conv(x, groups * pick((2, 8, 12)), 3, groups=groups)
            case 3:
                low = RANGES[self.dtype][0]
                return self.conv(x, count, residual=twin, clamp=(low + 20, low + 230))
            case 4:
                return self.op(pick(("add", "sub")), self.conv(x, count), twin)
            case 5:
                parts = [self.conv(x, pick(COUNTS)), pick(earlier), self.conv(x, 16, qparams=self.shared)]
                return self.op("cat", *self.random.sample(parts, pick((2, 3))), dim=1)
            case 6:
                return self.op("cat", x, self.conv(x, 12, qparams=self.shared), dim=-3, qparams=self.shared)
            case 7:
                pooled = self.op("mean", x, dims=(2, 3), keepdim=True)
                return self.op(pick(("mul", "add")), self.conv(self.conv(pooled, 6), pick((1, count))), x)
            case 8 if count % 2 == 0:
                kept, rest = (add("slice", x, dim=1, start=n, stop=n + count // 2) for n in (0, count // 2))
                return self.shuffle(self.op("cat", kept, self.conv(rest, count // 2), dim=1))
            case 9:
                return add("slice", x, dim=1, start=count // 3, step=pick((1, 2, -1)))
            case 10:
                return add("max_pool", x, kernel_size=3, stride=1, padding=1)
            case 11:
                return self.op("avg_pool", x, kernel_size=2, stride=1, padding=((0, 1), (1, 0)))
            case 12:
                return add("lookup", x, self.constant((256,), self.qparams()))
            case 13:
                wide = self.conv(x, 24, qparams=self.qparams(24))
                terms = [self.graph.constant(torch.linspace(*ends, 24)) for ends in ((0.5, 1), (-1, 1))]
                wide = add("affine", wide, *terms, qparams=self.qparams(24))
                part = add("slice", wide, dim=1, start=pick((0, 5)), stop=pick((18, None)))
                return self.conv(part, self.count(part), 3, groups=self.count(part))
            case 14:
                padded = add("pad", x, pad=(1, 0, 0, 2), value=pick((0.0, 1.0)))
                mode = pick(("nearest", "bilinear"))
                return self.op("resize", padded, size=self.value(x).shape[2:], mode=mode)
            case 15:
                return self.op("add", x, self.constant(pick(((count, 1, 1), (1,))), self.qparams()))
        return self.conv(x, pick(COUNTS), 3, transposed=True)


def random_graph(seed, blocks=7):
    choose = random.Random(seed).choice
    net = Network(
        seed,
        choose((torch.int8, torch.uint8)),
        choose(("onnx", "tflite", "xnnpack")),
        choose((1, 3, 5, 16)),
        quantized_input=choose((False, True)),
    )
    values = [net.x]
    for _ in range(blocks):
        values.append(net.block(values[-1], values))
    return net.finish({"last": net.graph.add("dequantize", values[-1]), "others": [choose(values)]})


def classifier(seed=0, dtype=torch.int8):
    """Float in and out: a residual, a concatenation in place, a table, per-channel scales and a linear."""
    net = Network(seed, dtype)
    stem = net.conv(net.x, 12, 3, activation="relu", name="stem", qparams=net.qparams(12))
    narrow = net.conv(stem, 12, 3, groups=12, name="depthwise")
    left = net.conv(narrow, 12, residual=narrow, qparams=net.shared, name="left")
    right = net.graph.add("lookup", net.conv(narrow, 6), net.constant((256,), net.shared))
    pooled = net.op("global_avg_pool", net.op("cat", left, right, dim=1, qparams=net.shared))
    weight = net.constant((5, 18), gpuq.QParams([0.01, 0.02, 0.03, 0.04, 0.05], 0, torch.int8, 0))
    sums = net.graph.add("linear", net.graph.add("flatten", pooled), weight, name="head")
    return net.finish(net.graph.add("dequantize", sums))


def example(graph, batch=2, size=None, seed=0, device="cpu"):
    value = graph.inputs[0]
    shape = (batch, value.shape[1], *(size or value.shape[2:]))
    if value.qparams is not None:
        return random_q(shape, value.qparams, seed, device).data
    return (3 * torch.randn(shape, generator=torch.Generator().manual_seed(seed))).to(device)
