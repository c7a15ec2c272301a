import logging
import os
import shutil
import sys

# Tests run side by side. Jobs choose their own threads, which must not spin on a shared core.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
if not shutil.which("nvidia-smi"):
    os.environ["TRITON_INTERPRET"] = "1"

import pytest

from obbstack.cli.main import execute
from obbstack.progress import log


@pytest.fixture(autouse=True)
def _fresh_logger():
    log.handlers, log.propagate = [], True
    log.setLevel(logging.INFO)


@pytest.fixture(autouse=True)
def _one_thread():
    """A command that ran in this process has left torch with every core."""
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)


@pytest.fixture
def cli(capsys):
    """Run a command in this process. Returns its output, or its message if it must fail."""

    def run(*arguments, fails=False):
        status = execute([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        assert bool(status) == fails, err
        return err if fails else out

    return run


def pytest_sessionstart(session):
    """Compile the loops once, before parallel workers and their jobs would each do it."""
    if getattr(session.config.option, "numprocesses", None) and not hasattr(
        session.config, "workerinput"
    ):
        from support import simulated_labels, simulated_member

        from obbstack import jobs
        from obbstack.formats.options import Options
        from obbstack.formats.rows import checked
        from obbstack.geometry.overlap import areas

        boxes, labels = simulated_labels(scenes=10)
        areas(checked(labels, str, Options()).corners)
        jobs.fit(labels, {str(seed): simulated_member(boxes, labels, seed) for seed in range(2)})
