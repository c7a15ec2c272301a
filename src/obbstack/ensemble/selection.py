"""`auto`: choosing a method by cross-validation over scenes."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from obbstack.arrays import Floats, Ints
from obbstack.ensemble.folds import assign_folds, out_of_fold, thinned, with_enough_scenes
from obbstack.ensemble.model import Model, fit_method, one_member, unlearned
from obbstack.ensemble.pool import Pool
from obbstack.ensemble.targets import TooFewHits, fit_calibration
from obbstack.errors import InputError, suggest
from obbstack.evaluation.intervals import area_metrics, bootstrap
from obbstack.evaluation.matching import match
from obbstack.table import Boxes

# Simplest first. Neither wbf nor nms learns anything, and wbf is the safer bet.
FUSIONS = ("wbf", "nms", "calibrated-nms", "obbstacking", "context")
METHODS = (*FUSIONS, "auto")
CORRECTED = "best member, corrected"
MOST_BOXES_TO_CHOOSE = 150_000
DRAWS = 60
MERIT = np.array([0.5, 0.0, 0.5])  # the mean of AP50 and AP50:95
Learner = Callable[[Pool, Boxes], Model]


def member_scores(pool: Pool, labels: Boxes) -> dict[str, Floats]:
    return {
        name: area_metrics(labels, match(labels, boxes)) for name, boxes in pool.by_member().items()
    }


def best_member(pool: Pool, labels: Boxes) -> str:
    scores = member_scores(pool, labels)
    return max(scores, key=lambda name: scores[name] @ MERIT)


def fit_corrected_member(pool: Pool, labels: Boxes) -> Model:
    """The best member alone through `context`: the share of its gain that needs no ensemble."""
    return fit_method("context", pool.only([best_member(pool, labels)]), labels)


def fit_unlearned(pool: Pool, labels: Boxes, reason: str) -> Model:
    model = unlearned("wbf", pool) if len(pool.members) > 1 else one_member(pool.members[0], pool)
    return replace(model, selection={"verdict": f"Fused without a learned model, as {reason}."})


def cross_validated(pool: Pool, labels: Boxes, fold: Ints, learn: Learner) -> Boxes:
    return out_of_fold(pool, labels, fold, lambda seen, truth: learn(seen, truth).fuse)


def _choose(
    merit: Mapping[str, float], draws: Mapping[str, Floats], member: str
) -> tuple[str, str]:
    """Take the simplest way that beats the best member and is within a standard error of the top."""
    top = max(merit, key=merit.__getitem__)
    if merit[top] <= merit[member] + 1e-9:
        return member, f"No method beats {member} alone, so the ensemble is that member."
    close = [name for name in merit if merit[top] - merit[name] <= np.std(draws[top] - draws[name])]
    chosen = next(name for name in close if merit[name] > merit[member] + 1e-9)
    gain, noise = merit[chosen] - merit[member], np.std(draws[chosen] - draws[member])
    what = f"{member} alone, with learned corrections" if chosen == CORRECTED else chosen
    verdict = f"Chose {what}: {100 * gain:+.1f} ± {100 * noise:.1f} points over {member}"
    if chosen != top:
        verdict += f"; {top} is ahead of it by no more than noise"
    return chosen, verdict + "."


def fit_auto(pool: Pool, labels: Boxes) -> Model:
    learners: dict[str, Learner] = {
        name: partial(fit_method, name) for name in FUSIONS if len(pool.members) > 1
    }
    trial, truth = with_enough_scenes(*thinned(pool, labels, MOST_BOXES_TO_CHOOSE))
    best = best_member(trial, truth)
    member, fold = f"member {best}", assign_folds(truth)
    learners = {member: lambda seen, _: one_member(best, seen), **learners}
    learners[CORRECTED] = lambda seen, known: fit_method("context", seen.only([best]), known)
    matches = {}
    for name, learn in learners.items():
        try:
            matches[name] = match(truth, cross_validated(trial, truth, fold, learn))
        except TooFewHits as error:
            if name == "obbstacking" or len(pool.members) == 1:
                return fit_unlearned(pool, labels, f"in a fold {error}")
    scores = {name: area_metrics(truth, each) for name, each in matches.items()}
    draws = {name: bootstrap(truth, each, DRAWS) @ MERIT for name, each in matches.items()}
    chosen, verdict = _choose(
        {name: float(score @ MERIT) for name, score in scores.items()}, draws, member
    )
    model = learners[chosen](pool, labels)
    if model.method != "context":  # which gives probabilities already
        model = replace(model, calibration=fit_calibration(truth, model.fuse(trial)))
    table = {
        name: {"ap50": round(score[0], 4), "ap50_95": round(score[2], 4)}
        for name, score in scores.items()
    }
    return replace(model, selection={"verdict": verdict, "out_of_fold": table})


def fit(
    method: str,
    pool: Pool,
    labels: Boxes,
    iou: float = 0.5,
    weights: Mapping[str, float] | None = None,
) -> Model:
    """Fit any method. The labels index the pool's scenes and classes."""
    if method not in METHODS:
        raise InputError(f"unknown method '{method}'. {suggest(method, METHODS)}")
    if method in ("nms", "wbf"):
        return unlearned(method, pool, iou, weights)
    if weights:
        raise InputError("only wbf takes member weights")
    if not 0 <= iou < 1 or (iou != 0.5 and method != "obbstacking"):
        raise InputError("only nms, wbf and obbstacking take an IoU threshold, from 0 to below 1")
    return fit_auto(pool, labels) if method == "auto" else fit_method(method, pool, labels, iou)
