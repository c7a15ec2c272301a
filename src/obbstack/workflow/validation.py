"""Scoring a detector on val while it trains."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import shapely

from obbstack.arrays import Floats
from obbstack.detectors.base import Detector
from obbstack.evaluation.precision import evaluate
from obbstack.imagery.scenes import Scene
from obbstack.settings import Inference, Merging, Tiling
from obbstack.table import Boxes, concatenate
from obbstack.training.detection import Member
from obbstack.training.scene_detection import SceneMember, detect_scenes
from obbstack.workflow.inventory import labels_of, scenes_of
from obbstack.workflow.plan import TrainedPlan
from obbstack.workflow.splitting import restricted
from obbstack.workflow.survey import Survey

PIXELS_TO_SHOW = 8_000_000


def _fullest_square(scene: Scene, corners: Floats, tiling: Tiling) -> Scene:
    """Limit a scene to the square of `PIXELS_TO_SHOW` that holds most of these labels."""
    side = math.sqrt(PIXELS_TO_SHOW) / (scene.zoom * math.hypot(*tiling.scales))
    cells = corners.mean(1).clip(min=0) // side
    _, first, counts = np.unique(cells, return_index=True, return_counts=True, axis=0)
    held = first[counts.argmax()]
    # One label is taken in whole, or the square's edge might cut all that there is to score.
    area = shapely.box(*cells[held] * side, *(cells[held] + 1) * side).union(
        shapely.multipoints(corners[held]).convex_hull
    )
    if scene.area is not None:
        area = area.intersection(shapely.from_wkt(scene.area))
    return replace(scene, area=area.wkt, part_of=None)  # the labels have the part's own name


def glimpse(
    scenes: Mapping[str, Scene], labels: Boxes, tiling: Tiling, tiles: int
) -> tuple[dict[str, Scene], Boxes]:
    """Choose a few labelled scenes, or a part of a large one. ``tiles`` counts those of all."""
    scored = labels.take(~labels.difficult)
    names = [labels.scenes[k] for k in np.unique(scored.scene)]
    count = max(1, PIXELS_TO_SHOW * len(scenes) // max(tiles * tiling.tile**2, 1))
    names = names[:: -(-len(names) // count)]
    if tiling.whole_scenes:
        return {name: scenes[name] for name in names}, labels.recode(names)
    parts = {
        name: _fullest_square(scenes[name], held.corners, tiling)
        for name, held in scored.recode(names).by_scene()
    }
    return parts, restricted(labels, parts, keep_cut=True)


@dataclass(frozen=True)
class Validation:
    """Uses all of val where the score decides when to stop, and else a glimpse of it."""

    member: TrainedPlan
    data: Survey
    classes: tuple[str, ...]

    def __call__(self, detector: Detector) -> float:
        member, tiling = self.member, self.member.group(Tiling)
        scenes, labels = scenes_of(self.data, "val"), labels_of(self.data, "val")
        if not member.settings["patience"]:
            scenes, labels = glimpse(scenes, labels, tiling, member.tile_counts["val"])
        device = next(detector.parameters()).device
        running = Member(detector, self.classes, replace(member.group(Inference), views=1), device)
        groups = detect_scenes(
            {name: scenes[name] for name in labels.scenes},
            [SceneMember(running, tiling, member.group(Merging))],
            self.data.radiometry,
        )
        found = concatenate([boxes for (boxes,) in groups])
        return evaluate(labels, found).mean["ap50"]["area"]
