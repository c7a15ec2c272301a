"""How much a score owes to the choice of scenes, and how well scores match hit rates."""

import numpy as np

from obbstack.arrays import Floats
from obbstack.evaluation.matching import HIT, IGNORED, Matches
from obbstack.evaluation.precision import METRICS, average_precision
from obbstack.table import Boxes

BINS = 10


def area_metrics(labels: Boxes, matches: Matches, repeats: Floats | None = None) -> Floats:
    """Return mean AP by area for each of ``METRICS``."""
    ap = average_precision(labels, matches, repeats)[..., 1]
    ap = ap[~np.isnan(ap[:, 0])]
    return np.array([ap[:, rows].mean() if len(ap) else 0.0 for rows in METRICS.values()])


def bootstrap(labels: Boxes, matches: Matches, draws: int) -> Floats:
    """Return `area_metrics` for scenes redrawn ``draws`` times.

    The draws depend only on the labels, so the rows of two methods are paired.
    """
    rng, count = np.random.default_rng(0), len(labels.scenes)
    repeats = (np.bincount(rng.integers(count, size=count), minlength=count) for _ in range(draws))
    return np.array([area_metrics(labels, matches, each.astype(np.float64)) for each in repeats])


def reliability(score: Floats, hit: Floats) -> dict[str, list[float]]:
    """Return the mean score, hit rate and count of each occupied tenth of the score range."""
    bins = np.minimum(score * BINS, BINS - 1).astype(np.int64)
    count = np.bincount(bins, minlength=BINS)
    means = {
        name: np.bincount(bins, x, BINS)[count > 0] / count[count > 0]
        for name, x in (("score", score), ("hits", hit))
    }
    return {name: values.tolist() for name, values in (means | {"count": count[count > 0]}).items()}


def calibration_error(matches: Matches, floor: float = 0.1) -> float:
    """The mean gap between score and hit rate. The floor stops masses of faint boxes from hiding it."""
    rows = (matches.outcome[:, 0] != IGNORED) & (matches.score >= floor)
    curve = reliability(matches.score[rows], (matches.outcome[rows, 0] == HIT).astype(np.float64))
    gap = np.abs(np.subtract(curve["score"], curve["hits"]))
    return float(np.average(gap, weights=curve["count"])) if len(gap) else 0.0
