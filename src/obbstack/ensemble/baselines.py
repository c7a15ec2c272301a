"""The simple methods: one member, NMS, weighted box fusion, and NMS on calibrated scores."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from obbstack.arrays import Floats
from obbstack.ensemble.linear import apply_curve, sigmoid
from obbstack.ensemble.pool import Clusters, Pool, cluster
from obbstack.ensemble.targets import fit_calibration
from obbstack.table import Boxes

Parameters = Mapping[str, Any]
CALIBRATED_NMS_IOU = 0.35  # MoCaE's value for DOTA


def fuse_member(pool: Pool, parameters: Parameters) -> Boxes:
    alone = pool.only([parameters["member"]])
    rows = np.arange(len(alone.boxes))
    return Clusters(alone, rows, rows, np.ones(len(rows))).fused(alone.boxes.score)


def fuse_nms(pool: Pool, parameters: Parameters) -> Boxes:
    clusters = cluster(pool, parameters["iou"])
    return clusters.fused(pool.boxes.score[clusters.leader])


def fuse_wbf(pool: Pool, parameters: Parameters) -> Boxes:
    """Average boxes by score. The score is the members' mean, an absent one counting 0."""
    shares = np.array([parameters["weights"][name] for name in pool.members], np.float64)
    weight = pool.boxes.score * (shares / shares.sum())[pool.member]
    clusters = cluster(pool, parameters["iou"])
    return clusters.fused(np.minimum(clusters.sum(weight), 1), clusters.average(weight))


def fit_curves(pool: Pool, labels: Boxes) -> dict[str, dict[str, float]]:
    return {name: fit_calibration(labels, boxes) for name, boxes in pool.by_member().items()}


def calibrated_logits(pool: Pool, curves: Parameters) -> Floats:
    logits = np.empty(len(pool.boxes))
    for m, name in enumerate(pool.members):
        rows = pool.member == m
        logits[rows] = apply_curve(curves[name], pool.boxes.score[rows])
    return logits


def fit_calibrated_nms(pool: Pool, labels: Boxes) -> dict[str, Any]:
    return {"iou": CALIBRATED_NMS_IOU, "calibration": fit_curves(pool, labels)}


def fuse_calibrated_nms(pool: Pool, parameters: Parameters) -> Boxes:
    logits = calibrated_logits(pool, parameters["calibration"])
    clusters = cluster(pool, parameters["iou"], logits, exclusive=False)
    return clusters.fused(sigmoid(logits[clusters.leader]))
