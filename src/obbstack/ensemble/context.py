"""The context stacker, which learns boxes as well as scores.

It corrects each member's boxes, clusters and blends them, scores each cluster from its votes,
and then looks again with the neighbours' scores known. One pass serves fitting and fusing: given
labels, each stage is first fitted to what the stages before it produced.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from obbstack.arrays import Floats
from obbstack.ensemble.baselines import calibrated_logits, fit_curves
from obbstack.ensemble.blending import blended, fit_blend
from obbstack.ensemble.corrections import corrected, fit_correction, rectangles_of
from obbstack.ensemble.linear import (
    Features,
    fit_by_class,
    logistic,
    logit,
    predict_by_class,
    sigmoid,
    smoothed,
)
from obbstack.ensemble.pool import Clusters, Pool, cluster
from obbstack.ensemble.surroundings import likeness, rivalry, scene_statistics
from obbstack.ensemble.targets import calibrated, fit_calibration, require_hits, verdicts
from obbstack.geometry.rectangles import to_corners
from obbstack.table import Boxes

CLUSTER_IOU = 0.4
PENALTY = {"vote": 0.5, "member": 8.0, "context": 4.0, "class": 8.0}
PER_CLASS = ("mean vote", "log size", "log size squared", "log aspect")


def _fit_score(boxes: Boxes, features: Features, labels: Boxes) -> dict[str, Any]:
    """Aim half at hits, and half at how many of the stricter IoUs a hit would also pass."""
    rows, hit, quality = verdicts(labels, boxes)
    require_hits(int(hit.sum()))
    penalty = {name: PENALTY["member" if ":" in name else "context"] for name in features}
    penalty |= {"mean vote": PENALTY["vote"], "bias": 0.01}
    own = dict.fromkeys(
        (*PER_CLASS, "bias", *(n for n in features if n.startswith("vote:"))), PENALTY["class"]
    )
    chosen = {name: values[rows] for name, values in features.items()}
    return fit_by_class(
        chosen,
        smoothed((hit + quality) / 2),
        boxes.label[rows],
        boxes.classes,
        logistic,
        penalty,
        own,
    )


def _classes_found(pool: Pool) -> dict[str, list[str]]:
    return {
        name: np.array(pool.boxes.classes)[row].tolist()
        for name, row in zip(pool.members, pool.finds, strict=True)
    }


def _votes(
    clusters: Clusters, confidence: Floats, classes: Mapping[str, list[str]]
) -> dict[str, Floats]:
    """Describe the votes. A member that could not have voted is given the others' average."""
    pool, boxes = clusters.pool, clusters.pool.boxes
    knows = np.array([np.isin(boxes.classes, classes[name]) for name in pool.members])
    able, group = knows[:, boxes.label[clusters.leader]], boxes.group
    # A class that a member never found on val counts only in the scenes where it finds one.
    new = ~knows[pool.member, boxes.label]
    for m in np.unique(pool.member[new]):
        able[m] |= np.isin(group[clusters.leader], group[new & (pool.member == m)])
    able &= pool.looked[:, boxes.scene[clusters.leader]]
    voters, strength = able.sum(0), np.log1p(np.exp(logit(confidence) + 5))
    features = {
        "mean vote": logit(clusters.sum(confidence) / voters),
        "best vote": logit(confidence[clusters.leader]),
        "turnout": clusters.sum() / voters,
        "alone": 1.0 * ((clusters.sum() == 1) & (voters > 1)),
    }
    for kind, values in (("vote", strength), ("present", np.ones(len(boxes)))):
        table = np.where(able, clusters.by_member(values, 0.0), clusters.sum(values) / voters)
        features |= {f"{kind}: {name}": row for name, row in zip(pool.members, table, strict=True)}
    return features


def _shape(rectangles: Floats) -> dict[str, Floats]:
    w, h = np.log(rectangles[:, 2]), np.log(rectangles[:, 3])
    size = (w + h) / 2
    aspect, slant = np.minimum(np.abs(w - h), 3), np.abs(np.sin(2 * rectangles[:, 4]))
    return {"log size": size, "log size squared": size**2, "log aspect": aspect, "slant": slant}


def _run(pool: Pool, model: dict[str, Any], labels: Boxes | None) -> Boxes:
    def stage(name: str, fit: Callable[[Boxes], Any]) -> Any:
        if labels is not None:
            model[name] = fit(labels)
        return model[name]

    def confidence_in(name: str) -> Floats:
        return (
            sigmoid(calibrated_logits(pool, stage(name, lambda truth: fit_curves(pool, truth))))
            + 1e-12
        )

    def score_of(name: str) -> Floats:
        weights = stage(name, lambda truth: _fit_score(fused, features, truth))
        return sigmoid(predict_by_class(weights, features, fused.label, fused.classes))

    classes = stage("classes", lambda _: _classes_found(pool))
    raw = pool.boxes.with_columns(score=confidence_in("raw calibration"))
    rectangles = rectangles_of(raw.corners)
    for m, name in enumerate(pool.members):
        rows = np.flatnonzero(pool.member == m)
        own = raw.take(rows)
        correction = stage(f"correction: {name}", partial(fit_correction, own, rectangles[rows]))
        rectangles[rows] = corrected(correction, own, rectangles[rows])
    pool = replace(pool, boxes=replace(pool.boxes, corners=to_corners(rectangles)))
    confidence = confidence_in("calibration")

    clusters = cluster(pool, stage("iou", lambda _: CLUSTER_IOU), confidence)
    blend = stage("blend", lambda truth: fit_blend(clusters, rectangles, confidence, truth))
    rectangles, agreement = blended(blend, clusters, rectangles, confidence)
    features = _votes(clusters, confidence, classes) | _shape(rectangles) | {"agreement": agreement}
    fused = clusters.fused(sigmoid(features["mean vote"]), to_corners(rectangles))
    fused = fused.with_columns(score=score_of("first score"))

    pulls, support = likeness(fused, rectangles)
    correction = stage("correction", lambda truth: fit_correction(fused, rectangles, truth, pulls))
    rectangles = corrected(correction, fused, rectangles, pulls)
    fused = replace(fused, corners=to_corners(rectangles))
    features |= support | rivalry(fused) | scene_statistics(fused, rectangles)
    fused = fused.with_columns(score=score_of("score"))
    return calibrated(fused, stage("probability", lambda truth: fit_calibration(truth, fused)))


def fit_context(pool: Pool, labels: Boxes) -> dict[str, Any]:
    model: dict[str, Any] = {}
    _run(pool, model, labels)
    return model


def fuse_context(pool: Pool, parameters: Mapping[str, Any]) -> Boxes:
    return _run(pool, dict(parameters), None)
