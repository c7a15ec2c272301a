"""Loader workers and one process for each device, which only a GPU calls for, run on the CPU."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import torch
from members import drawn_tiles, member

from obbstack.training import loading
from obbstack.training.sampling import Batches

HUNG = 180  # seconds


@contextmanager
def job(folder, case, devices):
    command = [sys.executable, Path(__file__).with_name("gpu_like_job.py"), case, str(devices)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=folder, start_new_session=True, **pipes) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def last_words(process):
    """Returns only when the workers too have closed the pipes, so none is left behind."""
    last = process.communicate(timeout=HUNG)[1].splitlines()[-1]
    assert process.returncode == 1
    return last


@pytest.mark.filterwarnings("ignore:.*use of fork")
def test_workers_give_the_parts_that_are_drawn_without_them(monkeypatch):
    recipe = member("oriented_rcnn", batch=4, accumulate=2, epochs=2)[1]
    batches = Batches(drawn_tiles(6, 64), recipe)
    monkeypatch.setattr(loading, "worker_count", lambda _: 2)
    steps = loading.own_parts(batches, 1, torch.device("cpu"))
    expected = [[batches[k], batches[k + 1]] for k in (2, 4, 6)]
    torch.testing.assert_close(list(steps), expected, atol=0, rtol=0)


@pytest.mark.parametrize("devices", [1, 2])
def test_sigterm_to_every_process_leaves_a_checkpoint(tmp_path, devices):
    with job(tmp_path, "train", devices) as process:
        assert process.stdout.readline() == "running\n"
        os.killpg(process.pid, signal.SIGTERM)
        said = last_words(process)
    assert f"told to stop at step {torch.load(tmp_path / 'resume.pt')['step']};" in said


def test_too_little_shared_memory_is_named_and_does_not_hang(tmp_path):
    with job(tmp_path, "train_without_shared_memory", 1) as process:
        assert "ObbstackError: this training needs about 1 MB free in /dev/shm" in last_words(
            process
        )


def test_a_job_can_exit_while_its_workers_live(tmp_path):
    with job(tmp_path, "fail_with_a_live_loader", 1) as process:
        assert last_words(process).startswith("MemoryError")


def test_a_long_wait_is_allowed_and_another_process_logs_its_failure(tmp_path):
    with job(tmp_path, "wait_then_fail", 2) as process:
        last_words(process)
    assert "process 1: out of memory after the wait" in (tmp_path / "job.log").read_text()


def test_a_process_that_died_is_not_waited_for(tmp_path):
    with job(tmp_path, "wait_for_the_dead", 2) as process:
        assert "gloo" in last_words(process)
