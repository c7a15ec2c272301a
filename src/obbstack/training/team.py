"""Training one member in several processes, one for each GPU."""

import logging
import multiprocessing
import tempfile
from collections.abc import Callable, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from torch import distributed

from obbstack.errors import ObbstackError
from obbstack.progress import log

# The others wait while the first process scores val, for which NCCL would allow ten minutes. So
# flags go through the host, where a long wait is safe: a process that dies is noticed at once.
LONGEST_WAIT = timedelta(days=1)
_hosts: Any = None  # the process group for that


def place() -> tuple[int, int]:
    """Return this process's rank, and the number of processes."""
    return (
        (distributed.get_rank(), distributed.get_world_size())
        if distributed.is_initialized()
        else (0, 1)
    )


def anyone(flag: bool) -> bool:
    """Whether any process has raised the flag, so that all act on it at the same step."""
    if place()[1] == 1:
        return flag
    count = torch.tensor(float(flag))
    distributed.all_reduce(count, group=_hosts)
    return bool(count)


def _join(
    work: Callable[[torch.device], None],
    devices: Sequence[torch.device],
    rank: int,
    meeting: str,
    threads: int,
    exact: bool,
    logs: list[str],
) -> None:
    global _hosts
    device = devices[rank]
    torch.set_num_threads(threads)
    torch.use_deterministic_algorithms(exact)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    distributed.init_process_group(
        "nccl" if device.type == "cuda" else "gloo", meeting, world_size=len(devices), rank=rank
    )
    try:
        _hosts = distributed.new_group(backend="gloo", timeout=LONGEST_WAIT)
        work(device)
    except Exception as error:
        if rank:  # all that the first process learns is that this one has gone
            for file in logs:
                log.addHandler(logging.FileHandler(file, encoding="utf-8"))
            log.error("process %d: %s", rank, error, exc_info=not isinstance(error, ObbstackError))
        raise
    finally:
        distributed.destroy_process_group()
        _hosts = None


def run_on(devices: Sequence[torch.device], work: Callable[[torch.device], None]) -> None:
    """Do the work on every device. This process takes the first, so its log is the job's."""
    if len(devices) == 1:
        return work(devices[0])
    shared = (
        max(1, torch.get_num_threads() // len(devices)),
        torch.are_deterministic_algorithms_enabled(),
        [each.baseFilename for each in log.handlers if isinstance(each, logging.FileHandler)],
    )
    with tempfile.TemporaryDirectory() as scratch:
        meeting, spawn = f"file://{Path(scratch, 'meeting')}", multiprocessing.get_context("spawn")
        others = [
            spawn.Process(target=_join, args=(work, devices, rank, meeting, *shared))
            for rank in range(1, len(devices))
        ]
        for process in others:
            process.start()
        try:
            _join(work, devices, 0, meeting, *shared)
        finally:
            for process in others:
                process.join(10)
                process.kill()
