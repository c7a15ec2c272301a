"""Learned weights for averaging a cluster's boxes.

The weights minimise the error of the *average*, so members that err alike share one member's say.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from obbstack.arrays import Floats
from obbstack.ensemble.corrections import PARTS, examples, moved, residuals
from obbstack.ensemble.pool import Clusters
from obbstack.geometry.averaging import average_rectangles
from obbstack.geometry.overlap import paired_iou
from obbstack.geometry.rectangles import to_corners
from obbstack.table import Boxes

MOST_EXAMPLES = 5000  # ample for a few weights a member
STEPS = 80
PENALTY = 1.0
PRIOR = {"confidence": 1.0, "agreement": 1.0}


def _consensus(
    clusters: Clusters, rectangles: Floats, confidence: Floats
) -> tuple[Floats, Floats, Floats]:
    """Return the plain means, each box's departure from its own, and the signals in ``PRIOR``."""
    mean = average_rectangles(rectangles, confidence, clusters.of, len(clusters))
    own = mean[clusters.of]
    agreement = paired_iou(to_corners(rectangles), to_corners(own))
    return mean, residuals(own, rectangles), np.stack([np.log(confidence + 1e-4), 4 * agreement])


def fit_blend(
    clusters: Clusters, rectangles: Floats, confidence: Floats, labels: Boxes
) -> dict[str, Any]:
    members, group = clusters.pool.members, clusters.pool.boxes.group[clusters.leader]
    mean, departure, signals = _consensus(clusters, rectangles, confidence)
    hits, wanted = examples(mean, group, clusters.sum(confidence), labels)
    shared = np.flatnonzero(clusters.sum()[hits] > 1)
    shared = shared[:: len(shared) // MOST_EXAMPLES + 1]
    hits, target = hits[shared], residuals(mean[hits[shared]], wanted[shared])
    row = clusters.by_member(np.arange(len(rectangles), dtype=np.float64), -1)[:, hits].astype(
        np.int64
    )
    offered, signal, absent = departure[:, row], signals[:, row], np.where(row < 0, -np.inf, 0.0)
    scale = 1.5 * np.median(np.abs(target), axis=1, keepdims=True) + 1e-4 if len(hits) else 1.0
    prior = np.array([0.0] * len(members) + list(PRIOR.values()))
    weights = np.tile(prior, (len(PARTS), 1))
    momentum, energy = np.zeros_like(weights), np.zeros_like(weights)
    for step in range(1, STEPS + 1):  # Adam, on all five parts at once
        say = (
            weights[:, : len(members), None]
            + np.tensordot(weights[:, len(members) :], signal, 1)
            + absent
        )
        share = np.exp(say - say.max(1, keepdims=True))
        share /= share.sum(1, keepdims=True)
        blend = (share * offered).sum(1)
        error = (blend - target) / scale
        pull = (error / np.sqrt(1 + error**2) / scale)[:, None] * share * (offered - blend[:, None])
        gradient = np.hstack([pull.sum(2), np.tensordot(pull, signal, ((1, 2), (1, 2)))])
        gradient += PENALTY * (weights - prior)
        momentum, energy = 0.7 * momentum + 0.3 * gradient, 0.95 * energy + 0.05 * gradient**2
        weights -= (
            0.2 * (1 - step / (STEPS + 1)) * momentum / (np.sqrt(energy / (1 - 0.95**step)) + 1e-3)
        )
    return {
        part: {
            "members": dict(zip(members, values, strict=False)),
            **dict(zip(PRIOR, values[len(members) :], strict=True)),
        }
        for part, values in zip(PARTS, weights.tolist(), strict=True)
    }


def blended(
    model: Mapping[str, Any], clusters: Clusters, rectangles: Floats, confidence: Floats
) -> tuple[Floats, Floats]:
    """Return each cluster's rectangle, and its boxes' mean IoU with their plain average."""
    pool = clusters.pool
    mean, departure, signals = _consensus(clusters, rectangles, confidence)
    by = np.empty((len(PARTS), len(clusters)))
    for k, part in enumerate(PARTS):
        say = np.array([model[part]["members"][name] for name in pool.members])[pool.member]
        weight = np.exp(say + np.array([model[part][name] for name in PRIOR]) @ signals)
        by[k] = clusters.sum(weight * departure[k]) / clusters.sum(weight)
    return moved(mean, by), clusters.sum(confidence * signals[1] / 4) / clusters.sum(confidence)
