"""What can be known of the GPU path without a GPU. Each check runs in a process that does not interpret."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import gpuq
from gpuq import QParams, QTensor, gpus, launch
from gpuq.runtime.compiler import compile_launch
from tests.kernels import sample
from tests.support import DEVICE, ROOT, random_q, run_python

# On sm90 and sm100, Triton gives small tiles to the older instruction.
TENSOR_CORE_PTX = {
    80: "mma.sync",
    89: "mma.sync",
    90: "wgmma.mma_async|mma.sync",
    100: "tcgen05.mma|mma.sync",
    120: "mma.sync",
}


def planned(calls, capability):
    with launch.dry_run(gpus.typical(f"sm{capability}")) as dry:
        for call in calls:
            call()
    return [step for plan, _ in dry.calls for step in plan.launches]


def forms_that_the_interpreter_skips():
    x, weight = (
        random_q((2, 64, 9, 9), device="cpu", channels_last=True),
        random_q((64, 64, 3, 3), device="cpu"),
    )
    for y in (QParams(0.5, 3), QParams(0.5, 3, torch.uint8)):
        yield lambda y=y: gpuq.conv2d(x, weight, qparams=y, activation="relu6")
    pair = QTensor(random_q((1, 2), device="cpu").data.expand(3, 2), x.qparams)  # too few to pack
    yield lambda: gpuq.affine(pair, None, None, qparams=x.qparams)
    huge = QTensor(torch.empty(2**31 + 64, dtype=torch.int8).as_strided(x.shape, (2**31, 1, 0, 0)), x.qparams)
    yield lambda: gpuq.add(huge, huge, qparams=x.qparams)


def accesses_before_the_wait(ptx):
    """What a thread does to global memory on any path that has passed no wait. None if there is no wait."""
    if "griddepcontrol.wait" not in ptx:
        return None
    body = re.sub(r"//.*|\.loc\s.*", "", ptx).partition(".entry")[2]
    lines = [line.strip(" \t\n{}") for line in re.split(r"(?<=[\w)]:)\s|;", body)]
    labels = {line.split()[-1][:-1]: index for index, line in enumerate(lines) if line.endswith(":")}
    seen, waiting, found = set(), [0], set()
    while waiting:
        if (index := waiting.pop()) in seen or "griddepcontrol.wait" in (line := lines[index]):
            continue
        seen.add(index)
        found.update(re.findall(r"(?<![.\w])(?:ld|ldu|st|atom|red|cp|prefetch|ret|exit)\b[\w.:]*", line))
        if jump := re.search(r"\bbra(?:\.uni)?\s+(\S+)", line):
            waiting.append(labels[jump[1]])
        elif table := re.search(r"\bbrx\.idx.*,\s*(\S+)", line):
            waiting += [labels[name] for name in re.findall(r"\$\w+", lines[labels[table[1]] + 1])]
        if not re.match(r"(bra|brx|ret|exit)\b", line):
            waiting.append(index + 1)
    return sorted(name for name in found if not re.fullmatch(r"(ld|st)\.(param|shared).*", name))


def test_a_path_around_the_wait_is_found():
    def accesses(jump):
        return accesses_before_the_wait(
            f".entry k() {{ ld.param.b64 %rd1, [p]; {jump} griddepcontrol.wait; ld.global.b8 %rs1, [%rd1];\n"
            "$L1:\n st.global.b8 [%rd1], %rs1; ret; }"
        )

    assert accesses("") == []
    assert accesses("@%p1 bra $L1;") == ["ret", "st.global.b8"]
    assert accesses("\n$T: .branchtargets $L1; brx.idx %r1, $T;") == ["ret", "st.global.b8"]


def compile_sample(capability):
    steps = planned([*sample.calls("cpu", capability), *forms_that_the_interpreter_skips()], capability)
    report = []
    for step in steps:
        compiled = compile_launch(step, capability)
        ptx = compiled.asm["ptx"]
        report.append(
            {
                "name": step.name,
                "uses_tensor_cores": bool(re.search(TENSOR_CORE_PTX[capability], ptx)),
                "multiplies": step.multiplies,
                "inexact": re.findall(
                    r"\b(?:div\.(?:approx|full)|rcp\.approx|(?:div|fma|mul|add)\S*\.ftz)\S*", ptx
                ),
                "shared": compiled.metadata.shared,
                "early": accesses_before_the_wait(ptx),
            }
        )
    print(json.dumps(report))


@pytest.mark.parametrize("capability", TENSOR_CORE_PTX)
def test_every_kernel_compiles(capability):
    done = run_python("-m", __name__, capability, cwd=ROOT)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    for kernel in report:
        assert kernel["uses_tensor_cores"] == (kernel["multiplies"] > 0), kernel
        assert not kernel["inexact"], kernel
        assert kernel["shared"] <= gpus.typical(f"sm{capability}").shared_memory, kernel
        if capability < 90:
            assert kernel["early"] is None, kernel
        elif kernel["name"] == "conv_hopper":  # the warps that wait for work end when the first ones say so
            assert kernel["early"] == ["prefetch.global.L2", "ret"], kernel
        elif re.search("conv_gemm|chain|conv_max_pool", kernel["name"]):
            assert kernel["early"] == ["prefetch.global.L2"], kernel
        else:
            assert not kernel["early"], kernel
    lacking = (
        {"conv_tma", "conv_hopper"} if capability < 90 else {"conv_hopper"} if capability > 90 else set()
    )
    assert {kernel["name"] for kernel in report} >= launched_kernels() - lacking


def launched_kernels():
    """The names that planners hand to `launch`."""
    sources = " ".join(path.read_text() for path in (ROOT / "gpuq" / "ops").rglob("*.py"))
    return set(re.findall(r"[^_]\blaunch\(\s*(?:kernels\.)?(?!self)(\w+),", sources))


def test_the_sample_runs_every_kernel():
    names = {step.name for step in sample.run()}
    assert names | {"conv_tma", "conv_hopper"} >= launched_kernels() > {"conv_gemm", "elementwise"}


@pytest.mark.skipif(DEVICE == "cuda", reason="every kernel test meets the real driver")
@pytest.mark.skipif(not shutil.which("gcc"), reason="Triton's launcher needs a C compiler")
def test_arguments_reach_the_driver(tmp_path):
    """Triton's real launcher, on a stand-in for the CUDA driver that only records."""
    source = Path(__file__).with_name("recording_driver.c")
    subprocess.run(
        ["gcc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", tmp_path / "libcuda.so.1", source],
        check=True,
    )
    done = run_python("-m", "tests.kernels.recording_driver", tmp_path, cwd=ROOT)
    assert done.returncode == 0, done.stderr
    assert int(done.stdout) > 30


if __name__ == "__main__":
    compile_sample(int(sys.argv[1]))
