"""The members' benchmark must work when a GPU's time depends on it. Nothing here judges a speed."""

import json
import os
import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parent.parent / "benchmarks/members.py"
BRIEF = ["--models=bbavectors", "--size=small", "--tile=96", "--seconds=0.01", "--no-compile"]
NOT_WITH_TORCH_OR_TIMM = ["numba", "pyarrow", "shapely", "rasterio", "pydantic", "pandas"]


def rows(*options, **environment):
    command = [sys.executable, SCRIPT, *BRIEF, "--json", *options]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_both_modes_are_timed_whole_alone_and_from_files():
    found = rows("--fed")
    assert [row["mode"] for row in found] == ["train", "infer"]
    for row in found:
        assert all(row[f"{part}images_per_s"] > 0 for part in ("", "dense_", "fed_"))


def test_it_needs_only_torch_timm_and_numpy(tmp_path):
    hide = f"import sys; sys.modules.update(dict.fromkeys({NOT_WITH_TORCH_OR_TIMM}))"
    (tmp_path / "sitecustomize.py").write_text(hide)
    (row,) = rows("--modes=infer", "--tile=512", PYTHONPATH=str(tmp_path))
    assert row["boxes_per_image"] > 0
    assert row["numba"] is False
