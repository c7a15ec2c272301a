"""What every rule's script runs inside: its log, its lock and its errors."""

import gc
import logging
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

from filelock import FileLock

from obbstack.errors import ObbstackError
from obbstack.progress import log

STARTED, DONE, FAILED = "started", "done", "failed: "


class Job(Protocol):
    """The part of Snakemake's script object that is used."""

    input: Any
    output: Any
    params: Any
    wildcards: Any
    log: Any
    threads: int


def run(main: Callable[[Job], None], job: Job) -> None:
    file = Path(job.log[0])
    # A job can outlive a Snakemake that was killed. Its successor waits for it here.
    with FileLock(file.with_suffix(".lock")):
        console = logging.StreamHandler()
        title = " ".join(file.with_suffix("").parts[file.parts.index("logs") + 1 :])
        console.setFormatter(logging.Formatter(f"[{title}] %(message)s"))
        log.handlers, log.propagate = [console, logging.FileHandler(file, encoding="utf-8")], False
        log.setLevel(logging.INFO)
        log.getChild("coverage").setLevel(logging.WARNING)  # said once, when the run was planned
        log.info(STARTED)
        try:
            main(job)
        except (ObbstackError, OSError) as error:
            log.error("%s%s", FAILED, error)
            sys.exit(1)
        except Exception as error:
            log.exception("unexpected error")
            log.error("%s%s: %s", FAILED, type(error).__name__, " ".join(str(error).split())[:300])
            sys.exit(1)
        log.info(DONE)
    gc.freeze()  # or the interpreter's exit would search all of torch for garbage
