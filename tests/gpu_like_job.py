"""CPU jobs with the processes of one on GPUs: `python gpu_like_job.py CASE DEVICES`."""

import logging
import os
import resource
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
from members import Line, drawn_tiles, member

from obbstack.progress import log
from obbstack.training import loading, loop, team
from obbstack.training.sampling import Batches

loading.worker_count = lambda _: 2


def announce(epoch, *_):
    if epoch == 1:
        print("running", flush=True)
    return False


def train(device):
    recipe = member("oriented_rcnn", batch=2, epochs=10**5)[1]
    loop.train(Line(), drawn_tiles(8, 64), recipe, Path("resume.pt"), device, announce)


def train_without_shared_memory(device):
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))  # shared memory is made of files
    train(device)


def fail_with_a_live_loader(device):
    """The traceback keeps the loader, so it is the interpreter's exit that ends the workers."""
    recipe = member("oriented_rcnn", batch=2)[1]
    steps = loading.own_parts(Batches(drawn_tiles(8, 64), recipe), 0, device)
    next(steps)
    raise MemoryError


def wait_then_fail(_device):
    """The first process outlasts the time allowed for gradients, as it may in scoring val."""
    first = team.place()[0] == 0
    torch.distributed.barrier()
    torch.distributed.group.WORLD.set_timeout(timedelta(seconds=1))
    time.sleep(2 * first)
    if team.anyone(first) and not first:
        raise MemoryError("out of memory after the wait")
    team.anyone(False)


def wait_for_the_dead(_device):
    torch.distributed.barrier()
    if team.place()[0]:
        os._exit(9)
    team.anyone(False)


if __name__ == "__main__":
    log.addHandler(logging.FileHandler("job.log"))
    torch.set_num_threads(2)  # as a job does; a pool of them is then rebuilt in every worker
    team.run_on([torch.device("cpu")] * int(sys.argv[2]), globals()[sys.argv[1]])
