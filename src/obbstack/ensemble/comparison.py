"""One out-of-fold table of every member and method."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from obbstack.arrays import Floats
from obbstack.ensemble.analyses import analyse, leak_warnings
from obbstack.ensemble.folds import FOLDS, assign_folds, thinned, with_enough_scenes
from obbstack.ensemble.pool import Pool
from obbstack.ensemble.selection import (
    CORRECTED,
    MERIT,
    METHODS,
    MOST_BOXES_TO_CHOOSE,
    Learner,
    cross_validated,
    fit,
    fit_corrected_member,
)
from obbstack.ensemble.targets import TooFewHits
from obbstack.errors import InputError
from obbstack.evaluation.intervals import area_metrics, bootstrap, calibration_error
from obbstack.evaluation.matching import match
from obbstack.evaluation.precision import METRICS, evaluate
from obbstack.progress import Progress
from obbstack.table import Boxes

DRAWS = 300


@dataclass
class Comparison:
    """``rows`` hold AP as `evaluate` does, with 95% intervals and gains by area."""

    rows: list[dict[str, Any]]
    best_member: str
    verdict: str
    scenes: int
    method: str
    without: dict[str, dict[str, float]] = field(default_factory=dict)
    analyses: dict[str, Any] = field(default_factory=dict)
    coverage: dict[str, Any] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    labels: Boxes | None = field(default=None, repr=False)  # with `detections`, what was scored
    detections: dict[str, Boxes] = field(default_factory=dict, repr=False)

    def to_json(self) -> dict[str, Any]:
        return {
            name: value
            for name, value in vars(self).items()
            if name not in ("labels", "detections")
        }


def _named(values: Floats) -> dict[str, Any]:
    return dict(zip(METRICS, values.tolist(), strict=True))


def _interval(draws: Floats) -> dict[str, Any]:
    return _named(np.quantile(draws, [0.025, 0.975], axis=0).T)


def tabulate(
    labels: Boxes, members: dict[str, Boxes], methods: dict[str, Boxes], method: str
) -> Comparison:
    """Score finished detections. Gains are over the best member, on the same redrawn scenes."""
    rows: list[dict[str, Any]] = []
    points, draws = [], []
    for kind, entries in (("member", members), ("method", methods)):
        for name, boxes in entries.items():
            boxes = boxes.recode(labels.scenes, labels.classes)
            matches, result = match(labels, boxes), evaluate(labels, boxes)
            points.append(area_metrics(labels, matches))
            draws.append(bootstrap(labels, matches, DRAWS))
            rows.append(
                {"name": name, "kind": kind, "mean": result.mean, "classes": result.classes}
                | {
                    "interval": _interval(draws[-1]),
                    "calibration_error": calibration_error(matches),
                }
            )
    merit = np.array(points) @ MERIT
    best, top = int(merit[: len(members)].argmax()), int(merit.argmax())
    for row, point, drawn in zip(rows, points, draws, strict=True):
        row |= {
            "gain": _named(point - points[best]),
            "gain_interval": _interval(drawn - draws[best]),
        }
    member = rows[best]["name"]
    if merit[top] <= merit[best] + 1e-9:
        verdict = f"No method beats the member {member} alone."
    else:
        gains = " and ".join(
            f"{100 * rows[top]['gain'][key]:+z.1f} {title} "
            f"(95% interval {100 * low:+z.1f} to {100 * high:+z.1f})"
            for key, title in (("ap50", "AP50"), ("ap50_95", "AP50:95"))
            for low, high in [rows[top]["gain_interval"][key]]
        )
        verdict = f"Highest: {rows[top]['name']}, {gains} over the best member, {member}."
        if np.quantile((draws[top] - draws[best]) @ MERIT, 0.025) <= 0:
            verdict += " That is within noise."
    warnings = leak_warnings(dict(zip(members, points, strict=False)))
    return Comparison(
        rows,
        member,
        verdict,
        len(labels.scenes),
        method,
        warnings=warnings,
        labels=labels,
        detections=members | methods,
    )


def compare(pool: Pool, labels: Boxes) -> Comparison:
    """Cross-validate every method, each fitted or chosen inside the fold."""
    analyses, (pool, labels) = analyse(pool, labels), with_enough_scenes(pool, labels)
    if len(np.unique(labels.scene)) < FOLDS:
        raise InputError(
            f"too few labels to compare: {FOLDS} folds need as many labelled scenes or blocks"
        )
    fold, several = assign_folds(labels), len(pool.members) > 1
    learners: dict[str, Learner] = {CORRECTED: fit_corrected_member}
    learners |= {name: partial(fit, name) for name in (METHODS if several else ["auto"])}
    progress = Progress("comparing", len(learners), every=5)
    fused = {}
    skipped = []
    for done, (name, learn) in enumerate(learners.items(), 1):
        try:
            fused[name] = cross_validated(pool, labels, fold, learn)
        except TooFewHits as error:
            skipped.append(f"{name} is left out: in a fold {error}.")
        progress.update(done, name)
    result = tabulate(labels, pool.by_member(), fused, "context" if "context" in fused else "wbf")
    result.analyses, result.warnings = analyses, result.warnings + skipped
    result.without = losses_without(pool, labels, result.method)
    return result


def losses_without(pool: Pool, labels: Boxes, method: str) -> dict[str, dict[str, float]]:
    """Return how much a method's out-of-fold AP falls when each member is dropped."""
    if len(pool.members) < 2:
        return {}
    pool, labels = with_enough_scenes(*thinned(pool, labels, MOST_BOXES_TO_CHOOSE))
    fold = assign_folds(labels)
    losses = {}
    progress = Progress("members dropped", len(pool.members))

    def score(members: Sequence[str]) -> Floats:
        fused = cross_validated(pool.only(members), labels, fold, partial(fit, method))
        return area_metrics(labels, match(labels, fused))

    with suppress(TooFewHits):  # then there is no figure to give
        whole = score(pool.members)
        for done, name in enumerate(pool.members, 1):
            with suppress(TooFewHits):
                losses[name] = _named(
                    whole - score([other for other in pool.members if other != name])
                )
            progress.update(done)
    return losses
