"""Scoring val during training."""

import json

import numpy as np
import pytest
import shapely
from PIL import Image
from runs import TOY
from support import random_boxes, table
from toy import Blobs

from obbstack.formats.writing import write
from obbstack.imagery.scenes import Scene
from obbstack.imagery.tiling import tiles_of
from obbstack.settings import Tiling
from obbstack.workflow import validation
from obbstack.workflow.launching import plan_from
from obbstack.workflow.validation import PIXELS_TO_SHOW, Validation, glimpse


@pytest.mark.parametrize("seed", range(12))
def test_a_glimpse_of_a_huge_scene_is_small_and_keeps_to_val(seed):
    rng, side = np.random.default_rng(seed), 20_000
    val = shapely.box(side / 2, 0, side, side)
    scene = Scene(None, rng.choice([0.5, 1, 2]), val.wkt, "whole")
    tiling = Tiling(512, 100, [(1,), (2,), (0.5, 1, 1.5)][seed % 3])
    boxes = random_boxes(rng, rng.choice([1, 3000]), side / 2 - 200)
    boxes[:, :2] += side / 2 + 100, 100
    labels = table(boxes, scene="whole@val")
    tiles = len(tiles_of(scene, side, side, tiling))
    scenes, kept = glimpse({"whole@val": scene}, labels, tiling, tiles)
    area = shapely.from_wkt(scenes["whole@val"].area)
    assert val.covers(area)
    assert area.area * sum((scene.zoom * s) ** 2 for s in tiling.scales) < 1.02 * PIXELS_TO_SHOW
    outlines = shapely.polygons(labels.corners)
    shown = shapely.area(shapely.intersection(outlines, area)) / shapely.area(outlines)
    assert len(kept) == (shown > 0).sum()
    assert (~kept.difficult).sum() == (shown >= 0.7).sum() > 0


def test_a_lone_label_on_the_edge_of_two_squares_is_still_scored():
    labels = table([[PIXELS_TO_SHOW**0.5, 500, 80, 20, 0]])
    _, kept = glimpse({"s": Scene(None)}, labels, Tiling(), 1000)
    assert kept.difficult.tolist() == [False]


@pytest.mark.parametrize("whole_scenes", [False, True])
def test_of_many_small_scenes_a_few_are_taken_whole(whole_scenes):
    names = [f"s{k:02}" for k in range(40)]
    labels = table([[900, 900, 80, 20, 0], [60, 60, 80, 20, 0]] * 40, scene=np.repeat(names, 2))
    tiling = Tiling(1000, whole_scenes=whole_scenes)
    scenes, kept = glimpse(dict.fromkeys(names, Scene(None)), labels, tiling, 40)
    assert list(scenes) == list(kept.scenes) == names[::5]
    assert (~kept.difficult).sum() == 16


@pytest.mark.parametrize(("patience", "tiles"), [(None, 1), (2, 16)])
def test_only_early_stopping_looks_at_all_of_a_large_scene(tmp_path, monkeypatch, patience, tiles):
    monkeypatch.setattr(validation, "PIXELS_TO_SHOW", 64**2)
    # Ships just where the toy puts its boxes, one in each tile.
    centres = [(x, y) for x in range(24, 256, 64) for y in range(24, 256, 64)]
    pixels = np.full((256, 256, 3), 10, np.uint8)
    for x, y in centres:
        pixels[y - 8 : y + 8, x - 8 : x + 8] = 250
    dataset = {"images": {}, "labels": {}}
    for split in ("train", "val", "test"):
        (tmp_path / split).mkdir()
        Image.fromarray(pixels).save(tmp_path / split / f"{split}.png")
        write(table([[*xy, 30, 20, 0] for xy in centres], scene=split), tmp_path / f"{split}.csv")
        dataset["images"][split], dataset["labels"][split] = split, f"{split}.csv"
    member = TOY | {"tile": 64, "overlap": 0, "scales": 1, "patience": patience}
    file = tmp_path / "config.yaml"
    file.write_text(json.dumps({"dataset": dataset, "members": {"a": member}}))
    plan, _ = plan_from(file, tmp_path / "run")
    detector, seen = Blobs(None, 1, None), []
    detector.score.weight.data.fill_(0.005)
    detector.score.register_forward_hook(lambda _, given, __: seen.append(len(given[0])))
    assert Validation(plan.trained["a"], plan.data, ("ship",))(detector) == 1
    assert sum(seen) == tiles
