"""The commands that make and use run directories: demo, run, clean and predict."""

import shutil
from argparse import Namespace
from pathlib import Path

from obbstack.errors import InputError, counted
from obbstack.files import read_json
from obbstack.progress import log
from obbstack.workflow import ROOT


def _run(config: Path, out: Path, options: list[str], verbose: bool = False) -> None:
    from obbstack.report import tables
    from obbstack.workflow.launching import launch

    if not launch(config, out, options, verbose) or not (out / "results.json").exists():
        return
    print(tables.run_text(read_json(out / "results.json")), end="\n\n")
    paths = {
        "report": "report.html",
        "fused test boxes": "ensemble/test.parquet",
        "for predict": "bundle",
        "submissions": "submissions",
    }
    for what, path in paths.items():
        if (out / path).exists():
            print(f"{what + ':':<18}{out / path}")


def run(args: Namespace) -> None:
    _run(args.config, args.out, args.snakemake, args.show_snakemake)


def demo(args: Namespace) -> None:
    from obbstack.demo import draw_dataset

    config = args.out / "demo.yaml"
    if not config.exists():
        if (args.out / "scenes").exists():
            raise InputError(f"{args.out}: has a `scenes` folder of its own; choose another --out")
        log.info("drawing scenes in %s", args.out / "scenes")
        fresh = args.out / ".scenes"
        draw_dataset(fresh)
        fresh.rename(args.out / "scenes")
        shutil.copyfile(ROOT / "config/demo.yaml", config)
    _run(config, args.out / "run", args.snakemake)


def clean(args: Namespace) -> None:
    from obbstack.workflow.cleaning import unused
    from obbstack.workflow.launching import locked

    paths = unused(args.run)
    with locked(args.run):
        for path in paths:
            print(path)
            if not args.dry_run:
                shutil.rmtree(path) if path.is_dir() else path.unlink()
    log.info("%s %d unused items", "would delete" if args.dry_run else "deleted", len(paths))


def predict(args: Namespace) -> None:
    from obbstack.arrays import CORES
    from obbstack.formats.options import Options
    from obbstack.formats.sources import find_images
    from obbstack.formats.writing import MAP_DRIVERS, output_format, spare, write
    from obbstack.imagery.ground import read_ground

    images = find_images(*args.images)
    spare(args.out, [*args.images, args.run])
    for_map = output_format(args.out, args.format) in MAP_DRIVERS
    for path in images.values() if for_map else ():
        read_ground(path)  # now, and not after hours of detection
    from obbstack.prediction import Bundle
    from obbstack.training.devices import claim_devices

    resume = args.out.with_name(f".{args.out.name}.scenes")
    with claim_devices(args.device, CORES) as (device,):
        boxes = Bundle(args.run, device).predict(
            images, (args.keep or ("sure" if for_map else "all")) == "all", resume
        )
    write(boxes, args.out, Options(format=args.format, images=images), list(images))
    shutil.rmtree(resume)
    log.info(
        "wrote %s boxes in %s to %s", f"{len(boxes):,}", counted(len(images), "scene"), args.out
    )
