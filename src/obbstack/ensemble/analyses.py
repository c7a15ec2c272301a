"""The OBBStacking paper's analyses of its weights, and a check for leaked scenes."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from obbstack.arrays import Floats
from obbstack.ensemble.linear import logit, sigmoid
from obbstack.ensemble.pool import Pool, cluster
from obbstack.ensemble.stacking import FLOOR, fit_stacking
from obbstack.ensemble.targets import TooFewHits, on_labels
from obbstack.evaluation.intervals import reliability
from obbstack.geometry.components import components
from obbstack.table import Boxes

NEAR_COPY = 0.95  # the score correlation from which two members count as one family
EACH_BOX_ALONE = 1.0  # an IoU that nothing exceeds


def _log_loss(p: Floats, hit: Floats) -> float:
    return float(-np.log(np.where(hit, p, 1 - p).clip(1e-12)).mean())


def temperature(alone: Pool, labels: Boxes) -> dict[str, Any] | None:
    """Fit ``sigmoid(z / T + shift)`` to one member. T above 1 means overconfidence."""
    try:
        fitted = fit_stacking(alone, labels, EACH_BOX_ALONE)
    except TooFewHits:
        return None
    (slope,), boxes = fitted["weights"].values(), alone.boxes
    judged, hit = on_labels(labels, boxes.corners, boxes.group)
    before = boxes.score[judged]
    after = sigmoid(slope * logit(before, FLOOR) + fitted["bias"])
    return {
        "temperature": 1 / slope if slope else None,
        "shift": fitted["bias"],
        "log_loss": {"before": _log_loss(before, hit), "after": _log_loss(after, hit)},
        "reliability": {"before": reliability(before, hit), "after": reliability(after, hit)},
    }


def _pearson(a: Floats, b: Floats) -> float | None:
    return (
        float(np.corrcoef(a, b)[0, 1]) if len(a) > 2 and np.ptp(a) > 0 and np.ptp(b) > 0 else None
    )


def correlations(pool: Pool) -> dict[str, list[list[float | None]]]:
    """Correlate members' scores over all clusters, and over those in which both are present."""
    scores = cluster(pool, 0.5).by_member(pool.boxes.score, np.nan)
    filled, present = np.fmax(scores, FLOOR), ~np.isnan(scores)
    members = range(len(scores))
    return {
        "all": [[_pearson(filled[a], filled[b]) for b in members] for a in members],
        "both_present": [
            [_pearson(*scores[[a, b]][:, present[a] & present[b]]) for b in members]
            for a in members
        ],
    }


def _families(pool: Pool, correlation: list[list[float | None]]) -> list[list[str]]:
    alike = np.array(correlation, float) >= NEAR_COPY
    family = components(len(pool.members), *np.nonzero(alike))
    groups = ([pool.members[m] for m in np.flatnonzero(family == k)] for k in np.unique(family))
    return [group for group in groups if len(group) > 1]


def analyse(pool: Pool, labels: Boxes) -> dict[str, Any]:
    """Explain OBBStacking's weights, fitted on all these scenes.

    A weight w is read as p * g: calibration p = 1 / T, and the rest g, which holds the member's
    merit and its redundancy r. For near-copies, r is their joint weight over what they would
    get if each stood in for the family.
    """
    try:
        stack = fit_stacking(pool, labels)
    except TooFewHits:
        return {}
    weights, members = stack["weights"], {}
    for name in pool.members:
        own = temperature(pool.only([name]), labels) or {"temperature": None}
        p = 1 / own["temperature"] if own["temperature"] else None
        members[name] = own | {"w": weights[name], "p": p, "g": weights[name] / p if p else None}
    correlation, redundancy = correlations(pool), []
    for family in _families(pool, correlation["all"]):
        rest = [name for name in pool.members if name not in family]
        alone = {
            name: fit_stacking(pool.only([name, *rest]), labels)["weights"][name] for name in family
        }
        together = sum(weights[name] for name in family)
        share = together / sum(alone.values()) if sum(alone.values()) else None
        redundancy.append({"members": family, "together": together, "alone": alone, "r": share})
    return {
        "bias": stack["bias"],
        "members": members,
        "correlation": correlation,
        "redundancy": redundancy,
    }


def leak_warnings(scores: Mapping[str, Floats]) -> list[str]:
    """Name members whose AP50, AP75 and AP50:95 look like memory of these scenes."""
    warnings = []
    for name, (ap50, ap75, mean) in scores.items():
        rival = max((score[2] for other, score in scores.items() if other != name), default=0.0)
        # Labellers do not agree with each other this well, and honest members seldom lie so far apart.
        if (ap50 > 0.98 and mean > 0.88) or (ap50 > 0.9 and rival > 0.25 and mean > rival + 0.15):
            warnings.append(
                f"{name} may have trained on these scenes (AP50 {100 * ap50:.1f}, AP75 {100 * ap75:.1f}). "
                "A model fitted here would trust it too much on new ones."
            )
    return warnings
