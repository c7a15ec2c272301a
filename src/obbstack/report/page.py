"""The report: one page that needs no network."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from obbstack.ensemble.comparison import Comparison
from obbstack.evaluation.diagnosis import SIZES, diagnose
from obbstack.files import write_text
from obbstack.imagery.radiometry import measure_radiometry
from obbstack.imagery.scenes import Scene
from obbstack.report import tables
from obbstack.report.figures import Figures, palette
from obbstack.report.views import LABELS, Imagery, busy_scenes, worst_errors
from obbstack.settings import Radiometry
from obbstack.table import Boxes


def _matrices(
    figures: Figures, result: Mapping[str, Any], confusion: Any, classes: tuple[str, ...]
) -> None:
    shares = confusion / np.maximum(confusion.sum(1, keepdims=True), 1)
    figures.matrix(
        "confusion",
        np.where(confusion, confusion.astype(str), ""),
        shares,
        [*classes, "(none)"],
        ("detected as", "labelled as"),
    )
    if len(members := result["analyses"].get("members", {})) > 1:
        values = result["analyses"]["correlation"]["all"]
        texts = [[tables.number(value) for value in row] for row in values]
        figures.matrix(
            "correlation", np.array(texts), np.nan_to_num(np.array(values, float)), list(members)
        )


def write_report(
    result: Mapping[str, Any],
    labels: Boxes,
    members: Mapping[str, Boxes],
    fused: tuple[str, Boxes],
    imagery: Imagery,
    page: Path,
    figure_folder: Path,
    run: Mapping[str, Any] | None = None,
) -> None:
    """Write the page for a comparison's JSON form, with the errors of the ``fused`` row."""
    name, run = fused[0], run or {}
    found = {row: diagnose(labels, boxes) for row, boxes in {**members, name: fused[1]}.items()}
    sure = {row: each.boxes.take(each.sure) for row, each in found.items()}
    figures = Figures(figure_folder, palette(list(members), name))
    figures.precision_recall(labels, {row: each.matches for row, each in found.items()})
    figures.reliability(result["analyses"].get("members", {}), name, found[name].matches)
    _matrices(figures, result, found[name].confusion(), labels.classes)
    if run.get("training"):
        figures.training(run["training"])
    errors = [["Error", "Count", "AP50 lost", *SIZES]] + [
        [kind, str(cost["count"]), *(tables.percent(cost[size]) for size in ("all", *SIZES))]
        for kind, cost in found[name].costs().items()
    ]
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("obbstack.report", "."), autoescape=True, trim_blocks=True
    )
    html = environment.get_template("page.html").render(
        result=result,
        run=run,
        fused=name,
        objects=int((~labels.difficult).sum()),
        colours={**figures.colours, LABELS: "#19e619"},
        figures=figures.drawn,
        main=tables.main_table(result),
        classes=tables.class_table(result),
        weights=tables.member_table(result, run.get("training")) if result["analyses"] else None,
        redundancy=tables.redundancy_lines(result) if result["analyses"] else [],
        errors=errors,
        threshold=found[name].threshold,
        crops=worst_errors(
            found[name],
            name,
            {row: found[row].boxes for row in members},
            {row: sure[row] for row in members},
            imagery,
        ),
        scenes=busy_scenes(labels, sure, imagery),
    )
    write_text(page, html)


def report_comparison(comparison: Comparison, images: Mapping[str, Path], page: Path) -> None:
    assert comparison.labels is not None
    result, detections = comparison.to_json() | {"split": "five folds"}, comparison.detections
    members = {
        row["name"]: detections[row["name"]] for row in comparison.rows if row["kind"] == "member"
    }
    # Blocks that stand in for scenes are named SCENE@NUMBER.
    paths = {
        name: images.get(name) or images.get(name.rpartition("@")[0])
        for name in comparison.labels.scenes
    }
    scenes = {name: Scene(path) for name, path in paths.items() if path}
    radiometry = (
        measure_radiometry([scene.path for scene in scenes.values()]) if scenes else Radiometry()
    )
    folder = page.with_name(f"{page.stem}-figures")
    write_report(
        result,
        comparison.labels,
        members,
        ("auto", detections["auto"]),
        Imagery(scenes, radiometry),
        page,
        folder,
    )
