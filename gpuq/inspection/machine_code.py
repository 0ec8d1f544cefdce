"""Figures from a kernel's machine code. Its line table says which source line each instruction is from."""

import inspect
import re
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from gpuq.core.operand import VECTOR
from gpuq.kernels import INTERPRETED, arithmetic, epilogue, rounding
from gpuq.runtime.compiler import compile_launch, disassembled, for_each_variant, ptxas_notes, resources
from gpuq.runtime.launches import Launch

Line = tuple[str, int]  # a source file's name and a line of it

_TENSOR_CORE = re.compile(r"IMMA|IGMMA|UTCIMMA")
_NOT_ARITHMETIC = re.compile(r"LD|ULD|ST|BAR|BRA|BSSY|BSYNC|CALL|RET|EXIT|NOP|SHFL|WARPSYNC")
_BYTES = {"U8": 1, "S8": 1, "U16": 2, "S16": 2, "64": 8, "128": 16, "256": 32}


@dataclass(frozen=True)
class MachineCode:
    """Counts are of instructions in the code, per thread, and not of instructions executed."""

    kernel: str
    registers: int
    spilled_bytes: int
    shared_memory: int
    tensor_core: str | None
    approximate_divisions: int
    instructions: int
    # Of the innermost loop around a tensor-core instruction. None if there is none: short sums are unrolled.
    main_loop: int | None
    # The narrowest global load at each source line that loads a tile of bytes, or "TMA". These are the
    # inputs, weights and residuals: per-channel constants are rows of 32-bit values.
    tile_loads: dict[str, int]
    # Arithmetic from the int32 sum to the packed byte, per output. None if the kernel has no epilogue.
    epilogue: float | None
    # ptxas waits for a `wgmma` that the kernel meant to overlap.
    serialized: bool = False


class _Instruction(NamedTuple):
    opcode: str
    line: Line
    loops_to: int | None  # the index that a backward branch goes to


def read_all(steps: Iterable[Launch], capability: int) -> dict[Hashable, MachineCode]:
    """Compile and read on all cores. The keys are the launches' `variant`s."""
    return for_each_variant(steps, lambda step: read(step, capability))


def read(step: Launch, capability: int) -> MachineCode:
    if INTERPRETED:
        raise RuntimeError("kernels cannot be compiled in a process that started with TRITON_INTERPRET=1")
    compiled = compile_launch(step, capability)
    listing = disassembled(compiled, "nvdisasm", "-g", "-c")
    used, code = resources(compiled), _instructions(listing)
    products = [index for index, one in enumerate(code) if _TENSOR_CORE.match(one.opcode)]
    loops = [range(one.loops_to, end + 1) for end, one in enumerate(code) if one.loops_to is not None]
    return MachineCode(
        kernel=step.name,
        registers=used["REG"],
        # A device-side assertion keeps its arguments on the stack, and is no spill.
        spilled_bytes=used["STACK"] * any(one.opcode.startswith("LDL") for one in code),
        shared_memory=compiled.metadata.shared,
        tensor_core=code[products[0]].opcode.split(".")[0] if products else None,
        approximate_divisions=len(
            re.findall(r"\b(?:div\.full|div\.approx|rcp\.approx)", compiled.asm["ptx"])
        ),
        instructions=sum(one.opcode != "NOP" for one in code),
        main_loop=min((len(loop) for loop in loops if any(i in loop for i in products)), default=None),
        tile_loads=_tile_loads(
            compiled.asm["ttgir" if step.kernel.is_gluon() else "ttir"], compiled.asm["ptx"]
        ),
        epilogue=_epilogue(code),
        serialized=step.kernel.is_gluon() and _is_serialized(listing, ptxas_notes(compiled, capability)),
    )


def _instructions(listing: str) -> list[_Instruction]:
    code: list[_Instruction] = []
    labels: dict[str, int] = {}
    line = ("", 0)
    for text in listing.splitlines():
        if found := re.match(r'\s*//## File "(.*?)", line (\d+)', text):
            line = Path(found[1]).name, int(found[2])
        elif found := re.match(r"(\.L\w+):", text):
            labels[found[1]] = len(code)
        elif found := re.match(r"\s*/\*[0-9a-f]+\*/\s+(?:@\S+\s+)?([\w.]+)(?:.*`\((\S+)\))?", text):
            code.append(
                _Instruction(found[1], line, labels.get(found[2]) if found[1].startswith("BRA") else None)
            )
    if not any(one.line[1] for one in code):
        raise RuntimeError("the machine code has no line table: unset TRITON_DISABLE_LINE_INFO")
    return code


def _is_serialized(listing: str, notes: str) -> bool:
    """A main loop that overlaps its steps waits for all but the last group of `wgmma`, and not for all.

    `ptxas` may also keep that wait and add a full one, which only its notes tell from the kernel's own.
    """
    return "warpgroup.wait is injected" in notes or not re.search(
        r"WARPGROUP\.DEPBAR\.LE gsb0, 0x[1-9a-f]", listing
    )


def _width(opcode: str) -> int:
    return next((_BYTES[part] for part in opcode.split(".") if part in _BYTES), 4)


def _tile_loads(ir: str, ptx: str) -> dict[str, int]:
    locations = dict(re.findall(r"^(#loc\d*) = (.*)$", ir, re.MULTILINE))

    def innermost(name: str) -> Line:
        while inner := re.search(r"#loc\d*", locations[name]):
            name = inner[0]
        path, number = re.findall(r'"(.*)":(\d+)', locations[name])[0]
        return Path(path).name, int(number)

    tiles = re.findall(r"tt\.load .*: tensor<(?!1x)\d+x\d+x!tt\.ptr<i8>(?:, #\w+)?> loc\((#loc\d*)\)", ir)
    lines = set(map(innermost, tiles))
    widths = {"TMA": VECTOR} if "cp.async.bulk.tensor" in ptx else {}
    for line, text in _ptx_lines(ptx):
        if line in lines and (width := _loaded_bytes(text)):
            place = "{}:{}".format(*line)
            widths[place] = min(width, widths.get(place, VECTOR))
    return widths


def _ptx_lines(ptx: str) -> Iterator[tuple[Line, str]]:
    """A load is inline assembly of several lines, which LLVM numbers as if they followed in the source."""
    files = {number: Path(path).name for number, path in re.findall(r'\.file\s+(\d+)\s+"(.*?)"', ptx)}
    line, in_assembly, is_placed = ("", 0), False, False
    for text in ptx.splitlines():
        if text.endswith(" inline asm"):
            in_assembly, is_placed = "begin" in text, False
        elif not (found := re.match(r"\s*\.loc\s+(\d+)\s+(\d+)", text)):
            yield line, text
        elif not is_placed:
            line, is_placed = (files[found[1]], int(found[2])), in_assembly


def _loaded_bytes(instruction: str) -> int | None:
    if found := re.search(r"cp\.async\.c[ag]\.shared\.global.*\], (\w+)", instruction):
        return int(found[1], 0)
    if found := re.search(r"ld\.global\S*?(?:\.v(\d))?\.[bus](\d+)\s", instruction):
        return int(found[1] or 1) * int(found[2]) // 8
    return None


def _epilogue(code: list[_Instruction]) -> float | None:
    """The store's own line addresses and transposes the tile. Of it, only the packing of bytes counts."""
    body, store = _epilogue_lines()
    shared_files = {Path(module.__file__ or "").name for module in (rounding, arithmetic)}
    outputs = sum(_width(one.opcode) for one in code if one.opcode.startswith("STG"))
    lines = {one.line for one in code}
    if not lines & store or not {name for name, _ in lines} & shared_files:
        return None
    count = sum(
        one.opcode.startswith(("PRMT", "I2I"))
        if one.line in store
        else (one.line in body or one.line[0] in shared_files) and not _NOT_ARITHMETIC.match(one.opcode)
        for one in code
    )
    return count / outputs


@cache
def _epilogue_lines() -> tuple[set[Line], set[Line]]:
    """The lines that round a tile, and those that store it."""

    def lines(function: Any) -> set[Line]:
        source, first = inspect.getsourcelines(function.fn)
        return {(Path(epilogue.__file__).name, number) for number in range(first, first + len(source))}

    return lines(epilogue.round_tile), lines(epilogue.store_tile)
