"""The commands that work on boxes alone: evaluate, fit, fuse, compare and convert."""

import json
from argparse import Namespace
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

from obbstack import jobs
from obbstack.ensemble.model import Model
from obbstack.errors import InputError, counted, suggest
from obbstack.files import read_json, read_text, write_json
from obbstack.formats.members import in_scene_terms, read_member, with_lists
from obbstack.formats.options import Options
from obbstack.formats.reading import read
from obbstack.formats.sources import find_images, read_scene_list
from obbstack.formats.writing import output_format, spare, write
from obbstack.formats.yolo import parse_names
from obbstack.progress import log
from obbstack.report import tables
from obbstack.table import Boxes


def _pairs(
    flag: str, entries: Sequence[str], members: Sequence[str] | None = None
) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for entry in entries:
        name, equals, value = entry.partition("=")
        if not (name and equals and value):
            raise InputError(f"{flag} takes NAME=VALUE, not '{entry}'")
        if name in pairs:
            raise InputError(f"{flag} names '{name}' twice")
        if members is not None and name not in members:
            raise InputError(f"{flag}: '{name}' is no member. {suggest(name, members)}")
        pairs[name] = value
    return pairs


def _words(text: str) -> list[str]:
    return [word.strip() for word in text.split(",") if word.strip()]


class Inputs:
    """The files that a command names, read with its options."""

    def __init__(self, args: Namespace) -> None:
        self.args = args
        self.paths = {
            name: Path(path).expanduser()
            for name, path in _pairs("--member", getattr(args, "member", [])).items()
        }
        width, _, height = (args.image_size or "").lower().partition("x")
        if args.image_size and not (
            width.isdecimal()
            and (height or width).isdecimal()
            and int(width) * int(height or width)
        ):
            raise InputError(f"--image-size takes WIDTHxHEIGHT, not '{args.image_size}'")
        self.options = Options(
            aliases=_pairs("--alias", args.alias),
            images=find_images(args.images) if args.images else {},
            image_size=(int(width), int(height or width)) if args.image_size else None,
        )
        self.scenes = list(read_scene_list(args.scenes)) if args.scenes else None
        self.narrowing: dict[str, Any] = {
            "scenes": self.scenes,
            "classes": _words(args.classes) if args.classes else None,
            "tiles": "keep" if args.keep_tiles else "auto",
        }

    def options_of(self, member: str | None) -> Options:
        own = _pairs(
            "--names", [entry for entry in self.args.names if "=" in entry], list(self.paths)
        )
        text = own.get(member or "") or next(
            (entry for entry in self.args.names if "=" not in entry), None
        )
        names = None
        if text and text.lower().endswith((".yaml", ".yml", ".txt")):
            names = parse_names(read_text(Path(text)), text)
        elif text:
            names = tuple(_words(text))
        columns = (
            {"class_column": self.args.class_column, "layer": self.args.layer}
            if member is None
            else {}
        )
        return replace(self.options, names=names, **columns)

    def labels(self) -> Boxes:
        return read(self.args.labels, "labels", self.options_of(None))

    def members(self, classes: Sequence[str] = ()) -> dict[str, Boxes]:
        looked, seen = (
            {name: Path(file) for name, file in _pairs(flag, entries, list(self.paths)).items()}
            for flag, entries in (
                ("--looked", self.args.looked),
                ("--trained-on", self.args.trained_on),
            )
        )

        def one(name: str) -> Boxes:
            boxes = read_member(self.paths[name], self.options_of(name), classes)
            return with_lists(boxes, looked.get(name), seen.get(name))

        with ThreadPoolExecutor(2) as pool:
            return dict(zip(self.paths, pool.map(one, self.paths), strict=True))

    def fusing(self) -> dict[str, Any]:
        try:
            weights = {
                name: float(x)
                for name, x in _pairs("--weight", self.args.weight, list(self.paths)).items()
            }
        except InputError:
            raise
        except ValueError as error:
            raise InputError(f"--weight: {error}") from None
        return {"iou": self.args.iou, "weights": weights, **self.narrowing}

    def write(self, boxes: Boxes) -> None:
        write(boxes, self.args.out, replace(self.options, format=self.args.format), self.scenes)
        scenes = counted(len(boxes.scenes), "scene")
        log.info("wrote %s boxes in %s to %s", f"{len(boxes):,}", scenes, self.args.out)


def evaluate(args: Namespace) -> None:
    inputs = Inputs(args)
    labels = inputs.labels()
    detections = read_member(args.detections, inputs.options_of("detections"), labels.classes)
    result = jobs.evaluate(labels, detections, **inputs.narrowing).to_json()
    if args.errors:
        from obbstack.report.layers import write_error_layers

        spare(args.errors, [args.labels, args.detections])
        labels, members = jobs.narrowed(labels, {"detections": detections}, **inputs.narrowing)
        write_error_layers(labels, members["detections"], args.errors, inputs.options)
    print(json.dumps(result) if args.json else tables.evaluation_text(result))


def fit(args: Namespace) -> None:
    inputs = Inputs(args)
    spare(args.out, [args.labels, *inputs.paths.values()])
    labels = inputs.labels()
    model = jobs.fit(labels, inputs.members(labels.classes), args.method, **inputs.fusing())
    write_json(args.out, model.to_json())
    print(tables.model_text(model.to_json()))


def fuse(args: Namespace) -> None:
    inputs = Inputs(args)
    spare(args.out, [*inputs.paths.values(), *filter(None, [args.model])])
    output_format(args.out, args.format)
    model = Model.from_json(read_json(args.model), args.model) if args.model else args.method
    if args.model:
        model.require(list(inputs.paths))
    inputs.write(
        jobs.fuse(inputs.members(model.classes if args.model else ()), model, **inputs.fusing())
    )


def compare(args: Namespace) -> None:
    inputs = Inputs(args)
    if args.report:
        spare(args.report, [args.labels, *inputs.paths.values()])
    labels = inputs.labels()
    comparison = jobs.compare(labels, inputs.members(labels.classes), **inputs.narrowing)
    result = comparison.to_json()
    if args.json:
        print(json.dumps(result))
    elif args.csv or args.latex:
        print((tables.comparison_csv if args.csv else tables.comparison_latex)(result), end="")
    else:
        print(tables.comparison_text(result, f"Five folds over {result['scenes']} scenes."))
    for warning in result["warnings"] if args.json or args.csv or args.latex else ():
        log.warning("%s", warning)
    if args.report:
        from obbstack.report.page import report_comparison

        report_comparison(comparison, inputs.options.images, args.report)


def convert(args: Namespace) -> None:
    inputs = Inputs(args)
    spare(args.out, [args.source])
    output_format(args.out, args.format)
    boxes = read(args.source, None, replace(inputs.options_of(None), format=args.source_format))
    if "score" in boxes.columns:
        boxes = in_scene_terms(
            boxes, inputs.scenes or inputs.options.images, inputs.narrowing["tiles"]
        )
    if (classes := inputs.narrowing["classes"]) is not None:
        boxes = boxes.recode(classes=jobs.spelled(classes, boxes.classes))
    if inputs.scenes is not None:
        known = set(boxes.scenes)
        boxes = replace(
            boxes.recode([name for name in inputs.scenes if name in known or not boxes.listed]),
            listed=True,
        )
    inputs.write(boxes)
