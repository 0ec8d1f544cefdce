"""What stays in float: transformers, and the caller's type."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gpuq
from tests.quantizer.models import Net, block, error, images, quantized, relative

DATA = images(16, 3, 16, 16)
NARROW = [torch.float16, torch.bfloat16]


class Block(nn.Module):
    def __init__(self, width, fused):
        super().__init__()
        self.first, self.second = nn.LayerNorm(width), nn.LayerNorm(width)
        self.q, self.k, self.v, self.out = (nn.Linear(width, width) for _ in range(4))
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.fused = fused
        # One channel is far larger than the rest, as in trained ones.
        for norm, layers in ((self.first, (self.q, self.k, self.v)), (self.second, (self.up,))):
            norm.weight.data[3] = 200
            for layer in layers:
                layer.weight.data[:, 3] /= 200

    def forward(self, x):
        y = self.first(x)
        q, k, v = (f(y).unflatten(2, (2, -1)).transpose(1, 2) for f in (self.q, self.k, self.v))
        y = F.scaled_dot_product_attention(q, k, v) if self.fused else (q / 4 @ k.mT).softmax(-1) @ v
        x = x + self.out(y.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.second(x))))


def transformer(fused=True, width=32):
    """Its first token is massive."""

    def forward(m, x):
        x = m.embed(x).flatten(2).transpose(1, 2) + m.places
        return m.head(m.norm(m.blocks(x))[:, 1:].mean(1))

    places = torch.randn(16, width) / 4
    places[0, 5] = 2000
    return Net(
        forward,
        embed=nn.Conv2d(3, width, 4, 4),
        places=places,
        blocks=nn.Sequential(Block(width, fused), Block(width, fused)),
        norm=nn.LayerNorm(width),
        head=nn.Linear(width, 8),
    )


def float_types(model, x):
    return {node.name: y.dtype for node, y in model.walk(x) if torch.is_tensor(y) and y.is_floating_point()}


@pytest.mark.parametrize("fused", [True, False])
def test_a_transformer_multiplies_in_int8_around_a_float_stream(fused, tmp_path):
    model = transformer(fused)
    result = quantized(model, DATA, check=False)
    x = images(4, 3, 16, 16, seed=1)
    assert error(result, model, x) < 0.03
    kinds = {(layer.op, layer.kind) for layer in result.layers()}
    assert {kind for op, kind in kinds if op in ("conv", "linear")} == {"int8"}
    assert {kind for op, kind in kinds if op in ("layer_norm", "add", "softmax")} == {"float"}
    assert "dequantize" not in dict(kinds)
    gpuq.save(result, tmp_path / "model.gpuq")
    loaded = gpuq.load(tmp_path / "model.gpuq").to(x.device)
    for dtype in NARROW:
        assert set(float_types(loaded, x.to(dtype)).values()) == {dtype}
        assert torch.equal(loaded(x.to(dtype)), result(x.to(dtype)))
        assert relative(result(x.to(dtype)).float(), model(x)) < 0.04
    assert result(x.double()).dtype == torch.float64


def test_positions_are_added_to_a_norms_result_in_float():
    def forward(m, x):
        x = m.embed(x).flatten(2).transpose(1, 2)
        angles = torch.arange(x.shape[1], device=x.device)[:, None] * m.rates
        y = m.block.first(m.block(x))
        return m.block.up(y + torch.cat([angles.sin(), angles.cos()], 1))

    model = Net(forward, embed=nn.Conv2d(3, 32, 4, 4), rates=torch.rand(16), block=Block(32, True))
    result = quantized(model, DATA, check=False)
    assert {layer.kind for layer in result.layers() if layer.op in ("add", "cat")} == {"float"}
    assert error(result, model, DATA) < 0.03


def test_a_transformer_block_takes_no_pass_to_convert_or_add():
    steps = quantized(transformer(), DATA, check=False).traffic().steps
    names = [step.layers[-1].removeprefix("blocks.1.") for step in steps if "blocks.1." in step.layers[-1]]
    passes = "first first.quantize q k v scaled_dot_product_attention out second second.quantize up down"
    assert [name for name in names if name not in passes.split()] == []
    assert len(names) >= 7


# Each would overflow, vanish, blur or raise in float16.
BEYOND_FLOAT16 = {
    "a huge value": lambda y: (y.softmax(1) * 1e3).square().softmax(1),
    "a faint value": lambda y: (y.softmax(1) * 1e-4 * 1e-4).tanh() * 1e4 * 1e4,
    "a large angle": lambda y: (y.softmax(1) * 1e3).sin(),
    "a logarithm": lambda y: (y * 30).softmax(1).add(1e-30).log(),
    "a fill that calibration never uses": lambda y: y.masked_fill(y > 1e3, torch.finfo().min).softmax(1),
    "parts that go different ways": lambda y: (
        (parts := y.softmax(1).split(4, 1))[0] + parts[1].mul(1e6).tanh()
    ),
}


@pytest.mark.parametrize("name", BEYOND_FLOAT16)
def test_what_float16_cannot_hold_stays_in_float32(name):
    model = Net(
        lambda m, x: BEYOND_FLOAT16[name](m.last(m.stem(x))), stem=block(3, 8), last=nn.Conv2d(8, 8, 1)
    )
    result, x = quantized(model, DATA, check=False), DATA.half()
    assert relative(result(x).float(), result(x.float())) < 2e-3


SUMS_OF_PIXELS = {
    "a sum": lambda y: y.square().sum(2) / y.shape[2],
    "a Gram matrix": lambda y: y @ y.mT / y.shape[2],
    "an einsum": lambda y: torch.einsum("nap,nbp->nab", y, y) / y.shape[2],
    "weights that add up over the channels": lambda y: y.softmax(1) @ (y * 64).mT / y.shape[2],
}


@pytest.mark.parametrize("name", SUMS_OF_PIXELS)
def test_a_sum_over_pixels_does_not_overflow_on_a_larger_image(name):
    model = Net(lambda m, x: SUMS_OF_PIXELS[name](m.stem(x).flatten(2)), stem=block(3, 8))
    small = images(4, 3, 4, 4) * 5
    result, x = quantized(model, small, check=False), small.repeat(1, 1, 16, 16).half()
    assert relative(result(x).float(), result(x.float())) < 2e-3


def test_attention_over_any_number_of_pixels_is_in_the_callers_type():
    def forward(m, x):
        y = m.stem(x).flatten(2)
        return y @ (y.mT @ y).softmax(-1).transpose(1, 2)

    result = quantized(Net(forward, stem=block(3, 8)), DATA[:2], check=False)
    assert set(float_types(result, DATA[:2].half()).values()) == {torch.float16}


def test_a_last_layer_adds_the_input_in_its_type():
    model = Net(lambda m, x: m.last(m.stem(x)) + x, stem=block(3, 8), last=nn.Conv2d(8, 3, 3, padding=1))
    result = quantized(model, DATA)
    assert result.report.float_layers == []
    for dtype in NARROW:
        x = DATA.to(dtype)
        assert float_types(result, x) == {"last": dtype}
        assert torch.equal(result(x), result(x.float()).to(dtype))
