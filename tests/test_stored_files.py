"""Files that earlier releases wrote must open whole. Add a folder for each new format version."""

import json

import numpy as np
import pytest
import torch
from runs import REPOSITORY
from support import rows_of

from obbstack import InputError, jobs
from obbstack.demo import draw_scene
from obbstack.ensemble.model import Model
from obbstack.formats import parquet
from obbstack.prediction import Bundle
from obbstack.presets import architecture
from obbstack.training.weights import build
from obbstack.workflow.digests import digest

VERSIONS = sorted((REPOSITORY / "tests/stored").iterdir())


def assert_same(found, expected, tolerance):
    found, expected = rows_of(found), rows_of(expected)
    assert [row[:2] for row in found] == [row[:2] for row in expected] != []
    np.testing.assert_allclose(
        [row[2:] for row in found], [row[2:] for row in expected], atol=tolerance
    )


@pytest.mark.parametrize("folder", VERSIONS, ids=lambda path: path.name)
def test_stored_detections_and_models_give_their_stored_result(folder):
    members = {name: parquet.load(folder / f"{name}.parquet") for name in "ab"}
    assert (members["a"].listed, members["a"].scenes[-1], members["a"].trained_on) == (
        True,
        "unused",
        {"t"},
    )
    for method in ("obbstacking", "calibrated-nms", "context"):
        model = Model.from_json(json.loads((folder / f"{method}.json").read_text()), method)
        assert_same(jobs.fuse(members, model), parquet.load(folder / f"{method}.parquet"), 1e-5)


@pytest.mark.parametrize("folder", VERSIONS, ids=lambda path: path.name)
def test_a_stored_bundle_predicts_its_stored_result(folder, tmp_path, monkeypatch):
    monkeypatch.setattr("obbstack.training.devices.has_bfloat16", lambda _: False)
    draw_scene(np.random.default_rng(0), 64)[0].save(tmp_path / "s.png")
    found = Bundle(folder / "bundle", torch.device("cpu")).predict(
        {"s": tmp_path / "s.png"}, everything=True
    )
    assert_same(found, parquet.load(folder / "predicted.parquet"), 1e-3)


def test_kept_scenes_are_reused_unless_they_changed_or_are_no_longer_wanted(tmp_path, monkeypatch):
    images = {name: tmp_path / f"{name}.png" for name in "abcd"}
    for seed, file in enumerate(images.values()):
        draw_scene(np.random.default_rng(seed), 64)[0].save(file)
    bundle, kept = Bundle(VERSIONS[-1] / "bundle", torch.device("cpu")), tmp_path / "kept"
    bundle.predict({name: images[name] for name in "abc"}, True, kept)
    (kept / ".partial-1-killed.parquet").write_text("PAR1")
    draw_scene(np.random.default_rng(9), 64)[0].save(images["b"])
    del images["a"]
    fresh, asked, fused = bundle.predict(images, True), [], bundle._fused
    monkeypatch.setattr(bundle, "_fused", lambda some: asked.append(list(some)) or fused(some))
    for _ in range(2):
        found = bundle.predict(images, True, kept)
        assert_same(found, fresh, 1e-3)
        assert found.scenes == ("b", "c", "d")
    assert asked == [["b", "d"], []]


@pytest.mark.parametrize("folder", VERSIONS, ids=lambda path: path.name)
def test_the_built_in_networks_keep_their_stored_names_and_shapes(folder):
    """Real weights are too large to keep here, so a digest of each network's layout stands in."""
    for about in json.loads((folder / "networks.json").read_text()):
        assert layout_digest(about) == about["layout"], about["model"]


def layout_digest(about):
    network = build(about["model"], architecture(about["model"]).network(**about["network"]), 2)
    return digest({name: list(value.shape) for name, value in network.state_dict().items()})


def test_a_newer_format_is_refused_by_name():
    content = json.loads((VERSIONS[0] / "obbstacking.json").read_text()) | {"version": 99}
    with pytest.raises(InputError, match="newer obbstack"):
        Model.from_json(content, "model.json")
