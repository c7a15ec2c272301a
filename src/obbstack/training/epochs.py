"""What happens between epochs: keeping weights, scoring val, and stopping early."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from obbstack.detectors.base import Detector
from obbstack.names import KEPT_EPOCH
from obbstack.progress import log
from obbstack.settings import Recipe
from obbstack.training.loop import History

LEAST_WAIT = 60.0  # seconds between scores that are only shown
WAIT_FACTOR = 30  # and so many times what the last one took


def kept_epoch(weights: Path, epoch: int | str) -> Path:
    return weights.with_name(KEPT_EPOCH.format(epoch))


@dataclass
class Epochs:
    recipe: Recipe
    output: Path
    save: Callable[[Detector, Path], None]
    score: Callable[[Detector], float] | None
    due: float = field(default_factory=lambda: time.monotonic() + LEAST_WAIT)

    def __call__(self, epoch: int, detector: Detector, history: History) -> bool:
        """Return whether to stop."""
        patience, started = self.recipe.patience, time.monotonic()
        if epoch in self.recipe.keep_epochs:
            self.save(detector, kept_epoch(self.output, epoch))
        if self.score is None or not history or not (patience or started >= self.due):
            return False
        history[-1] |= {"epoch": epoch, "val_ap50": round(self.score(detector), 5)}
        self.due = time.monotonic() + max(LEAST_WAIT, WAIT_FACTOR * (time.monotonic() - started))
        if not patience:
            return False
        best = max((row for row in history if "val_ap50" in row), key=lambda row: row["val_ap50"])
        if best["epoch"] == epoch:
            self.save(detector, kept_epoch(self.output, "best"))
        if stop := epoch - best["epoch"] >= patience:
            log.info("val has not improved since epoch %d, whose weights are kept", best["epoch"])
        return stop
