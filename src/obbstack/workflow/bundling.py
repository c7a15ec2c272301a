"""The folder that holds all that `obbstack predict` needs."""

import shutil
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from obbstack import jobs
from obbstack.ensemble.cutoffs import fit_cutoffs
from obbstack.ensemble.model import Model
from obbstack.files import read_json, replacing, write_json
from obbstack.names import BUNDLE_VERSION
from obbstack.progress import log
from obbstack.settings import Inference, Merging, Tiling
from obbstack.table import Boxes
from obbstack.workflow.fusing import fit_or_fall_back
from obbstack.workflow.plan import Plan


def write_bundle(
    plan: Plan,
    model: Model,
    labels: Boxes,
    members: Mapping[str, Boxes],
    weights: Mapping[str, Path],
    output: Path,
) -> None:
    trained = {name: members[name] for name in plan.trained}
    if not set(model.members) <= set(trained):
        log.info(
            "imported members cannot run on new scenes, so the bundle's model is fitted without them"
        )
        model = fit_or_fall_back(labels, trained, plan.ensemble)
    fused = jobs.fuse(trained, model, tiles="keep")
    for name, file in weights.items():
        with replacing(output.with_name(f"{name}.safetensors")) as temporary:
            shutil.copyfile(file, temporary)
    settings: dict[str, dict[str, Any]] = {
        name: {
            group.__name__.lower(): vars(member.group(group))
            for group in (Tiling, Inference, Merging)
        }
        for name, member in plan.trained.items()
    }
    for name, own in settings.items():
        files = [output.parent.parent / file for file in plan.alignment_file(name)]
        own["alignment"] = read_json(files[0]) if files else None
    content = {
        "format": "obbstack-bundle",
        "version": BUNDLE_VERSION,
        "resolution": plan.resolution,
    }
    content |= {
        "radiometry": asdict(plan.data.radiometry),
        "members": settings,
        "model": model.to_json(),
    }
    write_json(
        output,
        content
        | {"cutoffs": fit_cutoffs(labels, fused, plan.ensemble.precision, plan.ensemble.recall)},
    )
