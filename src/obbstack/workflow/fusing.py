"""Loading a run's tables, and fitting in a way that always lets the run finish."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from obbstack import jobs
from obbstack.config import Ensemble
from obbstack.ensemble.model import Model
from obbstack.ensemble.pool import make_pool
from obbstack.ensemble.selection import fit_unlearned
from obbstack.ensemble.targets import TooFewHits
from obbstack.files import read_json
from obbstack.formats import parquet
from obbstack.progress import log
from obbstack.table import Boxes
from obbstack.workflow.plan import Plan


def load_members(files: Sequence[str]) -> dict[str, Boxes]:
    return {Path(file).parent.name: parquet.load(file) for file in files}


def load_labels(files: Sequence[str], classes: Sequence[str]) -> Boxes:
    return parquet.load(files[0]).recode(classes=classes)


def load_model(file: str) -> Model:
    return Model.from_json(read_json(Path(file)), file)


def fit_or_fall_back(labels: Boxes, members: dict[str, Boxes], settings: Ensemble) -> Model:
    weights = {name: weight for name, weight in settings.weights.items() if name in members}
    try:
        model = jobs.fit(
            labels, members, settings.method, iou=settings.iou, weights=weights, tiles="keep"
        )
    except TooFewHits as error:
        model = fit_unlearned(
            make_pool(members, labels.scenes, labels.classes), labels, f"on val {error}"
        )
    if model.selection:
        log.info("%s", model.selection["verdict"])
    return model


def fused_rows(plan: Plan, files: Any) -> dict[str, Boxes]:
    """Return the test detections of the baselines and of the run's ensemble."""
    labels = load_labels(files.val_labels, plan.data.classes)
    val = load_members(files.val)
    test = load_members(files.test)
    models = {
        name: fit_or_fall_back(labels, val, Ensemble.model_validate({"method": name}))
        for name in plan.baselines
    }
    return {name: jobs.fuse(test, model, tiles="keep") for name, model in models.items()} | {
        "ensemble": parquet.load(files.fused)
    }
