"""OBBStacking (Lin, Sun and Liu, 2022): one logistic regression on the members' logits."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from obbstack.ensemble.linear import logistic, logit, sigmoid, smoothed, solve
from obbstack.ensemble.pool import Pool, cluster
from obbstack.ensemble.targets import on_labels, require_hits
from obbstack.table import Boxes

FLOOR = 0.01  # the score of an absent member
ABSENT = float(np.log(FLOOR / (1 - FLOOR)))


def fit_stacking(pool: Pool, labels: Boxes, iou: float = 0.5) -> dict[str, Any]:
    clusters, boxes = cluster(pool, iou), pool.boxes
    leading = boxes.corners.take(clusters.leader, axis=0), boxes.group[clusters.leader]
    judged, hit = on_labels(labels, *leading)
    require_hits(int(hit.sum()))
    design = np.ones((len(pool.members) + 1, len(hit)))
    design[:-1] = clusters.by_member(logit(boxes.score, FLOOR), ABSENT).compress(judged, axis=1)
    *weights, bias = solve(design, smoothed(hit), logistic).tolist()
    return {"iou": iou, "weights": dict(zip(pool.members, weights, strict=True)), "bias": bias}


def fuse_stacking(pool: Pool, parameters: Mapping[str, Any]) -> Boxes:
    weights = np.array([parameters["weights"][name] for name in pool.members], np.float64)
    clusters, bias = cluster(pool, parameters["iou"]), parameters["bias"]
    weight, z = weights[pool.member], logit(pool.boxes.score, FLOOR)
    total = clusters.sum(weight * (z - ABSENT)) + weights.sum() * ABSENT
    return clusters.fused(sigmoid(total + bias), clusters.average(sigmoid(weight * z + bias)))
