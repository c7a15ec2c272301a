"""Plain progress lines for long steps."""

import logging
import time

log = logging.getLogger("obbstack")


class Progress:
    """Logs the share done and the time left, at most once in ``every`` seconds."""

    def __init__(self, what: str, total: int, done: int = 0, every: float = 15.0) -> None:
        self.what, self.total, self.first, self.every = what, total, done, every
        self.started = self.shown = time.monotonic()

    def update(self, done: int, detail: str = "") -> None:
        now = time.monotonic()
        slow = self.shown > self.started
        if now - self.shown < self.every and not (slow and done == self.total):
            return
        self.shown = now
        left = (now - self.started) * (self.total - done) / max(done - self.first, 1)
        parts = [f"{done}/{self.total}", detail, f"{left // 60:.0f}:{int(left % 60):02d} left"]
        log.info("%s: %s", self.what, ", ".join(filter(None, parts)))


def show_progress(level: int = logging.INFO) -> None:
    """Print progress and warnings on standard error."""

    class Plain(logging.Formatter):
        def format(self, record: logging.LogRecord) -> str:
            return ("warning: " if record.levelno == logging.WARNING else "") + record.getMessage()

    handler = logging.StreamHandler()
    handler.setFormatter(Plain())
    log.handlers, log.propagate = [handler], False
    log.setLevel(level)
