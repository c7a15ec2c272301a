"""The members' benchmark must work when a GPU's time depends on it. Nothing here judges a speed."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import corners, random_boxes

from obbstack.settings import Inference
from obbstack.training.found import Found, suppressed

SCRIPT = Path(__file__).parent.parent / "benchmarks/members.py"
BRIEF = ["--size=small", "--tile=96", "--no-compile"]
BRIEF += ["--seconds=0", "--turns=1"]  # the least work, however fast the machine is
NOT_WITH_TORCH_OR_TIMM = ["numba", "pyarrow", "shapely", "rasterio", "pydantic", "pandas"]


def rows(*options, **environment):
    command = [sys.executable, SCRIPT, *BRIEF, "--json", *options]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.slow
def test_both_modes_are_timed_whole_alone_and_from_files():
    found = rows("--models=rtmdet", "--fed")
    assert [row["mode"] for row in found] == ["train", "infer"]
    for row in found:
        for part in ("", "dense_", "fed_"):
            assert row[f"{part}images_per_s"] > 0, (row["mode"], part)


def test_it_needs_only_torch_timm_and_numpy(tmp_path):
    hide = f"import sys; sys.modules.update(dict.fromkeys({NOT_WITH_TORCH_OR_TIMM}))"
    (tmp_path / "sitecustomize.py").write_text(hide)
    (row,) = rows("--models=bbavectors", "--modes=infer", "--tile=512", PYTHONPATH=str(tmp_path))
    assert row["boxes_per_image"] > 0
    assert row["numba"] is False


@pytest.mark.parametrize("seed", range(12))
def test_the_nms_that_needs_no_numba_gives_the_products_result(seed, monkeypatch):
    monkeypatch.syspath_prepend(SCRIPT.parent)
    import bare_nms

    rng, count = np.random.default_rng(seed), (0, 1, 400, 400)[min(seed, 3)]
    boxes = corners(*random_boxes(rng, count + 1))[:count]
    found = Found(*rng.integers(0, 2, (2, count)), np.sort(rng.random(count))[::-1], boxes)
    settings = Inference(nms_iou=rng.uniform(0.05, 0.6), box_voting=seed % 2)
    ours, products = bare_nms.suppressed(found, settings), suppressed(found, settings)
    np.testing.assert_array_equal(ours[:3], products[:3])
    apart = np.linalg.norm(ours.corners[:, :, None] - products.corners[:, None], axis=-1)
    assert (apart.min(1) < 1e-9).all()  # the corners may start anywhere
