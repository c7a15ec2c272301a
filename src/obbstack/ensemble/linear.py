"""Linear models: logistic for scores, robust least squares for boxes."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from obbstack.arrays import Floats, Ints

Features = Mapping[str, Floats]
# Takes the predictions and targets; gives each row's slope and curvature of the loss.
Loss = Callable[[Floats, Floats], tuple[Floats, Floats]]
LONGEST_STEP = 4.0  # in logits; a full Newton step can overshoot where the fit is saturated


def sigmoid(x: Floats) -> Floats:
    return 1 / (1 + np.exp(-np.maximum(x, -700.0)))


def logit(p: Floats, floor: float = 1e-5, ceiling: float = 1 - 1e-5) -> Floats:
    p = np.clip(p, floor, ceiling)
    return np.log(p / (1 - p))


def logistic(prediction: Floats, target: Floats) -> tuple[Floats, Floats]:
    p = sigmoid(prediction)
    return p - target, p * (1 - p)


def robust(scale: float) -> Loss:
    """Squared error that fades beyond ``scale``, so that mismatched boxes hardly count."""

    def loss(prediction: Floats, target: Floats) -> tuple[Floats, Floats]:
        error = prediction - target
        weight = 1 / (1 + (error / scale) ** 2)
        return weight * error, weight

    return loss


def smoothed(hit: Floats) -> Floats:
    """Platt's targets, which keep the optimum finite when hits and misses can be separated."""
    hits = hit.sum()
    low, high = 1 / (len(hit) - hits + 2), (hits + 1) / (hits + 2)
    return low + (high - low) * hit


def solve(
    design: Floats,
    target: Floats,
    loss: Loss,
    penalty: Floats | float = 0.0,
    offset: Floats | float = 0.0,
    tolerance: float = 1e-5,
    say: Floats | None = None,
) -> Floats:
    """Minimise a loss of ``weights @ design + offset`` plus a ridge, by Newton's method.

    Each row counts as much as its ``say``, which is 1 by default.
    """
    weights, ridge = np.zeros(len(design)), np.diag(np.broadcast_to(penalty, len(design)))
    start_from = np.broadcast_to(offset, len(target))
    for _ in range(60):
        gradient, hessian = ridge @ weights, ridge.copy()
        for start in range(0, len(target), 8192):  # blocks that stay in the cache
            rows = slice(start, start + 8192)
            x = design[:, rows]
            slope, curvature = loss(weights @ x + start_from[rows], target[rows])
            if say is not None:
                slope, curvature = slope * say[rows], curvature * say[rows]
            gradient += x @ slope
            hessian += (x * curvature) @ x.T
        # Least squares, since duplicated members make the Hessian singular.
        step = np.linalg.lstsq(hessian, gradient, rcond=1e-12)[0]
        sample = step @ design[:, :: max(1, len(target) // 2048)]
        size = float(np.sqrt(np.mean(sample**2))) if len(sample) else 0.0
        weights -= step * min(1.0, LONGEST_STEP / max(size, 1e-300))
        if size < tolerance:
            break
    return weights


def _fine_logit(score: Floats) -> Floats:
    return logit(score, 1e-12, 1 - 1e-12)


def fit_curve(score: Floats, hit: Floats) -> dict[str, float]:
    """Fit ``sigmoid(slope * logit + bias)`` with a slope above zero, which keeps the scores' order."""
    z, target = _fine_logit(score), smoothed(hit)
    change, bias = solve(np.stack([z, np.ones_like(z)]), target, logistic, np.array([0.5, 0.01]), z)
    if 1 + change < 0.05:
        change, (bias,) = -0.95, solve(np.ones((1, len(z))), target, logistic, 0.01, 0.05 * z)
    return {"slope": float(1 + change), "bias": float(bias)}


def apply_curve(curve: Mapping[str, float], score: Floats) -> Floats:
    """Return calibrated logits."""
    return curve["slope"] * _fine_logit(score) + curve["bias"]


def _fit_named(
    features: Features,
    target: Floats,
    loss: Loss,
    penalty: Mapping[str, float],
    offset: Floats | float,
    say: Floats | None,
    spreads: Mapping[str, float],
) -> dict[str, float]:
    """Fit on standardised features; return weights for the raw ones. Penalties count as rows."""
    design = np.stack([*features.values(), np.ones(len(target))], dtype=np.float64)
    mean, spread = design[:-1].mean(1), np.array([spreads[name] for name in features])
    spread = np.where(spread > 1e-6, spread, np.inf)
    design[:-1] = (design[:-1] - mean[:, None]) / spread[:, None]
    ridge = np.array([penalty[name] for name in (*features, "bias")])
    weights = solve(design, target, loss, ridge, offset, 1e-3 * float(np.std(target) + 1e-3), say)
    raw = weights[:-1] / spread
    return dict(
        zip((*features, "bias"), [*raw.tolist(), float(weights[-1] - raw @ mean)], strict=True)
    )


def _predict(weights: Mapping[str, float], features: Features, rows: Ints | slice) -> Floats:
    total = np.full(len(next(iter(features.values()))[rows]), float(weights["bias"]))
    for name, weight in weights.items():
        if name != "bias":
            total += weight * features[name][rows]
    return total


def fit_by_class(
    features: Features,
    target: Floats,
    label: Ints,
    classes: Sequence[str],
    loss: Loss,
    penalty: Mapping[str, float],
    class_penalty: Mapping[str, float],
    say: Floats | None = None,
) -> dict[str, Any]:
    """Fit weights that all classes share, then each class's departure in ``class_penalty``'s features.

    The ridge leaves a rare or unseen class with the shared weights.
    """
    if not len(target):
        return {"shared": {"bias": 0.0}, "by_class": {}, "ranges": {}}
    ranges = {name: [float(x.min()), float(x.max())] for name, x in features.items()}
    # By its own spread, a class of a few like objects would get slopes that are wild for the next.
    spreads = {name: float(x.std()) for name, x in features.items()}
    shared, by_class = _fit_named(features, target, loss, penalty, 0.0, say, spreads), {}
    offset = _predict(shared, features, slice(None))
    present = np.flatnonzero(np.bincount(label)).tolist()
    for k in present if len(present) > 1 else ():
        rows = np.flatnonzero(label == k)
        own = {name: features[name][rows] for name in class_penalty if name != "bias"}
        says = None if say is None else say[rows]
        by_class[classes[k]] = _fit_named(
            own, target[rows], loss, class_penalty, offset[rows], says, spreads
        )
    return {"shared": shared, "by_class": by_class, "ranges": ranges}


def predict_by_class(
    model: Mapping[str, Any], features: Features, label: Ints, classes: Sequence[str]
) -> Floats:
    # A weight is evidence only inside the range that it was fitted on.
    features = {
        name: x.clip(*model["ranges"][name]) if name in model["ranges"] else x
        for name, x in features.items()
    }
    prediction = _predict(model["shared"], features, slice(None))
    for k, name in enumerate(classes):
        if name in model["by_class"]:
            rows = np.flatnonzero(label == k)
            prediction[rows] += _predict(model["by_class"][name], features, rows)
    return prediction
