"""Evaluations and comparisons as text, CSV and LaTeX. Figures are in percent, but in CSV."""

import csv
import io
import re
from collections.abc import Mapping, Sequence
from typing import Any

from obbstack.errors import counted, some
from obbstack.names import as_text

TITLES = {"ap50": "AP50", "ap75": "AP75", "ap50_95": "AP50:95"}
Table = list[list[str]]
Result = Mapping[str, Any]  # the JSON form


def percent(value: float, sign: str = "") -> str:
    return f"{100 * value:{sign}z.1f}"


def number(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}"


def aligned(table: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip()
        for row in table
    )


def evaluation_text(result: Result) -> str:
    def row(name: str, objects: int, ap: Result) -> list[str]:
        return [
            name,
            str(objects),
            *(percent(ap[key][variant]) for variant in ("area", "voc07") for key in TITLES),
        ]

    table = [
        ["", "", "area", "", "", "11-point", "", ""],
        ["class", "objects", *TITLES.values(), *TITLES.values()],
    ]
    table += [row(name, result["objects"][name], ap) for name, ap in result["classes"].items()]
    lines = [aligned([*table, row("mean", sum(result["objects"].values()), result["mean"])])]
    if result["classes_without_labels"]:
        lines.append(f"Left out, having no labels: {some(result['classes_without_labels'], 10)}.")
    return "\n".join(lines)


def main_table(result: Result) -> Table:
    def gain(row: Result, key: str) -> str:
        low, high = (percent(end, "+") for end in row["gain_interval"][key])
        return (
            "" if row["kind"] == "member" else f"{percent(row['gain'][key], '+')} [{low}, {high}]"
        )

    return [["", *TITLES.values(), "AP50 11-pt", "AP50 gain", "AP50:95 gain", "Calib. error"]] + [
        [
            row["name"],
            *(percent(row["mean"][key]["area"]) for key in TITLES),
            percent(row["mean"]["ap50"]["voc07"]),
        ]
        + [gain(row, "ap50"), gain(row, "ap50_95"), percent(row["calibration_error"])]
        for row in result["rows"]
    ]


def class_table(result: Result) -> Table:
    classes = list(result["rows"][0]["classes"])
    return [["AP50", *classes]] + [
        [row["name"], *(percent(row["classes"][name]["ap50"]["area"]) for name in classes)]
        for row in result["rows"]
    ]


def member_table(result: Result, training: Result | None = None) -> Table:
    table = [
        [
            "",
            "Temperature",
            "Log loss",
            "Calibrated",
            "w",
            "p",
            "g",
            "AP50 lost without",
            "AP50:95 lost without",
        ]
    ]
    for name, own in result["analyses"]["members"].items():
        loss, lost = own.get("log_loss", {}), result["without"].get(name)
        values = [
            own["temperature"],
            loss.get("before"),
            loss.get("after"),
            own["w"],
            own["p"],
            own["g"],
        ]
        table.append(
            [
                name,
                *map(number, values),
                *(percent(lost[key], "+") if lost else "-" for key in ("ap50", "ap50_95")),
            ]
        )
    if training:
        for row in table:
            seconds = training.get(row[0], {}).get("seconds")
            row.append("Minutes to train" if row is table[0] else number(seconds and seconds / 60))
    return table


def correlation_table(result: Result) -> Table:
    names, both = list(result["analyses"]["members"]), result["analyses"]["correlation"]
    return [["", *(str(k + 1) for k in range(len(names)))]] + [
        [
            f"{a + 1} {name}",
            *(number(both["all" if b >= a else "both_present"][a][b]) for b in range(len(names))),
        ]
        for a, name in enumerate(names)
    ]


def redundancy_lines(result: Result) -> list[str]:
    return [
        f"Near-copies {', '.join(family['members'])} weigh {family['together']:.2f} together, and "
        f"{', '.join(map(number, family['alone'].values()))} "
        f"when each stands in for the rest (r = {number(family['r'])})."
        for family in result["analyses"]["redundancy"]
    ]


def _legend(result: Result) -> str:
    return f"AP by area; gains over {result['best_member']}, with 95% intervals."


def comparison_text(result: Result, heading: str) -> str:
    parts = [
        result["verdict"],
        f"{heading} {_legend(result)}\n" + aligned(main_table(result)),
    ]
    if len(result["rows"][0]["classes"]) > 1:
        parts.append(aligned(list(zip(*class_table(result), strict=True))))
    if result["analyses"]:
        parts.append(
            f"OBBStacking's weights w = p * g, and what {result['method']} loses without each member.\n"
            + aligned(member_table(result))
        )
        if len(result["analyses"]["members"]) > 1:
            parts.append(
                "Score correlation: over all clusters above the diagonal, where both vote below it.\n"
                + aligned(correlation_table(result))
            )
        parts += redundancy_lines(result)
    return "\n\n".join([*parts, *(f"Warning: {warning}" for warning in result["warnings"])])


def run_text(result: Result) -> str:
    choice = (result["selection"] or {}).get("verdict")
    heading = (
        f"Scored on {result['split']}, {counted(result['scenes'], 'scene')}. {_legend(result)}"
    )
    lines = [
        heading,
        aligned(main_table(result)),
        f"On val: {choice}" if choice else f"The ensemble is {result['ensemble']}.",
    ]
    if paper := result.get("paper"):
        lines += ["", paper["title"], aligned(paper["table"]), *filter(None, [paper["note"]])]
    return "\n".join([*lines, *(f"Warning: {warning}" for warning in result["warnings"])])


def model_text(model: Result) -> str:
    selection, parameters = model["selection"] or {}, model["parameters"]
    lines = [
        selection.get("verdict", f"Fitted {model['method']} to {', '.join(model['members'])}.")
    ]
    if rows := selection.get("out_of_fold"):
        table = [
            [name, percent(row["ap50"]), percent(row["ap50_95"])] for name, row in rows.items()
        ]
        lines.append(aligned([["out of fold", "AP50", "AP50:95"], *table]))
    if model["method"] == "obbstacking":
        weights = {**parameters["weights"], "(bias)": parameters["bias"]}
        lines.append(
            aligned([["member", "weight"], *([name, f"{w:.4f}"] for name, w in weights.items())])
        )
    return "\n".join(lines)


def comparison_csv(result: Result) -> str:
    """A row for each member or method and class, as fractions. The class is empty for the mean."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    spans = [
        f"{key}_{part}"
        for key in TITLES
        for part in ("low", "high", "gain", "gain_low", "gain_high", "lost_without")
    ]
    writer.writerow(
        [
            "name",
            "kind",
            "class",
            *(f"{key}_{v}" for v in ("area", "voc07") for key in TITLES),
            "calibration_error",
            *spans,
        ]
    )
    for row in result["rows"]:
        lost = result["without"].get(row["name"], {}) if row["kind"] == "member" else {}
        overall = [row["calibration_error"]]
        for key in TITLES:
            overall += [
                *row["interval"][key],
                row["gain"][key],
                *row["gain_interval"][key],
                lost.get(key, ""),
            ]
        for label, ap in [("", row["mean"]), *row["classes"].items()]:
            figures = [ap[key][variant] for variant in ("area", "voc07") for key in TITLES]
            writer.writerow(
                [
                    as_text(row["name"]),
                    row["kind"],
                    as_text(label),
                    *figures,
                    *([""] * len(overall) if label else overall),
                ]
            )
    return text.getvalue()


def _latex(table: Table) -> str:
    words = {
        "\\": "textbackslash",
        "~": "textasciitilde",
        "^": "textasciicircum",
        "<": "textless",
        ">": "textgreater",
    }

    def escaped(cell: str) -> str:
        cell = re.sub(
            r"[\\~^<>&%$#_{}]",
            lambda m: f"\\{words[m[0]]}{{}}" if m[0] in words else f"\\{m[0]}",
            cell,
        )
        return (
            f"{{{cell}}}" if cell.startswith(("[", "*")) else cell
        )  # or it would be an option of \\

    head, *body = (" & ".join(map(escaped, row)) + r" \\" for row in table)
    columns = "l" + "r" * (len(table[0]) - 1)
    return "\n".join(
        [
            f"\\begin{{tabular}}{{{columns}}}",
            r"\hline",
            head,
            r"\hline",
            *body,
            r"\hline",
            r"\end{tabular}",
        ]
    )


def comparison_latex(result: Result) -> str:
    tables = [
        main_table(result),
        class_table(result),
        *([member_table(result)] if result["analyses"] else []),
    ]
    return "\n\n".join(map(_latex, tables)) + "\n"
