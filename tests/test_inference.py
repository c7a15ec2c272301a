"""Detecting in tiles, and straight from scenes."""

import threading

import numpy as np
import pytest
import torch
from members import DEVICE
from PIL import Image
from support import rows_of, same_shape, write_raster

from obbstack import InputError
from obbstack.detectors.base import Candidates, Detector
from obbstack.detectors.boxes import to_corners
from obbstack.imagery import streaming
from obbstack.imagery.merging import merge_stored
from obbstack.imagery.scenes import Scene
from obbstack.imagery.store import TileStore
from obbstack.imagery.tiling import write_tiles
from obbstack.settings import Inference, Merging, Radiometry, Tiling
from obbstack.table import concatenate
from obbstack.training.detection import Member
from obbstack.training.inference import Predictor
from obbstack.training.scene_detection import SceneMember, detect_scenes

TILINGS = Tiling(64, 16), Tiling(96, 32)


class BrightPixels(Detector):
    """Finds a small upright box on each bright pixel, and is as blind to the rest as a real one."""

    limit = 64

    def forward(self, images, targets):
        raise NotImplementedError

    def detect(self, images, limit, floor):
        values, width = images[:, 0].flatten(1) / 255, images.shape[3]
        scores, cell = values.topk(limit)
        boxes = torch.stack(
            [cell % width + 0.5, cell // width + 0.5, 0 * cell + 2, 0 * cell + 2, 0 * cell], -1
        )
        return Candidates(to_corners(boxes), scores, 0 * cell, (values >= floor).sum(1) > limit)


def test_a_crowded_tile_is_looked_at_again_and_a_cap_is_reported(caplog):
    crowd, calm = np.zeros((2, 150, 180, 3), np.uint8)
    crowd[::3, ::3], calm[5, 5] = 200, 200
    assert np.bincount(
        Predictor(BrightPixels(), Inference(), DEVICE)([calm, crowd]).tile
    ).tolist() == [1, 3000]
    assert not caplog.text
    assert np.bincount(
        Predictor(BrightPixels(), Inference(max_detections=300), DEVICE)([calm, crowd]).tile
    ).tolist() == [1, 300]
    assert "1 tiles reached the cap" in caplog.text


@pytest.mark.parametrize("views", [2, 4, 8])
def test_every_view_maps_back_to_the_same_box(views):
    tile = np.zeros((40, 90, 3), np.uint8)
    tile[7, 61] = 204
    found = Predictor(BrightPixels(), Inference(views=views), DEVICE)([tile])
    assert same_shape(found.corners, [61.5, 7.5, 2, 2, 0])
    assert found.score == pytest.approx([0.8])


@pytest.mark.parametrize(("halve_from", "sides"), [(3, [4]), (5, [])])
def test_long_objects_are_also_sought_at_half_size(halve_from, sides):
    tile = np.zeros((40, 90, 3), np.uint8)
    tile[6:8, 60:62] = 204
    found = Predictor(BrightPixels(), Inference(nms_iou=0.9, halve_from=halve_from), DEVICE)([tile])
    assert sorted(np.ptp(found.corners[..., 0], axis=1)) == pytest.approx([2] * 4 + sides)
    assert found.corners.mean((0, 1)) == pytest.approx([61, 7])


def starry_scenes(folder, seed, count=9):
    """Scenes of one tile and of many, of which one is all nodata."""
    rng, scenes = np.random.default_rng(seed), {}
    for k in rng.permutation(count):
        shape = rng.integers(20, rng.choice([60, 300]), 2)
        stars = np.zeros(shape, np.uint8)
        stars[::5, ::5] = rng.integers(1, 256, stars[::5, ::5].shape) * bool(k)
        Image.fromarray(stars).save(folder / f"{k}.png")
        scenes[f"s{k}"] = Scene(folder / f"{k}.png")
    return scenes


def scene_member(tiling, pixels_per_batch=1000, **settings):
    member = Member(BrightPixels(), ("star",), Inference(**settings), DEVICE)
    member.predictor.pixels_per_batch = pixels_per_batch
    return SceneMember(member, tiling, Merging())


@pytest.mark.parametrize(("seed", "batch"), [(0, 100), (1, 1000), (2, 10_000), (3, 1 << 20)])
def test_scenes_give_what_their_stored_tiles_give_however_they_are_grouped(seed, batch, tmp_path):
    scenes = starry_scenes(tmp_path, seed)
    members = [scene_member(TILINGS[k % 2], batch, score_floor=0.5 + k / 10) for k in range(3)]
    groups = list(detect_scenes(scenes, members, Radiometry()))
    assert [name for first, *_ in groups for name in first.scenes] == list(scenes)
    for (member, tiling, merging), parts in zip(members, zip(*groups, strict=True), strict=True):
        write_tiles(scenes, tiling, Radiometry(), tmp_path / "t.parquet")
        store = TileStore(tmp_path / "t.parquet")
        stored = merge_stored(member.detect_stored(store, np.arange(len(store))), store, merging)
        assert rows_of(concatenate(parts)) == rows_of(stored) != []


def test_members_that_tile_alike_share_the_reading(tmp_path, monkeypatch):
    scenes, read, cut = starry_scenes(tmp_path, 0), [], streaming.scene_tiles
    monkeypatch.setattr(streaming, "scene_tiles", lambda *how: read.append(how) or cut(*how))
    list(detect_scenes(scenes, [scene_member(TILINGS[0]) for _ in range(3)], Radiometry()))
    assert len(read) == len(scenes)


def test_a_scenes_capped_tiles_are_reported_once(tmp_path, caplog):
    Image.fromarray(np.full((400, 400), 200, np.uint8)).save(tmp_path / "s.png")
    member = scene_member(TILINGS[0], max_detections=3)
    list(detect_scenes({"s": Scene(tmp_path / "s.png")}, [member], Radiometry()))
    assert [message[:20] for message in caplog.messages] == ["64 tiles reached the"]


def test_a_broken_scene_spares_the_group_before_it_and_leaves_no_thread(tmp_path):
    scenes, threads = starry_scenes(tmp_path, 0), threading.active_count()
    broken = scenes[list(scenes)[-1]].path
    broken.write_bytes(broken.read_bytes()[:-30])
    members, done = [scene_member(TILINGS[0], 1)], []
    with pytest.raises(InputError, match=f"{broken.name}: unreadable"):
        done.extend(detect_scenes(scenes, members, Radiometry()))
    assert len(done) == len(scenes) - 1
    next(detect_scenes(scenes, members, Radiometry()))  # and is then abandoned
    assert threading.active_count() == threads


@pytest.mark.parametrize("compress", [None, "deflate", "lzw", "jpeg"])
def test_a_geotiff_read_by_several_threads_is_the_same_or_refused(compress, tmp_path):
    pixels = np.random.default_rng(0).integers(1, 256, (600, 1100, 3), np.uint8)
    file = write_raster(tmp_path / "s.tif", pixels, compress=compress, tiled=True)

    def read(threads):
        stream = streaming.TileStream({"s": Scene(file)}, [Tiling()], Radiometry(), 1, threads)
        return [x for _, portions in stream for _, tiles in portions for _, x in tiles]

    np.testing.assert_array_equal(read(4), read(1))
    file.write_bytes(file.read_bytes()[:-1000])
    with pytest.raises(InputError, match="unreadable"):
        read(4)


def test_reading_stays_one_item_ahead():
    made = []
    for k in streaming.one_ahead(made.append(k) or k for k in range(50)):
        assert k + 1 <= len(made) <= k + 2
    assert k == 49
