import logging
import os

os.environ.setdefault("OMP_NUM_THREADS", "1")  # tests run side by side

import pytest

from obbstack.cli.main import execute
from obbstack.progress import log


@pytest.fixture(autouse=True)
def _fresh_logger():
    log.handlers, log.propagate = [], True
    log.setLevel(logging.INFO)


@pytest.fixture
def cli(capsys):
    """Run a command in this process. Returns its output, or its message if it must fail."""

    def run(*arguments, fails=False):
        status = execute([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        assert bool(status) == fails, err
        return err if fails else out

    return run
