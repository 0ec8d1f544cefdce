"""Runs cases in a worker process, so that a crash, a hang or a broken CUDA context costs only one of them."""

import multiprocessing
import os
import signal
import time
import traceback
from collections.abc import Generator
from contextlib import closing, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from unittest import mock

import torch

from gpuq import terminal
from gpuq.bench.cases import Case, describe
from gpuq.bench.results import Results, Row


def run_cases(cases: list[Case], results: Results, path: Path, budget: float) -> list[str]:
    """Add each case's row to `results`, and write that. Returns the cases that time did not reach."""
    waiting = [case.name for case in cases]
    path.parent.mkdir(parents=True, exist_ok=True)
    results.write(path)
    with terminal.progress() as bar, closing(_rows(cases, time.monotonic() + budget)) as rows:
        task = bar.add_task("Measuring", total=len(waiting))
        for case, row in rows:
            results.rows[case.name] = row
            results.write(path)
            waiting.remove(case.name)
            outcome = f"FAILED, {row.error}" if row.error else "done"
            bar.console.print(terminal.printable(f"{case.name}: {outcome}"), soft_wrap=True)
            bar.advance(task)
    return waiting


def _rows(cases: list[Case], deadline: float) -> Generator[tuple[Case, Row], None, None]:
    worker = None
    try:
        for case in cases:
            if (left := deadline - time.monotonic()) <= 0:
                return
            if worker is None or not worker.usable or worker.environment != case.environment:
                if worker is not None:
                    worker.stop()
                worker = _Worker(case.environment)
            row = worker.run(case, min(case.limit, left))
            if row is None and left < case.limit:
                return
            yield case, row or Row(error=f"it did not finish in {case.limit:g} s")
    finally:
        if worker is not None:
            worker.stop()


class _Worker:
    def __init__(self, environment: dict[str, str]) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, far_end = context.Pipe()
        self.process = context.Process(target=_serve, args=(far_end,))
        with mock.patch.dict(os.environ, environment):  # Triton reads it on import, before `_serve` starts
            self.process.start()
        far_end.close()
        self.environment, self.usable = environment, True

    def run(self, case: Case, limit: float) -> Row | None:
        """None if `limit` seconds were not enough."""
        self.usable = False
        try:
            self.pipe.send(case.run)
            if not self.pipe.poll(limit):
                return None
            row, self.usable = self.pipe.recv()
        except (EOFError, ConnectionError):
            self.process.join(5)
            return Row(error=f"its process ended with status {self.process.exitcode}")
        return row

    def stop(self) -> None:
        """End it, and the compilers or tests that it has started."""
        assert self.process.pid is not None
        self.pipe.close()
        self.process.join(5 if self.usable else 0)
        with suppress(ProcessLookupError):  # it has no group before it starts, or after all have ended
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.kill()
        self.process.join()


def _serve(pipe: Connection) -> None:
    os.setsid()
    with suppress(EOFError, ConnectionError):
        while True:
            run = pipe.recv()
            try:
                row = run()
            except Exception as error:
                row = Row(error=describe(error), values={"traceback": traceback.format_exc()})
            pipe.send((row, _context_works()))


def _context_works() -> bool:
    """After an illegal access, every CUDA call of the process fails."""
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
    except RuntimeError:
        return False
    return True
