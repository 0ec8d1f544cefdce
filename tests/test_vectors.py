"""Each system's published cases, by the reference and by the kernels. The files name their origin."""

import json
from functools import partial
from itertools import product

import pytest
import torch

import gpuq
from gpuq import QParams, QTensor, ranges
from tests.support import DEVICE, ROOT, assert_kernel_matches

FILES = {
    path.stem: json.loads(path.read_text()) for path in sorted((ROOT / "tests/data/vectors").glob("*.json"))
}
CONCAT = FILES["onnxruntime_concat"]


def cases(file):
    return pytest.mark.parametrize("case", FILES[file]["cases"], ids=lambda case: case["name"])


@pytest.fixture(params=["constant", "run_time"])
def given(request):
    """Hands numbers over as they are, or as tensors."""
    return partial(torch.tensor, device=DEVICE) if request.param == "run_time" else lambda value: value


def tensor(entry):
    return torch.tensor(entry["data"], dtype=dtype_of(entry), device=DEVICE).reshape(entry["shape"])


def dtype_of(entry):
    return getattr(torch, entry["dtype"])


def inputs_of(case):
    return {name: tensor(entry) for name, entry in case["inputs"].items()}


def check(case, function, *args, **kwargs):
    actual, _ = assert_kernel_matches(function, *args, **kwargs)
    torch.testing.assert_close(actual, tensor(case["expected"]), rtol=0, atol=case["atol"])


@cases("ngraph")
def test_ngraph(case, given):
    inputs, p = inputs_of(case), case["params"]
    x, padding = inputs["x"], "pads" in p and (p["pads"][::2], p["pads"][1::2])
    match case["op"]:
        case "max_pool":
            check(case, ranges.max_pool2d, x, p["kernel"], p["stride"], padding)
        case "avg_pool":
            check(
                case,
                ranges.avg_pool2d,
                x,
                p["kernel"],
                p["stride"],
                padding,
                count_include_pad=p["count_padding"],
            )
        case "quantize":
            check(
                case,
                ranges.quantize,
                x,
                given(p["range"]),
                dtype_of(case["expected"]),
                rounding=p["rounding"],
            )
        case "dequantize":
            check(case, ranges.dequantize, x, given(p["range"]))
        case op:
            assert op == "conv"
            options = {
                f"{name}_range": given(p[f"{key}_range"]) for name, key in zip(("x", "weight", "out"), "xwy")
            }
            if "residual" in inputs:
                options["residual"] = inputs["residual"].clamp(
                    min=p.get("residual_floor", -128 * (inputs["residual"].dtype == torch.int8))
                )
                options["residual_range"] = given(p["residual_range"])
            geometry = p["stride"], padding, p["dilation"]
            check(
                case, ranges.conv2d, x, inputs["w"], inputs.get("bias"), *geometry, relu=p["relu"], **options
            )


@cases("tflite_io")
def test_tflite(case, given):
    x, bounds = inputs_of(case)["x"], given(case["params"]["range"])
    dtype = dtype_of(case["expected"]) if case["op"] == "quantize" else x.dtype
    qparams = ranges.tflite_qparams(bounds, dtype).snapshot()
    assert {"scale": qparams.scale, "zero_point": qparams.zero_point} == case["derived"]
    function = (
        partial(ranges.tflite_quantize, dtype=dtype) if case["op"] == "quantize" else ranges.tflite_dequantize
    )
    check(case, function, x, bounds)


@cases("tensorflow_add")
def test_tensorflow(case, given):
    arguments = *inputs_of(case).values(), given(case["params"]["x_range"]), given(case["params"]["y_range"])
    check(case, lambda: ranges.quantized_add(*arguments)[0])
    assert list(map(float, ranges.quantized_add(*arguments)[1])) == case["expected_range"]


def concat(case, fields):
    p = case["params"]
    dtype = dtype_of(case["expected"])
    tensors = [QTensor(f["data"], QParams(f["scale"], f["zero_point"], dtype)) for f in fields.values()]
    return gpuq.cat(tensors, p["axis"], qparams=QParams(p["y_scale"], p["y_zero_point"], dtype)).data


def concat_fields(case):
    p = case["params"]
    return {
        name: {"data": data, "scale": scale, "zero_point": zero_point}
        for (name, data), scale, zero_point in zip(inputs_of(case).items(), p["scales"], p["zero_points"])
    }


@cases("onnxruntime_concat")
def test_concat_with_each_mix_of_constants_and_tensors(case):
    for run_time in product([False, True], repeat=len(case["inputs"])):
        fields = concat_fields(case)
        for f, is_tensor in zip(fields.values(), run_time):
            if is_tensor:
                f["scale"] = torch.tensor(f["scale"], device=DEVICE)
                f["zero_point"] = torch.tensor(f["zero_point"], dtype=f["data"].dtype, device=DEVICE)
        check(case, concat, case, fields)


@pytest.mark.parametrize("bad", CONCAT["rejected"], ids=lambda bad: f"{bad['base']}-{bad['field']}")
def test_concat_refuses_a_field_of_the_wrong_type(bad):
    (case,) = (case for case in CONCAT["cases"] if case["name"] == bad["base"])
    fields = concat_fields(case)
    spoiled = fields[bad["input"]]
    spoiled[bad["field"]] = torch.as_tensor(bad.get("value", spoiled["data"]), device=DEVICE).to(
        dtype_of(bad)
    )
    with pytest.raises(TypeError, match=rf"{bad['field']}.* torch\.{bad['dtype']}"):
        concat(case, fields)
