"""The processes that share one job under torchrun. Without it, a team of one."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist


@dataclass(frozen=True)
class Team:
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1

    @property
    def leads(self) -> bool:
        return self.rank == 0

    @property
    def threads(self) -> int:
        """This process's share of the machine's cores."""
        return max(1, len(os.sched_getaffinity(0)) // self.local_size)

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

    def gather(self, value: Any) -> list[Any]:
        """For the leader, everyone's value in rank order. For the others, nothing."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size if self.leads else []
        dist.gather_object(value, values or None)
        return values


@contextmanager
def join() -> Iterator[Team]:
    if not dist.is_torchelastic_launched():
        yield Team()
        return
    # Results are on the host by the time they are sent, so the CPU backend serves GPUs too.
    dist.init_process_group("gloo")
    try:
        local = (int(os.environ[name]) for name in ("LOCAL_RANK", "LOCAL_WORLD_SIZE"))
        yield Team(dist.get_rank(), dist.get_world_size(), *local)
    finally:
        dist.destroy_process_group()
