"""A paper's table, with our figures beside the published ones."""

from collections.abc import Mapping
from typing import Any

from obbstack.config import Paper
from obbstack.report.tables import number


def paper_table(
    paper: Paper,
    result: Mapping[str, Any],
    scores: Mapping[str, float],
    speeds: Mapping[str, float],
) -> dict[str, Any]:
    """``scores`` are the test server's, and ``speeds`` tiles a second, both by row."""
    rows = {row["name"]: row for row in result["rows"]}
    rows.setdefault("ensemble", rows.get(result["ensemble"], {}))
    members = result["analyses"].get("members", {})

    def ours(name: str, column: str) -> str:
        if column == "fps":
            return number(speeds.get(name))
        if column in ("w", "p", "g"):
            return number(members.get(name, {}).get(column))
        if column == "ap50" and name in scores:
            return number(scores[name])
        if not rows.get(name):
            return "-"
        mark = " (val)" if result["split"] != "test" and column == "ap50" else ""
        return number(100 * rows[name]["mean"]["ap50"][paper.variant]) + mark

    titles = {"ap50": "AP50", "val_ap50": "val AP50", "fps": "FPS"}
    columns = list(
        dict.fromkeys(column for published in paper.rows.values() for column in published)
    )
    table = [
        [
            "",
            *(
                f"{titles.get(column, column)}, {whose}"
                for column in columns
                for whose in ("paper", "ours")
            ),
        ]
    ]
    for name, published in paper.rows.items():
        table.append(
            [
                name,
                *(
                    cell
                    for column in columns
                    for cell in (number(published.get(column)), ours(name, column))
                ),
            ]
        )
    note = "Figures marked (val) are held-out val scores, which do not compare with the paper's test scores."
    return {
        "title": paper.title,
        "table": table,
        "note": note if any("(val)" in cell for row in table for cell in row) else "",
    }
