"""The report's figures."""

import base64
import io
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from obbstack.evaluation.intervals import reliability
from obbstack.evaluation.matching import HIT, IGNORED, Matches
from obbstack.files import replacing
from obbstack.table import Boxes

COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#8c6d31", "#7b68ee", "#999999")
FUSED = "#d7191c"
MOST_PANELS = 20
_STYLE: Any = {
    "font.size": 9,
    "text.parse_math": False,  # a name with dollar signs stays text
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "pdf.fonttype": 42,
    "svg.fonttype": "none",
    "svg.hashsalt": "obbstack",
}


def palette(members: Sequence[str], fused: str) -> dict[str, str]:
    return {name: COLOURS[k % len(COLOURS)] for k, name in enumerate(members)} | {fused: FUSED}


class Figures:
    """Draws figures for the page, and saves each as a PDF in ``folder``."""

    def __init__(self, folder: Path, colours: Mapping[str, str]) -> None:
        self.folder, self.colours = folder, colours
        self.drawn: dict[str, str] = {}

    @contextmanager
    def _panels(
        self, name: str, count: int, size: tuple[float, float], legend: Sequence[str] = ()
    ) -> Iterator[list[Any]]:
        columns = min(count, 4)
        rows, legend_rows = math.ceil(count / columns), math.ceil(len(legend) / (columns + 1))
        with matplotlib.rc_context(_STYLE):
            figure = Figure(
                (size[0] * columns, size[1] * rows + 0.22 * legend_rows), layout="constrained"
            )
            yield [figure.add_subplot(rows, columns, k + 1) for k in range(count)]
            if legend:
                marks = [Line2D([], [], color=self.colours[each]) for each in legend]
                figure.legend(marks, legend, loc="outside lower center", ncols=columns + 1)
            figure.savefig(image := io.BytesIO(), format="svg", metadata={"Date": None})
            figure.set_layout_engine("none")  # it is laid out now
            with replacing(self.folder / f"{name}.pdf") as temporary:
                figure.savefig(temporary, metadata={"CreationDate": None})
        self.drawn[name] = (
            "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()
        )

    def precision_recall(self, labels: Boxes, matches: Mapping[str, Matches]) -> None:
        objects = np.bincount(labels.label[~labels.difficult], minlength=len(labels.classes))
        shown = np.sort(
            np.argsort(-objects, kind="stable")[: min(MOST_PANELS, np.count_nonzero(objects))]
        )
        size, levels = (5.0, 3.4) if len(shown) == 1 else (2.6, 2.4), np.linspace(0, 1, 201)
        with self._panels("precision-recall", len(shown), size, list(matches)) as panels:
            for panel, k in zip(panels, shown, strict=True):
                for name, each in matches.items():
                    outcome = each.outcome[slice(*each.class_starts[k : k + 2]), 0]
                    hits = (outcome[outcome != IGNORED] == HIT).cumsum()
                    envelope = np.maximum.accumulate((hits / np.arange(1, len(hits) + 1))[::-1])[
                        ::-1
                    ]
                    curve = np.append(envelope, 0)[np.searchsorted(hits / objects[k], levels)]
                    panel.plot(
                        levels,
                        curve,
                        color=self.colours[name],
                        linewidth=1.8 if self.colours[name] == FUSED else 1,
                    )
                panel.set(
                    title=f"{labels.classes[k]} ({objects[k]})",
                    xlabel="recall",
                    ylabel="precision",
                    ylim=(0, 1.03),
                )

    def reliability(self, members: Mapping[str, Any], fused: str, matches: Matches) -> None:
        judged = matches.outcome[:, 0] != IGNORED
        own = reliability(matches.score[judged], (matches.outcome[judged, 0] == HIT).astype(float))
        curves = {
            name: each["reliability"] for name, each in members.items() if "reliability" in each
        }
        curves = {fused: {"after": own}} | curves
        with self._panels("reliability", 2, (3.6, 3.2), list(curves)) as panels:
            for panel, when in zip(panels, ("before", "after"), strict=True):
                panel.plot([0, 1], [0, 1], color="#bbbbbb", linestyle=":")
                for name, curve in (
                    (name, both[when]) for name, both in curves.items() if when in both
                ):
                    enough = np.array(curve["count"]) >= 5
                    points = (np.array(curve[key])[enough] for key in ("score", "hits"))
                    panel.plot(
                        *points, color=self.colours[name], marker="o", markersize=3, linewidth=1
                    )
                panel.set(title=f"{when} calibration", xlabel="score", ylabel="share that hit")

    def matrix(
        self,
        name: str,
        values: Any,
        shade: Any,
        names: Sequence[str],
        axes: tuple[str, str] = ("", ""),
    ) -> None:
        side = max(2.8, 1.8 + 0.36 * len(names))
        with self._panels(name, 1, (side + 0.4, side)) as (panel,):
            panel.pcolormesh(shade, cmap="Blues", vmin=0, vmax=1)
            for (row, column), text in np.ndenumerate(values):
                if text:
                    colour = "white" if shade[row][column] > 0.6 else "black"
                    panel.text(
                        column + 0.5,
                        row + 0.5,
                        text,
                        ha="center",
                        va="center",
                        color=colour,
                        size=8,
                    )
            ticks = np.arange(len(names)) + 0.5
            panel.set_xticks(ticks, names, rotation=45, ha="right")
            panel.set_yticks(ticks, names)
            panel.set(xlabel=axes[0], ylabel=axes[1], ylim=(len(names), 0))

    def training(self, records: Mapping[str, Any]) -> None:
        with self._panels("training", 2, (3.8, 2.8), list(records)) as panels:
            for panel, key, title in zip(
                panels, ("loss", "seconds"), ("loss", "seconds a step"), strict=True
            ):
                for name, record in records.items():
                    history = record["history"][:: len(record["history"]) // 500 + 1]
                    panel.plot(
                        [row["step"] for row in history],
                        [row[key] for row in history],
                        color=self.colours[name],
                        linewidth=1,
                    )
                panel.set(xlabel="step", ylabel=title, ylim=(0, None))
