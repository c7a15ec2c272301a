"""Gathering what a run's report shows."""

from pathlib import Path
from typing import Any

import yaml

from obbstack import jobs
from obbstack.files import read_json
from obbstack.formats import parquet
from obbstack.report.page import write_report
from obbstack.report.views import Imagery
from obbstack.workflow.fusing import load_labels, load_members, load_model
from obbstack.workflow.inventory import scenes_of
from obbstack.workflow.plan import Plan


def _stages(plan: Plan) -> list[list[str]]:
    """The DAG's levels, from first to last."""
    trained = plan.trained
    stages = [
        ["index"],
        sorted({f"tile at {own.settings['tile']} px" for own in trained.values()}),
        [f"train {name}" for name in trained],
        [f"detect {name}" for name in trained],
        [*(f"merge {name}" for name in trained), *(f"import {name}" for name in plan.imported)],
        ["fit on val"],
        ["fuse test", *["bundle"] * bool(trained)],
        ["evaluate"],
    ]
    return [stage for stage in stages if stage]


def report_run(plan: Plan, files: Any, page: Path) -> None:
    out, split = page.parent, "test" if files.test_labels else "val"
    labels = load_labels(files.test_labels or files.val_labels, plan.data.classes)
    members = load_members(files.test if split == "test" else files.val)
    if split == "test":
        fused = "ensemble", parquet.load(files.fused)
    else:
        fused = (
            "ensemble, on its fitting scenes",
            jobs.fuse(members, load_model(files.model), tiles="keep"),
        )
    scenes = scenes_of(plan.data, split)
    imagery = Imagery(
        {name: scene for name, scene in scenes.items() if scene.has_image},
        plan.data.radiometry,
    )
    training = {
        name: read_json((out / plan.weights_file(name)).with_name("training.json"))
        for name in plan.trained
    }
    provenance = read_json(out / "run.json") if (out / "run.json").exists() else {}
    provenance["hardware"] = {name: record["hardware"] for name, record in training.items()}
    run = {
        "training": training,
        "stages": _stages(plan),
        "provenance": yaml.safe_dump(provenance, sort_keys=False, allow_unicode=True),
    }
    write_report(
        read_json(Path(files.results)), labels, members, fused, imagery, page, out / "figures", run
    )
