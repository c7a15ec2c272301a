"""Evaluate, fit, fuse and compare on box tables: what the command, the API and the rules all call."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace

import numpy as np
from threadpoolctl import threadpool_limits

from obbstack.ensemble import comparison, selection
from obbstack.ensemble.analyses import leak_warnings
from obbstack.ensemble.folds import thinned
from obbstack.ensemble.model import Model, unlearned
from obbstack.ensemble.pool import Pool, make_pool
from obbstack.errors import InputError, some, suggest
from obbstack.evaluation import precision
from obbstack.formats.members import Coverage, coverage, reconcile
from obbstack.names import DOTA_2, class_key
from obbstack.progress import log
from obbstack.table import Boxes

Members = Mapping[str, Boxes]
coverage_log = log.getChild("coverage")
BOXES_TO_SPOT_A_LEAK = 30_000
Names = Sequence[str] | None


@contextmanager
def _one_blas_thread() -> Iterator[None]:
    """The matrices are small. More threads gain nothing, and on a busy machine cost tenfold."""
    with threadpool_limits(1, "blas"):
        yield


def spelled(wanted: Sequence[str], known: Sequence[str]) -> list[str]:
    """Spell class names as they are known. A DOTA submission also names classes that nobody found."""
    spelling = {class_key(name): name for name in (*DOTA_2, *known)}
    for name in wanted:
        if class_key(name) not in spelling:
            raise InputError(
                f"no labels or detections have the class '{name}'. {suggest(name, known)}"
            )
    return sorted({spelling[class_key(name)] for name in wanted})


def narrowed(
    labels: Boxes, members: Members, scenes: Names, classes: Names, tiles: str
) -> tuple[Boxes, Members]:
    """Keep the chosen scenes and classes of the labels, and put the members in their terms."""
    if (
        scenes is not None
        and labels.listed
        and (missing := sorted(set(scenes) - set(labels.scenes)))
    ):
        raise InputError(f"{len(missing)} of the chosen scenes have no labels: {some(missing)}")
    members = reconcile(members, [*labels.scenes, *(scenes or ())], labels.classes, tiles)
    if classes is not None:
        classes = spelled(
            classes,
            [*labels.classes, *(name for each in members.values() for name in each.classes)],
        )
    narrow = labels.recode(sorted(set(scenes or labels.scenes)), classes or sorted(labels.classes))
    if narrow.difficult.all():
        raise InputError("the labels hold no object to find in these scenes and classes")
    return narrow, members


def _covered(
    members: Members, scenes: Sequence[str], classes: Sequence[str], known: Sequence[str] = ()
) -> dict[str, Coverage]:
    """Log each member's coverage. One that has only classes from ``known`` is narrowed away, not wrong."""
    result = {}
    for name, boxes in members.items():
        elsewhere = set(boxes.classes).isdisjoint(classes) and not set(boxes.classes).isdisjoint(
            known
        )
        result[name] = coverage(
            name, boxes.recode(classes=classes) if elsewhere else boxes, scenes, classes
        )
        (
            coverage_log.info
            if result[name].boxes and not result[name].never_looked
            else log.warning
        )("%s: %s", name, result[name])
    return result


def _fitting_pool(
    labels: Boxes, members: Members, scenes: Names, classes: Names, tiles: str
) -> tuple[Pool, Boxes, dict[str, Coverage]]:
    narrow, members = narrowed(labels, members, scenes, classes, tiles)
    for name, boxes in members.items():
        if seen := sorted(boxes.trained_on.intersection(narrow.scenes)):
            raise InputError(
                f"member {name} trained on {len(seen)} of these scenes ({some(seen, 3)}), "
                "so a model fitted here would trust it too much. Use held-out scenes."
            )
    covered = _covered(members, narrow.scenes, narrow.classes, labels.classes)
    return make_pool(members, narrow.scenes, narrow.classes), narrow, covered


def evaluate(
    labels: Boxes,
    detections: Boxes,
    scenes: Names = None,
    classes: Names = None,
    tiles: str = "auto",
) -> precision.Evaluation:
    narrow, members = narrowed(labels, {"detections": detections}, scenes, classes, tiles)
    _covered(members, narrow.scenes, narrow.classes, labels.classes)
    return precision.evaluate(
        narrow, members["detections"].recode(scenes, None if classes is None else narrow.classes)
    )


@_one_blas_thread()
def fit(
    labels: Boxes,
    members: Members,
    method: str = "auto",
    scenes: Names = None,
    classes: Names = None,
    iou: float = 0.5,
    weights: Mapping[str, float] | None = None,
    tiles: str = "auto",
) -> Model:
    pool, labels, _ = _fitting_pool(labels, members, scenes, classes, tiles)
    model = selection.fit(method, pool, labels, iou, weights)
    for warning in leak_warnings(
        selection.member_scores(*thinned(pool, labels, BOXES_TO_SPOT_A_LEAK))
    ):
        log.warning("%s", warning)
    return model


@_one_blas_thread()
def fuse(
    members: Members,
    model: Model | str,
    scenes: Names = None,
    classes: Names = None,
    iou: float = 0.5,
    weights: Mapping[str, float] | None = None,
    tiles: str = "auto",
) -> Boxes:
    """Fuse with a fitted model, or by the method `nms` or `wbf`."""
    fitted = () if isinstance(model, str) else model.classes
    if isinstance(model, Model):
        if weights or iou != 0.5:
            raise InputError("a fitted model has its own weights and IoU threshold")
        model.require(list(members))
        if extra := [name for name in members if name not in model.members]:
            log.info("the model does not use %s", some(extra))
        members = {name: members[name] for name in model.members}
    members = reconcile(members, scenes, fitted, tiles)
    found = sorted({name for boxes in members.values() for name in boxes.classes})
    classes = sorted({*fitted, *found}) if classes is None else spelled(classes, [*found, *fitted])
    if fitted and (unseen := sorted(set(classes) - set(fitted))):
        log.warning(
            "the model was not fitted on %s, and gives them its shared weights", some(unseen)
        )
    named = sorted(set(scenes or (name for boxes in members.values() for name in boxes.scenes)))
    _covered(members, named, classes, found)
    pool = make_pool(members, named, classes)
    fused = (unlearned(model, pool, iou, weights) if isinstance(model, str) else model).fuse(pool)
    # A scene that no member looked at must not pass for one where nothing was found.
    looked = [named[k] for k in np.flatnonzero(pool.looked.any(0))]
    return replace(fused.recode(looked), listed=scenes is not None or pool.boxes.listed)


@_one_blas_thread()
def compare(
    labels: Boxes,
    members: Members,
    scenes: Names = None,
    classes: Names = None,
    tiles: str = "auto",
) -> comparison.Comparison:
    pool, labels, covered = _fitting_pool(labels, members, scenes, classes, tiles)
    result = comparison.compare(pool, labels)
    result.coverage = {name: asdict(each) for name, each in covered.items()}
    return result
