"""Test, tune and measure gpuq on this GPU.

The most valuable work comes first. Run the command again to go on where the time ended.
"""

import argparse
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from gpuq.cli._measuring import add_shared_arguments
from gpuq.cli._options import positive
from gpuq.cli._outputs import protect_inputs
from gpuq.terminal import printable

_RESULTS, _PLOT = "results.json", "results.png"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("measured"),
        metavar="FOLDER",
        help="for results, logs and the tuning table",
    )
    parser.add_argument(
        "--resume", type=Path, metavar="FOLDER", help="an earlier run's folder to go on from; it is only read"
    )
    parser.add_argument(
        "--wheels", type=Path, metavar="FOLDER", help="install its wheels for this run, with no network"
    )
    add_shared_arguments(parser, budget=540)
    parser.add_argument(
        "--tuning", type=positive, default=120, metavar="SECONDS", help="for tuning models, in all (120)"
    )
    parser.add_argument(
        "--file", action="append", default=[], help="an ONNX or TFLite model to time too; may be repeated"
    )
    parser.add_argument("--again", action="store_true", help="repeat the selected cases, finished ones too")


def run(args: argparse.Namespace) -> int:
    with TemporaryDirectory(prefix="gpuq-", ignore_cleanup_errors=True) as scratch:
        return _measure(args, Path(scratch), time.monotonic() + args.budget)


def _measure(args: argparse.Namespace, scratch: Path, deadline: float) -> int:
    from gpuq.bench import checks, profile, report, results, runner, suites
    from gpuq.bench.cases import Setting

    setting, folder = Setting.here(args.tiny, scratch), args.out.resolve()
    if not (setting.on_gpu or setting.tiny):
        raise RuntimeError(
            "this needs a GPU, and no TRITON_INTERPRET. With --tiny it tests itself on the CPU"
        )
    for file in args.file:
        if not Path(file).is_file():
            raise ValueError(f"--file must be a model file, got {file!r}")
    planned = suites.measure(setting, folder, args.file, args.tuning, retune=args.again)
    cases, found = suites.selected(planned, args.only), setting.no_results()
    found.planned = [case.name for case in planned]

    earlier = next((f for f in (folder, args.resume) if f and (f / _RESULTS).exists()), None)
    _note(f"Going on from {earlier}." if earlier else "There are no earlier results to go on from.")
    if earlier:
        found.continue_from(results.read(earlier / _RESULTS))
    if args.wheels:
        _install(args.wheels, scratch / "site")
    logs = (checks.LOG, checks.OUTCOMES, profile.COUNTERS)
    # Reading a model file may need one of the wheels.
    protect_inputs([folder / name for name in (_RESULTS, _PLOT, *logs)], args.file)
    if earlier and earlier != folder:
        _copy(earlier, folder, [*logs, f"{suites.TABLES}/*.json"])
    for name in [case.name for case in cases if args.again and case.name in found.rows]:
        # The old row stands until there is a new one, which may be in a later run.
        found.rows[name].skipped["a repeat"], found.rows[name].tries = results.UNFINISHED, 0
        if name in ("tests/kernels", "tests/all"):
            (folder / checks.OUTCOMES).unlink(missing_ok=True)

    cases = suites.unfinished(cases, found.rows)
    unreached = runner.run_cases(cases, found, folder / _RESULTS, deadline, folder / checks.LOG)
    for lock in (folder / suites.TABLES).glob("*.lock"):
        lock.unlink()
    report.show(found, unreached)
    for workload in (suites.RESNET, suites.MOBILENET):
        tuned = f"models/{workload}"
        report.show_losses(found, tuned if tuned in found.rows else f"untuned/{workload}")
    report.show_forms(found)
    try:
        report.plot(found, folder / _PLOT)
    except ModuleNotFoundError as error:
        _note(str(error))
    return int(any(row.error for row in found.rows.values()))


def _install(wheels: Path, site: Path) -> None:
    """For this process and those that it starts. A wheel that pip refuses costs only what needs it."""
    paths = sorted(wheels.resolve().glob("*.whl"))
    if not paths:
        raise ValueError(f"--wheels must be a folder with .whl files, got {str(wheels)!r}")
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--no-deps", "--no-compile"]
    # Each has a folder of its own, since pip does not merge packages that share a namespace.
    for path in paths:
        done = subprocess.run([*pip, "--target", site / path.stem, path], capture_output=True, text=True)
        if done.returncode:
            _note(f"{path.name} is not installed: {' '.join(done.stderr.split())}")
    folders = [str(site / path.stem) for path in paths]
    sys.path[:0] = folders
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*folders, os.environ.get("PYTHONPATH")]))


def _copy(source: Path, target: Path, patterns: list[str]) -> None:
    """Contents alone: the source may be read-only, and the copies must not be."""
    for path in [path for pattern in patterns for path in source.glob(pattern)]:
        copy = target / path.relative_to(source)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, copy)


def _note(text: str) -> None:
    print(printable(text), file=sys.stderr)
