"""Bringing other people's detections into the labels' terms: scenes, tiles and class names."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from obbstack.errors import InputError, counted, some, suggest
from obbstack.formats.options import Options
from obbstack.formats.reading import read
from obbstack.formats.sources import read_scene_list
from obbstack.geometry.neighbours import suppress
from obbstack.names import class_key, without_image_suffix
from obbstack.progress import log
from obbstack.table import Boxes

_TILE = re.compile(r"(.+)__(\d+(?:\.\d+)?)__(\d+)___(\d+)")
LARGEST_RATE = 16  # a tile name's second field is a scale up to here, and a window size beyond
MERGE_IOU = 0.1


def _merge_named_tiles(boxes: Boxes, scenes: Collection[str]) -> Boxes:
    """Map `scene__rate__x___y` (DOTA_devkit) and `scene__window__x___y` (MMRotate) to scenes."""
    parts = [None if name in scenes else _TILE.fullmatch(name) for name in boxes.scenes]
    if not any(parts):
        return boxes
    rate, x, y = np.array([part.groups()[1:] if part else (1, 0, 0) for part in parts], float).T
    rate = np.where((rate > 0) & (rate <= LARGEST_RATE), rate, 1)[boxes.scene, None, None]
    corners = (boxes.corners + np.stack([x, y], axis=1)[boxes.scene, None]) / rate
    names = [part[1] if part else name for part, name in zip(parts, boxes.scenes, strict=True)]
    merged = replace(boxes, corners=corners).rename(scenes=names)
    log.info("merged %d named tiles into %d scenes", sum(map(bool, parts)), len(merged.scenes))
    return merged.take(suppress(merged.corners, merged.score, merged.group, MERGE_IOU))


def _match_scenes(boxes: Boxes, scenes: Collection[str]) -> Boxes:
    """Undo two habits of exporters: keeping the image's suffix, and turning `0007` into 7."""
    numbered = [name for name in scenes if name.isdecimal()]
    uses = Counter(name.lstrip("0") or "0" for name in numbered)
    padded = {name.lstrip("0") or "0": name for name in numbered}

    def matched(name: str) -> str:
        name = name if name in scenes else without_image_suffix(name)
        if name not in scenes and uses[name] > 1:
            raise InputError(
                f"scene {name} could be any of {some(n for n in numbered if int(n) == int(name))}"
            )
        return name if name in scenes else padded.get(name, name)

    return boxes.rename(scenes=[matched(name) for name in boxes.scenes])


def in_scene_terms(boxes: Boxes, scenes: Iterable[str] = (), tiles: str = "auto") -> Boxes:
    known = set(scenes)
    boxes = _match_scenes(boxes, known)
    return boxes if tiles == "keep" else _match_scenes(_merge_named_tiles(boxes, known), known)


def reconcile(
    members: Mapping[str, Boxes],
    scenes: Sequence[str] | None,
    classes: Sequence[str] = (),
    tiles: str = "auto",
) -> dict[str, Boxes]:
    """Spell every member's classes as ``classes`` does, or else as the first member that has them."""
    spelling = {class_key(name): name for name in classes}
    if scenes is None:  # then a zero-padded name in any member is the true one
        scenes = [
            name
            for boxes in members.values()
            for name in boxes.scenes
            if re.fullmatch(r"0\d+", name)
        ]
    result = {}
    for member, boxes in members.items():
        names = [spelling.setdefault(class_key(name), name) for name in boxes.classes]
        result[member] = in_scene_terms(boxes.rename(classes=names), scenes, tiles)
    return result


def read_member(path: Path, options: Options, label_classes: Sequence[str] = ()) -> Boxes:
    """Read detections. Numbered classes need no names where the labels have just one."""
    only = tuple(label_classes) if len(label_classes) == 1 else None
    return read(path, "detections", replace(options, classes=None, fallback_names=only))


def with_lists(boxes: Boxes, looked: Path | None, trained_on: Path | None) -> Boxes:
    """Record which scenes a member was run on, and which it learned from."""
    if looked is not None:
        scenes = list(read_scene_list(looked))
        boxes = replace(in_scene_terms(boxes, scenes).recode(scenes), listed=True)
    return replace(
        boxes, trained_on=boxes.trained_on.union(read_scene_list(trained_on) if trained_on else ())
    )


@dataclass(frozen=True)
class Coverage:
    """How a member's detections meet the scenes and classes in use."""

    boxes: int
    scenes_with_boxes: int
    scenes: int
    score_floor: float | None
    never_looked: list[str]
    lacks_classes: list[str]
    other_scenes: list[str]
    other_classes: list[str]

    def __str__(self) -> str:
        text = (
            f"{self.boxes:,} boxes in {self.scenes_with_boxes} of {counted(self.scenes, 'scene')}"
        )
        notes = [
            self.score_floor is not None and f"scores from {self.score_floor:.3g}",
            self.never_looked
            and f"never saw {len(self.never_looked)} scenes ({some(self.never_looked, 3)})",
            self.lacks_classes and f"has no {some(self.lacks_classes, 3)}",
            self.other_scenes and f"{len(self.other_scenes)} other scenes left out",
            self.other_classes and f"other classes left out: {some(self.other_classes, 3)}",
        ]
        return "; ".join([text, *(str(note) for note in notes if note)])


def coverage(name: str, boxes: Boxes, scenes: Sequence[str], classes: Sequence[str]) -> Coverage:
    """Describe a member, and refuse one that has nothing to do with these scenes or classes."""
    used_scenes, used_classes = (
        {names[k] for k in np.flatnonzero(np.bincount(codes))}
        for names, codes in ((boxes.scenes, boxes.scene), (boxes.classes, boxes.label))
    )
    for what, own, wanted in (
        ("scenes", boxes.scenes, scenes),
        ("classes", boxes.classes, classes),
    ):
        if len(boxes) and wanted and set(own).isdisjoint(wanted):
            hint = (
                f" {suggest(own[0], wanted)} Rename classes with --alias."
                if what == "classes"
                else ""
            )
            raise InputError(
                f"member {name}: none of its {what} ({some(own, 3)}) "
                f"is among those in use ({some(wanted, 3)}).{hint}"
            )
    kept = np.isin(boxes.scenes, scenes)[boxes.scene] & np.isin(boxes.classes, classes)[boxes.label]
    return Coverage(
        boxes=int(kept.sum()),
        scenes_with_boxes=int(np.count_nonzero(np.bincount(boxes.scene[kept]))),
        scenes=len(scenes),
        score_floor=float(boxes.score.min()) if len(boxes) else None,
        never_looked=sorted(set(scenes) - set(boxes.scenes)) if boxes.listed else [],
        lacks_classes=sorted(set(classes) - used_classes),
        other_scenes=sorted(used_scenes - set(scenes)),
        other_classes=sorted(used_classes - set(classes)),
    )
