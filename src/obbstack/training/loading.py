"""Bringing batches to the training loop, from worker processes if it drives a GPU."""

import math
import os
import signal
import threading
from collections.abc import Iterator

import torch
from torch.utils.data import DataLoader, get_worker_info

from obbstack.errors import ObbstackError
from obbstack.training import team
from obbstack.training.sampling import Batch, Batches

AHEAD = 2  # parts that each worker keeps ready


def worker_count(device: torch.device) -> int:
    return min(torch.get_num_threads(), 12) if device.type == "cuda" else 0


def _heed_only_the_trainer(_worker: int) -> None:
    """A scheduler may send SIGTERM to all of a job, and a dead worker would prevent the checkpoint.

    The signal cannot just be ignored: the trainer ends its workers with it, and waits for them.
    """

    def wait() -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != os.getppid():
            pass
        os._exit(0)

    threading.Thread(target=wait, daemon=True).start()


def _started(loader: DataLoader[Batch]) -> Iterator[Batch | ObbstackError]:
    """Block SIGTERM before the fork, so that it is blocked in every thread that a worker gets."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    try:
        return iter(loader)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _shared(part: Batch) -> Batch | ObbstackError:
    """Left to the worker's queue, a failure here would drop the part, which is awaited for ever."""
    if (worker := get_worker_info()) is None:
        return part
    try:
        return Batch.of(tensor.share_memory_() for tensor in part.tensors())
    except RuntimeError as error:
        held = (AHEAD * worker.num_workers + 2) * team.place()[1]
        need = math.ceil(held * sum(tensor.nbytes for tensor in part.tensors()) / 2**20)
        return ObbstackError(  # raised in a worker, it would be buried in a traceback
            f"this training needs about {need} MB free in /dev/shm; in a container, raise "
            f"--shm-size, or else lower resources.threads ({error})"
        )


def own_parts(batches: Batches, first_step: int, device: torch.device) -> Iterator[list[Batch]]:
    """Yield this process's parts of each step's batch."""
    (rank, processes), workers = team.place(), worker_count(device)
    count = batches.recipe.accumulate // processes
    items = range(first_step * count * processes, len(batches))
    loader = DataLoader(
        batches,
        batch_size=None,
        sampler=(k for k in items if k // count % processes == rank),
        num_workers=workers,
        collate_fn=_shared,  # type: ignore[arg-type]
        pin_memory=device.type == "cuda",
        worker_init_fn=_heed_only_the_trainer,
        # A spawned trainer would spawn its workers too, and each would import torch anew.
        multiprocessing_context="fork" if workers else None,
        prefetch_factor=AHEAD if workers else None,
    )
    step = []
    for part in _started(loader):
        if isinstance(part, ObbstackError):
            raise part
        step.append(part)
        if len(step) == count:
            yield step
            step = []
