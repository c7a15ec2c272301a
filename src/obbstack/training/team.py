"""Training one member in several processes, one for each GPU."""

import multiprocessing
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import distributed


def place() -> tuple[int, int]:
    """Return this process's rank, and the number of processes."""
    return (
        (distributed.get_rank(), distributed.get_world_size())
        if distributed.is_initialized()
        else (0, 1)
    )


def anyone(flag: bool, device: torch.device) -> bool:
    """Whether any process has raised the flag, so that all act on it at the same step."""
    if place()[1] == 1:
        return flag
    count = torch.tensor(float(flag), device=device)
    distributed.all_reduce(count)
    return bool(count)


def _join(
    work: Callable[[torch.device], None],
    devices: Sequence[torch.device],
    rank: int,
    meeting: str,
    threads: int,
    exact: bool,
) -> None:
    device = devices[rank]
    torch.set_num_threads(threads)
    torch.use_deterministic_algorithms(exact)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    distributed.init_process_group(
        "nccl" if device.type == "cuda" else "gloo", meeting, world_size=len(devices), rank=rank
    )
    try:
        work(device)
    finally:
        distributed.destroy_process_group()


def run_on(devices: Sequence[torch.device], work: Callable[[torch.device], None]) -> None:
    """Do the work on every device. This process takes the first, so its log is the job's."""
    if len(devices) == 1:
        return work(devices[0])
    shared = (
        max(1, torch.get_num_threads() // len(devices)),
        torch.are_deterministic_algorithms_enabled(),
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
