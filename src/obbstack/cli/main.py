"""The `obbstack` command: its arguments and its errors."""

import argparse
import gc
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

from obbstack.errors import ObbstackError
from obbstack.progress import show_progress

EXAMPLES = """examples:
  obbstack demo
  obbstack init my-data && obbstack run config.yaml --out run
  obbstack predict run new/*.tif -o ships.gpkg
  obbstack compare --labels val/labelTxt --member a=a/val --member b=b/val.zip"""
OUTPUT = "its suffix gives the format: .parquet, .csv, .json, .gpkg, .geojson, .zip, or none for a folder"


def _reading(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("reading files")
    add = group.add_argument
    add(
        "--images",
        type=Path,
        metavar="DIR",
        help="the scenes' images, for YOLO text and map layers",
    )
    add("--image-size", metavar="WxH", help="the size of every image, for YOLO text without images")
    add(
        "--names",
        action="append",
        default=[],
        metavar="[NAME=]LIST",
        help="what class numbers stand for: a,b,c or a data.yaml",
    )
    add("--alias", action="append", default=[], metavar="OLD=NEW", help="rename a class")
    add(
        "--class-column",
        metavar="COLUMN",
        help="the class column of a map layer or table of labels",
    )
    add("--layer", help="the labels' layer, in a file that has several")
    add(
        "--keep-tiles",
        action="store_true",
        help="do not merge names like P1__1024__0___0 into scenes",
    )
    add("--scenes", type=Path, metavar="FILE", help="use only these scenes, one name a line")
    add("--classes", metavar="A,B", help="use only these classes")


def _members(parser: argparse.ArgumentParser, labels: bool) -> None:
    add = parser.add_argument
    if labels:
        add("--labels", type=Path, required=True, help="a file, folder or zip of labels")
    add(
        "--member",
        action="append",
        required=True,
        metavar="NAME=PATH",
        help="one member's detections",
    )
    add(
        "--looked",
        action="append",
        default=[],
        metavar="NAME=FILE",
        help="the scenes that a member was run on, if not all",
    )
    add(
        "--trained-on",
        action="append",
        default=[],
        metavar="NAME=FILE",
        help="the scenes that a member learned from",
    )


def _fusing(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--iou", type=float, default=0.5, help="clustering threshold of nms, wbf and obbstacking"
    )
    parser.add_argument(
        "--weight", action="append", default=[], metavar="NAME=X", help="a member's weight in wbf"
    )


def _output(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-o", "--out", type=Path, required=True, help=OUTPUT)
    parser.add_argument(
        "--format", help="dota (the default for a folder or zip), fair1m, dior, yolo, labelme, ..."
    )


def build_parser() -> argparse.ArgumentParser:
    layout: dict[str, Any] = {
        "formatter_class": argparse.RawDescriptionHelpFormatter,
        "allow_abbrev": False,
    }
    summary = "Train oriented-box detectors and fuse anyone's detections."
    parser = argparse.ArgumentParser("obbstack", description=summary, epilog=EXAMPLES, **layout)
    parser.add_argument("--version", action="store_true", help="print the version")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")

    def command(name: str, module: str, text: str, example: str) -> argparse.ArgumentParser:
        added = commands.add_parser(
            name,
            help=text,
            description=text,
            epilog=f"example:\n  obbstack {name} {example}",
            **layout,
        )
        added.set_defaults(module=module)
        return added

    demo = command(
        "demo", "runs", "draw small scenes, train two members on them and fuse them", "--out demo"
    )
    demo.add_argument("--out", type=Path, default=Path("demo"), metavar="DIR")

    init = command(
        "init",
        "datasets",
        "write a commented config for the data in a folder",
        "my-data -o config.yaml",
    )
    init.add_argument("folder", type=Path)
    init.add_argument("-o", "--out", type=Path, default=Path("config.yaml"), metavar="FILE")

    check = command(
        "check", "datasets", "say what is in the data, and what is wrong with it", "config.yaml"
    )
    check.add_argument("config", type=Path)
    check.add_argument(
        "--sheet", type=Path, metavar="PNG", help="where to draw sample tiles (CONFIG.tiles.png)"
    )

    run = command(
        "run",
        "runs",
        "run the workflow; other options go to Snakemake",
        "config.yaml --out run --profile slurm",
    )
    run.add_argument("config", type=Path)
    run.add_argument("--out", type=Path, required=True, metavar="DIR")
    run.add_argument("--show-snakemake", action="store_true", help="print Snakemake's own output")

    clean = command(
        "clean", "runs", "delete the tiles, weights and detections that a run no longer uses", "run"
    )
    clean.add_argument("run", type=Path, metavar="DIR")
    clean.add_argument("-n", "--dry-run", action="store_true", help="only list them")

    predict = command(
        "predict", "runs", "apply a finished run to new scenes", "run new/*.tif -o ships.gpkg"
    )
    predict.add_argument("run", type=Path, metavar="DIR", help="a run, or its bundle folder")
    predict.add_argument(
        "images", type=Path, nargs="+", metavar="IMAGE", help="images or folders of them"
    )
    _output(predict)
    predict.add_argument(
        "--keep", choices=["all", "sure"], help="by default `sure` for map layers, else `all`"
    )
    predict.add_argument("--device", choices=["auto", "cuda", "cpu"], default="auto")

    evaluate = command(
        "evaluate",
        "boxes",
        "score detections as DOTA's evaluator does",
        "--labels labelTxt --detections results",
    )
    evaluate.add_argument(
        "--labels", type=Path, required=True, help="a file, folder or zip of labels"
    )
    evaluate.add_argument("--detections", type=Path, required=True)
    evaluate.add_argument("--json", action="store_true", help="print every figure as JSON")
    evaluate.add_argument(
        "--errors", type=Path, metavar="GPKG", help="write layers of hits, misses and false alarms"
    )

    fit = command(
        "fit",
        "boxes",
        "learn how to fuse members",
        "--labels val --member a=a/val --member b=b/val -o model.json",
    )
    _members(fit, labels=True)
    fit.add_argument(
        "--method", default="auto", help="auto, context, obbstacking, calibrated-nms, wbf or nms"
    )
    _fusing(fit)
    fit.add_argument("-o", "--out", type=Path, required=True, metavar="MODEL.json")

    fuse = command(
        "fuse",
        "boxes",
        "fuse members",
        "--model model.json --member a=a/test --member b=b/test -o submission.zip",
    )
    how = fuse.add_mutually_exclusive_group(required=True)
    how.add_argument("--model", type=Path, help="a model from `obbstack fit`")
    how.add_argument("--method", choices=["nms", "wbf"])
    _members(fuse, labels=False)
    _fusing(fuse)
    _output(fuse)

    compare = command(
        "compare",
        "boxes",
        "cross-validate every member and method",
        "--labels val --member a=a/val --member b=b/val",
    )
    _members(compare, labels=True)
    style = compare.add_mutually_exclusive_group()
    for name in ("json", "csv", "latex"):
        style.add_argument(
            f"--{name}", action="store_true", help=f"print {name.upper()} instead of text"
        )
    compare.add_argument("--report", type=Path, metavar="HTML", help="also write the report page")

    convert = command(
        "convert", "boxes", "convert labels or detections", "annotations.xml -o labelTxt"
    )
    convert.add_argument("source", type=Path, metavar="IN")
    convert.add_argument(
        "--from",
        dest="source_format",
        metavar="FORMAT",
        help="if it is not to be found from the files",
    )
    _output(convert)

    for each in (evaluate, fit, fuse, compare, convert):
        _reading(each)
    return parser


def execute(arguments: Sequence[str]) -> int:
    parser = build_parser()
    args, rest = parser.parse_known_args(arguments)
    if args.version:
        from importlib.metadata import version

        print(version("obbstack"))
        return 0
    if args.command is None or (rest and args.command not in ("run", "demo")):
        parser.error(f"unrecognised arguments: {' '.join(rest)}" if rest else "name a command")
    args.snakemake = rest
    show_progress()
    try:
        getattr(import_module(f"obbstack.cli.{args.module}"), args.command)(args)
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (ObbstackError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def main() -> None:
    # Importing numba makes so many objects that collecting them costs a tenth of a second.
    gc.set_threshold(200_000)
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # starting its threads takes time too
    status = execute(sys.argv[1:])
    gc.freeze()
    sys.exit(status)
