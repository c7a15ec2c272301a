"""`obbstack check`: what a data set holds, and what in it would spoil a run."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from obbstack.errors import some
from obbstack.files import replacing
from obbstack.geometry.neighbours import overlapping_pairs
from obbstack.geometry.rectangles import to_corners, to_rectangles
from obbstack.imagery.ground import find_ground
from obbstack.imagery.scenes import Scene, open_scene
from obbstack.imagery.tiling import scene_tiles
from obbstack.report.tables import aligned
from obbstack.settings import Tiling
from obbstack.table import Boxes, concatenate
from obbstack.workflow.digests import FileDigests
from obbstack.workflow.inventory import labels_of, scenes_of
from obbstack.workflow.plan import Plan
from obbstack.workflow.splitting import overlapping_groups

SHEET = (4, 3, 384)  # columns, rows, pixels a tile
COLOURS = ("#19e619", "#ff4040", "#40c4ff", "#ffd740", "#ff66ff", "#ffffff", "#ff9100", "#64ffda")
Scenes = Mapping[str, Mapping[str, Scene]]


def _counts(plan: Plan, labels: Mapping[str, Boxes]) -> str:
    splits = plan.data.splits
    everything = concatenate(list(labels.values())).recode(classes=plan.data.classes)
    sides = to_rectangles(everything.corners)[:, 2:4]
    table = [
        ["", *splits, "length", "width", "longest"],
        ["scenes", *(str(each.scenes) for each in splits.values()), "", "", ""],
    ]
    for k, name in enumerate(plan.data.classes):
        own = sides[everything.label == k]
        sizes = (
            [f"{x:.0f}" for x in (*np.median(own, axis=0), own[:, 0].max())]
            if len(own)
            else ["-"] * 3
        )
        table.append(
            [
                name,
                *(
                    str((labels[split].label == k).sum()) if split in labels else "-"
                    for split in splits
                ),
                *sizes,
            ]
        )
    return aligned(table) + "\nLength and width are medians, in scene pixels."


def _label_faults(split: str, labels: Boxes, scenes: Mapping[str, Scene]) -> Iterator[str]:
    rectangles, sizes = to_rectangles(labels.corners), np.full((len(labels.scenes), 2), np.inf)
    for k in np.unique(labels.scene):
        if (scene := scenes[labels.scenes[k]]).has_image:
            with open_scene(scene.path) as dataset:
                sizes[k] = dataset.width, dataset.height
    i, j, _ = overlapping_pairs(labels.corners, labels.group, labels.corners, labels.group, 0.9)
    faults = {
        "lie off their image": (
            (rectangles[:, :2] < 0) | (rectangles[:, :2] > sizes[labels.scene])
        ).any(1),
        "are slivers, under 2 pixels wide": rectangles[:, 3] < 2,
        "repeat another label": np.isin(np.arange(len(labels)), i[i > j]),
    }
    for what, rows in faults.items():
        if rows.any():
            places = some(labels.scenes[k] for k in np.unique(labels.scene[rows]))
            yield f"{split}: {rows.sum()} labels {what}, in {places}"
    if absent := [name for k, name in enumerate(labels.classes) if not (labels.label == k).any()]:
        yield f"{split}: has no {some(absent)}"


def _shared_ground(scenes: Scenes, digests: FileDigests) -> Iterator[str]:
    """Blocks of one image are kept apart by their areas; whole scenes must not overlap."""
    whole = [
        (split, name, s.path)
        for split, each in scenes.items()
        for name, s in each.items()
        if s.has_image and not s.part_of
    ]
    if not whole:
        return
    contents = digests(str(path) for *_, path in whole)
    groups: dict[int, dict[str, str]] = defaultdict(dict)
    numbers = overlapping_groups(
        [find_ground(path) for *_, path in whole], [contents[str(path)] for *_, path in whole]
    )
    for number, (split, name, _) in zip(numbers, whole, strict=True):
        groups[number].setdefault(split, name)
    if mixed := [
        " and ".join(f"{name} ({split})" for split, name in group.items())
        for group in groups.values()
        if len(group) > 1
    ]:
        yield f"copies or overlapping ground across splits: {some(mixed)}"


def _sheet(plan: Plan, scenes: Mapping[str, Scene], labels: Boxes, path: Path) -> None:
    columns, rows, side = SHEET
    tiling, own = next(iter(plan.trained.values())).group(Tiling), dict(labels.by_scene())
    names = [name for name in scenes if len(own[name])]
    names = names[:: max(1, len(names) // (columns * rows))][: columns * rows]
    radiometry, each = plan.data.radiometry, -(-columns * rows // len(names))
    tiles = (
        (name, *tile)
        for name in names
        for tile in islice(
            (
                t
                for t in scene_tiles(scenes[name], tiling, radiometry, own[name])
                if len(t[0]["objects"])
            ),
            each,
        )
    )
    sheet = Image.new("RGB", (columns * side, rows * side))
    for slot, (name, entry, pixels) in enumerate(islice(tiles, columns * rows)):
        zoom = (side - 4) / max(pixels.shape[:2])
        objects = entry["objects"].reshape(-1, 6).astype(np.float64)
        tile = Image.fromarray(pixels).resize(
            (max(1, round(pixels.shape[1] * zoom)), max(1, round(pixels.shape[0] * zoom)))
        )
        draw = ImageDraw.Draw(tile)
        for corners, label in zip(
            to_corners(objects[:, :5].copy()) * zoom, objects[:, 5].astype(int), strict=True
        ):
            draw.polygon(corners.ravel().tolist(), outline=COLOURS[label % len(COLOURS)])
        draw.text((4, 2), name, fill="white", stroke_width=2, stroke_fill="black")
        sheet.paste(tile, (slot % columns * side, slot // columns * side))
    with replacing(path) as temporary:
        sheet.save(temporary)


def check(plan: Plan, digests: FileDigests, sheet: Path) -> str:
    data = plan.data
    scenes = {split: scenes_of(data, split) for split in data.splits}
    labels = {
        split: labels_of(data, split).recode(classes=data.classes)
        for split, each in data.splits.items()
        if each.labels_digest
    }
    lines = [_counts(plan, labels), ""]
    faults = [
        fault for split in labels for fault in _label_faults(split, labels[split], scenes[split])
    ]
    for name, member in plan.trained.items():
        tiling, train = member.group(Tiling), labels["train"]
        zoom = np.array([scenes["train"][scene].zoom for scene in train.scenes])[train.scene] * min(
            tiling.scales
        )
        longer = int((np.ptp(train.corners, axis=1).max(1) * zoom > tiling.overlap).sum())
        lines.append(
            f"member {name}: up to {member.tile_counts['train']} training tiles of {tiling.tile} "
            f"pixels at scale {', '.join(map(str, tiling.scales))}; "
            f"{longer} of {len(train)} objects exceed the overlap of {tiling.overlap}"
        )
        if longer > len(train) / 20 and member.tile_counts["train"] > len(train.scenes) * len(
            tiling.scales
        ):
            faults.append(
                f"member {name}: many objects may be cut in every tile; raise `overlap` or lower `scales`"
            )
    if plan.trained:
        _sheet(plan, scenes["train"], labels["train"], sheet)
        lines.append(f"sample tiles: {sheet}")
    faults += _shared_ground(scenes, digests)
    return "\n".join(
        [*lines, "", *([f"problem: {fault}" for fault in faults] or ["No problems found."])]
    )
