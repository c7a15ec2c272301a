"""A fitted way of fusing, and its JSON form."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from obbstack.ensemble import baselines
from obbstack.ensemble.batching import in_batches
from obbstack.ensemble.context import fit_context, fuse_context
from obbstack.ensemble.folds import thinned
from obbstack.ensemble.pool import Pool
from obbstack.ensemble.stacking import fit_stacking, fuse_stacking
from obbstack.ensemble.targets import calibrated
from obbstack.errors import InputError, suggest
from obbstack.table import Boxes

VERSION = 1
FUSERS: dict[str, Callable[[Pool, Mapping[str, Any]], Boxes]] = {
    "member": baselines.fuse_member,
    "nms": baselines.fuse_nms,
    "wbf": baselines.fuse_wbf,
    "calibrated-nms": baselines.fuse_calibrated_nms,
    "obbstacking": fuse_stacking,
    "context": fuse_context,
}
MOST_BOXES_TO_FIT = 400_000  # for `context`; the paper's method uses every box


@dataclass(frozen=True)
class Model:
    method: str
    members: tuple[str, ...]
    classes: tuple[str, ...]
    parameters: dict[str, Any]
    calibration: dict[str, float] | None = None  # from the method's scores to probabilities
    selection: dict[str, Any] | None = None  # how `auto` chose

    def _fuse(self, pool: Pool) -> Boxes:
        fused = FUSERS[self.method](pool.only(self.members), self.parameters)
        return fused if self.calibration is None else calibrated(fused, self.calibration)

    def require(self, given: Sequence[str]) -> None:
        if missing := [name for name in self.members if name not in given]:
            raise InputError(
                f"the model needs the member '{missing[0]}', but was given: {', '.join(given)}"
            )

    def fuse(self, pool: Pool) -> Boxes:
        """Fuse members, which are matched by name."""
        self.require(pool.members)
        return in_batches(self._fuse, pool)

    def to_json(self) -> dict[str, Any]:
        return {"format": "obbstack-model", "version": VERSION, **asdict(self)}

    @classmethod
    def from_json(cls, content: Any, source: object) -> "Model":
        if not isinstance(content, dict) or content.get("format") != "obbstack-model":
            raise InputError(f"{source}: not a model that `obbstack fit` wrote")
        try:
            if content["version"] > VERSION:
                raise ValueError("it was written by a newer obbstack")
            json.dumps(content, allow_nan=False)
            names = tuple(content["members"]), tuple(content["classes"])
            model = cls(
                content["method"],
                *names,
                content["parameters"],
                content.get("calibration"),
                content.get("selection"),
            )
            # Fusing nothing reads every parameter, so an edited file fails here and not midway.
            empty = np.empty(0, np.int64)
            nothing = Boxes(
                (), model.classes, empty, empty, np.empty((0, 4, 2)), {"score": np.empty(0)}
            )
            model.fuse(Pool(model.members, nothing, empty, np.ones((len(model.members), 0), bool)))
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            cause = f"{error} is missing or unknown" if isinstance(error, KeyError) else error
            raise InputError(f"{source}: cannot use this model: {cause}") from None
        return model


def unlearned(
    method: str, pool: Pool, iou: float = 0.5, weights: Mapping[str, float] | None = None
) -> Model:
    """Return `nms` or `wbf`, which need no labels."""
    if not 0 <= iou < 1:
        raise InputError(f"the IoU threshold must be from 0 to below 1, not {iou}")
    if method not in ("nms", "wbf"):
        raise InputError(f"'{method}' is not nms or wbf, the methods that need no fitted model")
    parameters: dict[str, Any] = {"iou": iou}
    for name, weight in (weights or {}).items():
        if method != "wbf":
            raise InputError("only wbf takes member weights")
        if name not in pool.members:
            raise InputError(
                f"a weight is given for '{name}', which is no member. {suggest(name, pool.members)}"
            )
        if not 0 < weight < np.inf:
            raise InputError(f"the weight of '{name}' must be above 0, not {weight}")
    if method == "wbf":
        parameters["weights"] = dict.fromkeys(pool.members, 1.0) | dict(weights or {})
    return Model(method, pool.members, pool.boxes.classes, parameters)


def fit_method(method: str, pool: Pool, labels: Boxes, iou: float = 0.5) -> Model:
    """Fit one method. The labels index the pool's scenes and classes."""
    if method == "context":
        parameters = fit_context(*thinned(pool, labels, MOST_BOXES_TO_FIT))
    elif method == "obbstacking":
        parameters = fit_stacking(pool, labels, iou)
    elif method == "calibrated-nms":
        parameters = baselines.fit_calibrated_nms(pool, labels)
    else:
        return unlearned(method, pool, iou)
    return Model(method, pool.members, pool.boxes.classes, parameters)


def one_member(name: str, pool: Pool) -> Model:
    return Model("member", (name,), pool.boxes.classes, {"member": name})
