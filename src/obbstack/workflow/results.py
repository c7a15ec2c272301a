"""A run's results table."""

from pathlib import Path
from typing import Any

from obbstack import jobs
from obbstack.ensemble.analyses import analyse, leak_warnings
from obbstack.ensemble.comparison import losses_without, tabulate
from obbstack.ensemble.pool import make_pool
from obbstack.ensemble.selection import member_scores
from obbstack.errors import InputError
from obbstack.files import read_json
from obbstack.report.published import paper_table
from obbstack.workflow.fusing import fused_rows, load_labels, load_members, load_model
from obbstack.workflow.plan import Plan, read_scores


def score_run(plan: Plan, files: Any) -> dict[str, Any]:
    model, val = load_model(files.model), load_members(files.val)
    val_labels = load_labels(files.val_labels, plan.data.classes)
    if files.test_labels:
        labels, split = load_labels(files.test_labels, plan.data.classes), "test"
        result = tabulate(labels, load_members(files.test), fused_rows(plan, files), model.method)
        pool = make_pool(val, val_labels.scenes, val_labels.classes)
        result.analyses = analyse(pool, val_labels)
        result.warnings = leak_warnings(member_scores(pool, val_labels))
        result.method = "wbf" if model.method == "member" else model.method
        result.without = losses_without(pool, val_labels, result.method)
    else:
        try:
            result, split = jobs.compare(val_labels, val, tiles="keep"), "val, out of fold"
        except InputError:  # too few scenes for folds; the members can still be scored
            result, split = tabulate(val_labels, val, {}, model.method), "val"
    scored = result.to_json() | {
        "split": split,
        "ensemble": model.method,
        "selection": model.selection,
    }
    if plan.paper is None:
        return scored
    speeds = {
        name: read_json(Path(file)) for name, file in zip(plan.timed, files.speeds, strict=True)
    }
    return scored | {"paper": paper_table(plan.paper, scored, read_scores(plan.paper), speeds)}
