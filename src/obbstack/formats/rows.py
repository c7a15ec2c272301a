"""Collecting boxes from any format, and the checks that all of them pass."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from obbstack.arrays import Floats, Mask
from obbstack.errors import InputError, some, suggest
from obbstack.formats.options import Options
from obbstack.geometry.overlap import areas
from obbstack.geometry.rectangles import enclose, to_corners, untangle
from obbstack.names import class_key, composed
from obbstack.progress import log
from obbstack.table import Boxes, encode, positions

Where = Callable[[int], str]  # names the file and line of a row
MAX_COORDINATE = 1e9


def _refuse(bad: Mask, where: Where, cause: Callable[[int], str]) -> None:
    if bad.any():
        row = int(bad.argmax())
        raise InputError(f"{where(row)}: {cause(row)}")


def _note(rows: Mask, where: Where, what: str) -> None:
    if count := int(rows.sum()):
        first = "; ".join(where(row) for row in np.flatnonzero(rows)[:5])
        log.warning("%s (%d): %s%s", what, count, first, "; ..." if count > 5 else "")


def _with_known_classes(labels: Boxes, where: Where, allowed: Sequence[str] | None) -> Boxes:
    """Hold labels to a class list. Without one, `Ship` among many `ship` is the same class."""
    if allowed is not None:
        if len(rows := np.flatnonzero(positions(labels.classes, allowed)[labels.label] < 0)):
            name = labels.classes[labels.label[rows[0]]]
            raise InputError(
                f"{where(int(rows[0]))}: unknown class '{name}'. {suggest(name, allowed)}"
            )
        return labels.recode(classes=allowed)
    uses = np.bincount(labels.label, minlength=len(labels.classes))
    usual = {
        class_key(labels.classes[k]): labels.classes[k] for k in np.argsort(uses, kind="stable")
    }
    names = [usual[class_key(name)] for name in labels.classes]
    changed = np.array([old != new for old, new in zip(labels.classes, names, strict=True)], bool)
    _note(changed[labels.label], where, "gave classes their commonest spelling")
    return labels.rename(classes=names)


def checked(boxes: Boxes, where: Where, options: Options) -> Boxes:
    """Refuse what has no meaning, and mend what has just one. Changes ``boxes.corners`` in place."""
    boxes = boxes.rename(
        [composed(name) for name in boxes.scenes],
        [options.alias(" ".join(composed(name).split())) for name in boxes.classes],
    )
    corners = boxes.corners
    if not (corners.min(initial=0) > -MAX_COORDINATE and corners.max(initial=0) < MAX_COORDINATE):
        sane = np.asarray((np.abs(corners) < MAX_COORDINATE).all((1, 2)))
        _refuse(~sane, where, lambda _: "a coordinate is NaN, infinite or beyond a billion")
    for names, codes, what in (
        (boxes.scenes, boxes.scene, "scene"),
        (boxes.classes, boxes.label, "class"),
    ):
        if "" in names and len(rows := np.flatnonzero(codes == names.index(""))):
            raise InputError(f"{where(int(rows[0]))}: no {what} name")
    crossed = untangle(corners)
    if "score" in boxes.columns:
        score = boxes.score
        _refuse(
            ~((score >= 0) & (score <= 1)),
            where,
            lambda row: f"score {score[row]} is not from 0 to 1",
        )
        return boxes
    boxes = _with_known_classes(boxes, where, options.classes)
    _note(crossed, where, "reordered the corners of labels that crossed themselves")
    flat = areas(corners) <= 1e-9 * ((corners[:, 0] - corners[:, 2]) ** 2).sum(1)
    _note(flat, where, "left out labels of no area")
    return boxes.with_columns(difficult=boxes.difficult).take(~flat)


def is_set(flag: Any) -> bool:
    """Read a flag such as `difficult`, as any tool or spreadsheet spells it."""
    return not re.fullmatch(r"(0+([.,]0*)?|f(alse)?|no?|none|null|nan)?", str(flag).strip().lower())


def upright(left: float, top: float, right: float, bottom: float) -> list[float]:
    return [left, top, right, top, right, bottom, left, bottom]


def rectangle(cx: Any, cy: Any, w: Any, h: Any, radians: Any = 0.0) -> Floats:
    return to_corners(np.array([[cx, cy, w, h, radians]], np.float64))[0]


def quadrilateral(points: Any) -> Floats:
    """Keep four corners as they are; any other outline becomes its smallest rectangle."""
    outline = np.asarray(points, np.float64).reshape(-1, 2)
    if len(outline) == 5 and (outline[0] == outline[4]).all():
        outline = outline[:4]
    if len(outline) == 4:
        return outline
    if not len(outline) or not np.isfinite(outline).all():
        raise ValueError("an outline needs finite corners")
    import shapely  # slow to import, and most formats never need it

    hull = shapely.multipoints(outline).convex_hull
    ring = shapely.get_coordinates(shapely.orient_polygons(hull))
    if len(ring) < 4:  # a point or a line, which is reported with other boxes of no area
        return np.resize(ring, (4, 2))
    return enclose(ring[:-1])


@contextmanager
def located(where: str) -> Iterator[None]:
    """Report a missing or malformed field of a structured file as bad input."""
    try:
        yield
    except InputError:
        raise
    except KeyError as error:
        raise InputError(f"{where}: {error} is missing") from None
    except (ValueError, TypeError, IndexError, AttributeError, OverflowError) as error:
        raise InputError(f"{where}: malformed: {error}") from None


class Rows:
    """Boxes gathered one at a time. ``scenes`` and ``classes`` take the names that have none."""

    def __init__(self) -> None:
        self.scenes: list[str] = []
        self.classes: list[str] = []
        self.skipped: list[str] = []
        self._rows: list[tuple[str, str, str, Floats, bool, float | None]] = []

    def add(
        self,
        where: str,
        scene: str,
        label: Any,
        points: Any,
        difficult: Any = False,
        score: Any = None,
    ) -> None:
        hard = is_set(difficult)
        number = None if score is None else float(score)
        self._rows.append(
            (where, scene, "" if label is None else str(label), quadrilateral(points), hard, number)
        )

    def finish(self, options: Options, listed: bool = True) -> Boxes:
        if self.skipped:
            log.warning(
                "left out %d shapes that are no areas: %s", len(self.skipped), some(self.skipped, 3)
            )
        where, scene, label, corners, hard, score = (
            zip(*self._rows, strict=True) if self._rows else [()] * 6
        )
        columns: dict[str, Any] = {"difficult": np.array(hard, bool)}
        if any(value is not None for value in score):
            _refuse(
                np.array([value is None for value in score]),
                where.__getitem__,
                lambda _: "no score",
            )
            columns = {"score": np.array(score, np.float64)}
        scenes, scene_codes = encode([*scene, *self.scenes])
        classes, label_codes = encode([*label, *self.classes])
        codes = scene_codes[: len(scene)], label_codes[: len(label)]
        table = Boxes(scenes, classes, *codes, np.array(corners).reshape(-1, 4, 2), columns, listed)
        return checked(table, where.__getitem__, options)
