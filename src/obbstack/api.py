"""The library: boxes as pandas DataFrames, and geometry on NumPy arrays."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import ArrayLike

from obbstack import jobs
from obbstack.arrays import Floats, Ints
from obbstack.ensemble.comparison import Comparison
from obbstack.ensemble.model import Model, unlearned
from obbstack.ensemble.pool import make_pool
from obbstack.errors import InputError
from obbstack.evaluation.precision import Evaluation
from obbstack.files import read_json, write_json
from obbstack.formats import parquet, reading, writing
from obbstack.formats.options import Options
from obbstack.formats.rows import checked
from obbstack.formats.sources import find_images
from obbstack.geometry.neighbours import overlapping_pairs, suppress
from obbstack.geometry.rectangles import to_corners
from obbstack.table import Boxes

PathLike = str | os.PathLike[str]
Source: TypeAlias = pd.DataFrame | PathLike
Names = Sequence[str] | None


def _frame(boxes: Boxes) -> pd.DataFrame:
    frame: pd.DataFrame = parquet.to_table(boxes).to_pandas()
    frame.attrs.update(listed=boxes.listed, trained_on=sorted(boxes.trained_on))
    return frame


def _boxes(source: Source, kind: reading.Kind | None, name: str) -> Boxes:
    if not isinstance(source, pd.DataFrame):
        return reading.read(Path(source), kind)
    try:
        table = pa.Table.from_pandas(source, preserve_index=False)
    except (pa.ArrowException, ValueError) as error:
        raise InputError(f"{name}: {error}") from None
    boxes = parquet.from_arrow(
        table, name, lambda row: f"{name}, row {source.index[row]}", Options()
    )
    # A categorical column's unused categories are the empty scenes and the classes never found.
    known = {
        column: sorted({*names, *map(str, source[column].cat.categories)})
        for column, names in (("scene", boxes.scenes), ("label", boxes.classes))
        if column in source and isinstance(source[column].dtype, pd.CategoricalDtype)
    }
    listed = "scene" in known and source.attrs.get("listed", False)
    boxes = replace(boxes.recode(known.get("scene"), known.get("label")), listed=listed)
    return reading.as_kind(
        replace(boxes, trained_on=frozenset(source.attrs.get("trained_on", ()))), kind, name
    )


def _members(members: Mapping[str, Source]) -> dict[str, Boxes]:
    return {
        name: _boxes(source, "detections", f"member {name}") for name, source in members.items()
    }


def _listed(names: Names) -> Names:
    return [names] if isinstance(names, str) else None if names is None else list(names)


def _options(images: PathLike | None, **options: Any) -> Options:
    return Options(images=find_images(Path(images)) if images else {}, **options)


def read(
    path: PathLike,
    *,
    format: str | None = None,
    names: Names = None,
    aliases: Mapping[str, str] | None = None,
    images: PathLike | None = None,
    image_size: tuple[int, int] | None = None,
    class_column: str | None = None,
    layer: str | None = None,
) -> pd.DataFrame:
    """Read labels or detections into ``scene, label, x1 ... y4`` and ``difficult`` or ``score``."""
    options = _options(
        images,
        format=format,
        aliases=aliases or {},
        image_size=image_size,
        class_column=class_column,
        layer=layer,
    )
    return _frame(
        reading.read(Path(path), None, replace(options, names=tuple(_listed(names) or ()) or None))
    )


def write(
    boxes: pd.DataFrame,
    path: PathLike,
    *,
    format: str | None = None,
    scenes: Names = None,
    images: PathLike | None = None,
) -> None:
    """Write boxes. A zip of detections is a submission, checked against the expected ``scenes``."""
    writing.write(
        _boxes(boxes, None, "boxes"), Path(path), _options(images, format=format), _listed(scenes)
    )


def evaluate(
    labels: Source, detections: Source, *, scenes: Names = None, classes: Names = None
) -> Evaluation:
    """Score detections by exact polygon IoU, as DOTA's evaluator does."""
    found = _boxes(detections, "detections", "detections")
    return jobs.evaluate(
        _boxes(labels, "labels", "labels"), found, _listed(scenes), _listed(classes)
    )


def fit(
    labels: Source,
    members: Mapping[str, Source],
    method: str = "auto",
    *,
    scenes: Names = None,
    classes: Names = None,
    iou: float = 0.5,
    weights: Mapping[str, float] | None = None,
) -> Model:
    """Learn how to fuse the members, on scenes that none of them trained on."""
    truth = _boxes(labels, "labels", "labels")
    return jobs.fit(
        truth, _members(members), method, _listed(scenes), _listed(classes), iou, weights
    )


def fuse(
    members: Mapping[str, Source],
    model: Model | Literal["nms", "wbf"],
    *,
    scenes: Names = None,
    classes: Names = None,
    iou: float = 0.5,
    weights: Mapping[str, float] | None = None,
) -> pd.DataFrame:
    """Fuse the members. The ``votes`` column names those behind each box."""
    return _frame(
        jobs.fuse(_members(members), model, _listed(scenes), _listed(classes), iou, weights)
    )


def compare(
    labels: Source, members: Mapping[str, Source], *, scenes: Names = None, classes: Names = None
) -> Comparison:
    """Cross-validate every member and method over the scenes."""
    return jobs.compare(
        _boxes(labels, "labels", "labels"), _members(members), _listed(scenes), _listed(classes)
    )


def save_model(model: Model, path: PathLike) -> None:
    write_json(Path(path), model.to_json())


def load_model(path: PathLike) -> Model:
    return Model.from_json(read_json(Path(path)), path)


def _array_boxes(
    boxes: ArrayLike, scores: ArrayLike | None, labels: ArrayLike | None, name: str
) -> Boxes:
    values = np.array(boxes, np.float64, order="C")
    values = values.reshape(0, 5) if values.shape == (0,) else values
    if values.shape[1:] not in ((5,), (8,), (4, 2)):
        raise InputError(
            f"{name}: expected the shape (N, 5), (N, 8) or (N, 4, 2), not {values.shape}"
        )
    corners = to_corners(values) if values.shape[1] == 5 else values.reshape(-1, 4, 2)
    scene = np.zeros(len(corners), np.int64)
    score = np.ones(len(corners)) if scores is None else np.array(scores, np.float64)
    classes, label = ([0], scene) if labels is None else np.unique(labels, return_inverse=True)
    if not score.shape == label.shape == scene.shape:
        raise InputError(f"{name}: each box needs one score and one label")
    table = Boxes(("scene",), tuple(map(str, classes)), scene, label, corners, {"score": score})
    return checked(table, lambda row: f"{name}, row {row}", Options())


def iou(first: ArrayLike, second: ArrayLike) -> Floats:
    """Return the ``(N, M)`` exact IoUs of corners, or of ``cx, cy, w, h, radians`` rows."""
    a, b = _array_boxes(first, None, None, "first"), _array_boxes(second, None, None, "second")
    i, j, values = overlapping_pairs(a.corners, a.scene, b.corners, b.scene)
    matrix = np.zeros((len(a), len(b)))
    matrix[i, j] = values
    return matrix


def nms(
    boxes: ArrayLike, scores: ArrayLike, iou: float = 0.5, labels: ArrayLike | None = None
) -> Ints:
    """Return the rows that rotated NMS keeps, best first. Boxes with different labels never meet."""
    if not 0 <= iou <= 1:
        raise InputError(f"the IoU threshold must be from 0 to 1, not {iou}")
    table = _array_boxes(boxes, scores, labels, "boxes")
    kept = suppress(table.corners, table.score, table.label, iou)
    return kept[np.argsort(-table.score[kept], kind="stable")]


def wbf(
    boxes: Sequence[ArrayLike],
    scores: Sequence[ArrayLike],
    iou: float = 0.5,
    weights: Sequence[float] | None = None,
) -> tuple[Floats, Floats]:
    """Fuse one scene and class, given an array from each member. Return corners and scores, best first."""
    if len(scores) != len(boxes) or (weights is not None and len(weights) != len(boxes)):
        raise InputError("each member needs its boxes, its scores and, if any has one, a weight")
    pool = make_pool(
        {
            str(k): _array_boxes(*pair, None, f"member {k}")
            for k, pair in enumerate(zip(boxes, scores, strict=True))
        }
    )
    fused = unlearned(
        "wbf", pool, iou, None if weights is None else dict(zip(pool.members, weights, strict=True))
    ).fuse(pool)
    order = np.argsort(-fused.score, kind="stable")
    return fused.corners[order], fused.score[order]
