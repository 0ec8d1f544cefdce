"""This process's place among those that torchrun started. Without torchrun, it is rank 0 of 1."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist


@dataclass(frozen=True)
class Process:
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_world_size: int = 1

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @property
    def threads(self) -> int:
        """This process's share of the machine's cores."""
        return max(1, len(os.sched_getaffinity(0)) // self.local_world_size)

    def device(self, wanted: str | None) -> torch.device:
        """`wanted`, or else this process's GPU if there is one."""
        count = torch.cuda.device_count()
        kind, _, number = (wanted or ("cuda" if torch.cuda.is_available() else "cpu")).partition(":")
        if kind not in ("cpu", "cuda") or (number and not number.isdecimal()):
            raise ValueError(f"device must be cpu, cuda or cuda:N, got {wanted!r}")
        if kind == "cpu":
            return torch.device("cpu")
        if int(number or 0) >= count:
            raise ValueError(f"device is {wanted!r}, but torch sees {count} CUDA devices")
        return torch.device("cuda", int(number) if number else self.local_rank % count)

    def select_device(self, wanted: str | None) -> torch.device:
        """Also makes it the current one, or every process would hold memory on GPU 0."""
        device = self.device(wanted)
        if device.type == "cuda":
            torch.cuda.set_device(device)
        return device

    def gather(self, value: Any) -> list[Any]:
        """On rank 0, every process's value in rank order. On the others, an empty list."""
        if self.world_size == 1:
            return [value]
        values: list[Any] = [None] * self.world_size if self.is_main else []
        dist.gather_object(value, values or None)
        return values


@contextmanager
def process_group() -> Iterator[Process]:
    if not dist.is_torchelastic_launched():
        yield Process()
        return
    # Results are on the host by the time they are sent, so the CPU backend serves GPUs too.
    dist.init_process_group("gloo")
    try:
        local = (int(os.environ[name]) for name in ("LOCAL_RANK", "LOCAL_WORLD_SIZE"))
        yield Process(dist.get_rank(), dist.get_world_size(), *local)
    finally:
        dist.destroy_process_group()
