"""Pieces of scenes with boxes on them: the worst errors, and scenes to browse."""

import base64
import io
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from PIL import Image
from rasterio.windows import Window

from obbstack.arrays import Floats
from obbstack.evaluation.diagnosis import BACKGROUND, KINDS, NO_ERROR, Diagnosis
from obbstack.geometry.neighbours import overlapping_pairs
from obbstack.imagery.radiometry import read_rgb
from obbstack.imagery.scenes import Scene, open_scene
from obbstack.settings import Radiometry
from obbstack.table import Boxes

CROPS = 12
SCENES = 4
SCENE_SIDE = 800
WIDEST = 3000  # scene pixels in one view
MOST_BOXES = 600  # in one layer of one view
LABELS = "labels"


class Imagery(NamedTuple):
    scenes: Mapping[str, Scene]
    radiometry: Radiometry


@dataclass
class View:
    caption: str
    note: str
    window: tuple[int, int, int, int]
    image: str | None
    layers: dict[str, list[tuple[str, str]]]  # each box's points and tooltip


def _view(
    imagery: Imagery,
    scene: int,
    centre: Floats,
    side: float,
    pixels: int,
    layers: Mapping[str, Boxes],
    caption: str,
    note: str = "",
) -> View:
    name = next(iter(layers.values())).scenes[scene]
    size = np.full(2, round(min(side, WIDEST)))
    image = None
    corner = (centre - size / 2).round().astype(int)
    if name in imagery.scenes:
        with open_scene(imagery.scenes[name].path) as dataset:
            size = np.minimum(size, dataset.shape[::-1])
            corner = corner.clip(0, dataset.shape[::-1] - size)
            picture = Image.fromarray(
                read_rgb(dataset, imagery.radiometry, Window(*corner.tolist(), *size.tolist()))
            )
        picture.thumbnail((pixels, pixels))
        picture.save(data := io.BytesIO(), "JPEG", quality=80)
        image = "data:image/jpeg;base64," + base64.b64encode(data.getvalue()).decode()
    drawn = {}
    for layer, boxes in layers.items():
        held = boxes.take(boxes.scene == scene)
        inside = ((held.corners.max(1) > corner) & (held.corners.min(1) < corner + size)).all(1)
        drawn[layer] = [
            (
                " ".join(f"{value:.1f}" for value in (held.corners[k] - corner).ravel()),
                held.classes[held.label[k]]
                + (f" {held.score[k]:.2f}" if "score" in held.columns else ""),
            )
            for k in np.flatnonzero(inside)[:MOST_BOXES]
        ]
    return View(f"{name}: {caption}", note, (*corner.tolist(), *size.tolist()), image, drawn)


def _support(boxes: Boxes, members: Mapping[str, Boxes], min_iou: float) -> Floats:
    """Count the members that have a box on each of these."""
    votes = np.zeros(len(boxes))
    for member in members.values():
        votes[
            np.unique(
                overlapping_pairs(
                    boxes.corners, boxes.group, member.corners, member.group, min_iou
                )[0]
            )
        ] += 1
    return votes


def worst_errors(
    found: Diagnosis,
    fused: str,
    members: Mapping[str, Boxes],
    sure: Mapping[str, Boxes],
    imagery: Imagery,
) -> dict[str, list[View]]:
    """Crop the surest false alarms and the largest misses, and flag those that the labels may have caused."""
    false = np.flatnonzero(found.kind != NO_ERROR)
    false = false[np.argsort(-found.boxes.score[false], kind="stable")][:CROPS]
    alarms = found.boxes.take(false)
    missed = found.labels.take(found.unfound(found.hit & found.sure))
    missed = missed.take(np.argsort(-np.ptp(missed.corners, axis=1).prod(1), kind="stable")[:CROPS])
    unanimous = (_support(alarms, sure, 0.5) == len(sure)) & (found.kind[false] == BACKGROUND)
    unseen = _support(missed, members, 0.1) == 0

    def crop(boxes: Boxes, k: int, layers: Mapping[str, Boxes], caption: str, note: str) -> View:
        side = max(64.0, 2.2 * np.ptp(boxes.corners[k], axis=0).max())
        return _view(
            imagery,
            boxes.scene[k],
            boxes.corners[k].mean(0),
            side,
            256,
            layers,
            f"{boxes.classes[boxes.label[k]]}{caption}",
            note,
        )

    return {
        "False alarms": [
            crop(
                alarms,
                k,
                {LABELS: found.labels, fused: alarms.take(np.array([k]))},
                f" {alarms.score[k]:.2f}, {KINDS[found.kind[row]]}",
                "Missing label?" * int(unanimous[k]),
            )
            for k, row in enumerate(false)
        ],
        "Misses": [
            crop(
                missed,
                k,
                {LABELS: missed.take(np.array([k])), fused: found.boxes.take(found.sure)},
                "",
                "Wrong label?" * int(unseen[k]),
            )
            for k in range(len(missed))
        ],
    }


def busy_scenes(labels: Boxes, sure: Mapping[str, Boxes], imagery: Imagery) -> list[View]:
    """Show the scenes with the most objects, preferring those that have an image."""
    counts = np.bincount(labels.scene, minlength=len(labels.scenes))
    pictured = np.array([name in imagery.scenes for name in labels.scenes])
    views = []
    for scene in np.lexsort((-counts, ~pictured | (counts == 0)))[
        : min(SCENES, np.count_nonzero(counts))
    ]:
        centres = labels.corners[labels.scene == scene].mean(1)
        middle = centres[np.abs(centres - np.median(centres, axis=0)).sum(1).argmin()]
        side = (
            SCENE_SIDE
            if pictured[scene]
            else min(SCENE_SIDE, 2 * np.abs(centres - middle).max() + 100)
        )
        views.append(
            _view(
                imagery,
                scene,
                middle,
                side,
                SCENE_SIDE,
                {LABELS: labels, **sure},
                f"{counts[scene]} objects",
            )
        )
    return views
