"""Time fusion and evaluation beside ensemble-boxes, hotcoco and powerboxes, at DOTA's size.

The peers come from `pip install ensemble-boxes hotcoco powerboxes`. With --scaling the commands are
also timed on ten times the scenes, and on those scenes laid together as one.
"""

import argparse
import contextlib
import io
import os
import subprocess
import sys
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
from timing import OBBSTACK, best_of, command, row

import obbstack
from obbstack import jobs
from obbstack.ensemble.pool import make_pool
from obbstack.ensemble.stacking import fit_stacking
from obbstack.formats.reading import read
from obbstack.formats.writing import write
from obbstack.geometry.rectangles import to_corners, to_rectangles
from obbstack.table import Boxes, concatenate

MEMBERS = ("model_0", "model_1", "model_2")


def load(folder: Path) -> tuple[Boxes, dict[str, Boxes]]:
    return read(folder / "labelTxt"), {name: read(folder / name) for name in MEMBERS}


def time_wbf(members: dict[str, Boxes]) -> float:
    """ensemble-boxes takes upright boxes scaled to 0-1, so it gets envelopes, prepared off the clock."""
    from ensemble_boxes import weighted_boxes_fusion

    pool, scenes = make_pool(members), []
    for _, held in replace(
        pool.boxes, columns={"score": pool.boxes.score, "member": pool.member}
    ).by_scene():
        envelopes = np.hstack([held.corners.min(1), held.corners.max(1)]) - held.corners.min()
        own = [held.columns["member"] == m for m in range(len(members))]
        scenes.append(
            [
                [column[rows] for rows in own]
                for column in (envelopes / envelopes.max(), held.score, held.label)
            ]
        )
    return best_of(lambda: [weighted_boxes_fusion(*scene, iou_thr=0.5) for scene in scenes], 1)


def time_hotcoco(folder: Path) -> float:
    """hotcoco loads JSON, converted off the clock, and is asked for one IoU and one area range."""
    import json

    from hotcoco import COCO, COCOeval

    labels = read(folder / "labelTxt")

    def entries(boxes: Boxes) -> list[dict]:
        low = boxes.corners.min(1)
        high = boxes.corners.max(1)
        rectangles = to_rectangles(boxes.corners)
        columns = zip(
            boxes.scene.tolist(),
            boxes.label.tolist(),
            np.hstack([low, high - low]).round(2).tolist(),
            rectangles.round(4).tolist(),
            strict=True,
        )
        return [
            {"image_id": s + 1, "category_id": k + 1, "bbox": box, "obb": obb}
            for s, k, box, obb in columns
        ]

    found = read(folder / MEMBERS[0]).recode(labels.scenes, labels.classes)
    truth = {
        "images": [
            {"id": k + 1, "file_name": name, "width": 9999, "height": 9999}
            for k, name in enumerate(labels.scenes)
        ],
        "categories": [{"id": k + 1, "name": name} for k, name in enumerate(labels.classes)],
        "annotations": [
            e | {"id": k + 1, "area": e["obb"][2] * e["obb"][3], "iscrowd": 0}
            for k, e in enumerate(entries(labels))
        ],
    }
    (folder / "truth.json").write_text(json.dumps(truth))
    (folder / "found.json").write_text(
        json.dumps(
            [e | {"score": s} for e, s in zip(entries(found), found.score.tolist(), strict=True)]
        )
    )

    def evaluate() -> None:
        data = COCO(str(folder / "truth.json"))
        run = COCOeval(data, data.load_res(str(folder / "found.json")), "obb")
        params = run.params
        params.iou_thrs = [0.5]
        params.max_dets = [10**6]
        params.area_rng = [[0, 1e10]]
        params.area_rng_lbl = ["all"]
        run.params = params
        run.evaluate()
        run.accumulate()

    with contextlib.redirect_stdout(io.StringIO()):
        return best_of(evaluate)


def time_nms(members: dict[str, Boxes]) -> None:
    """The busiest scene's boxes, repeated side by side up to 100,000."""
    import powerboxes

    boxes = concatenate(list(members.values()))
    busiest = boxes.take(boxes.group == np.bincount(boxes.group).argmax())
    copies = np.arange(100_000) // len(busiest)
    rectangles = np.resize(to_rectangles(busiest.corners), (100_000, 5))
    rectangles[:, 0] += copies * 1.2 * np.ptp(busiest.corners)
    scores, degrees = np.resize(busiest.score, 100_000), rectangles * [1, 1, 1, 1, 180 / np.pi]
    os.environ["RUST_BACKTRACE"] = "0"
    for k in range(len(degrees)):  # powerboxes panics on a few boxes; those are turned for both
        while True:
            try:
                powerboxes.rtree_rotated_nms(degrees[k : k + 1], scores[k : k + 1], 0.5, 0.0)
                break
            except BaseException as error:
                if type(error).__name__ != "PanicException":
                    raise
                degrees[k, 4] += 1e-4
    rectangles[:, 4] = np.radians(degrees[:, 4])
    peer = best_of(lambda: powerboxes.rtree_rotated_nms(degrees, scores, 0.5, 0.0), 7)
    row("powerboxes R-tree NMS, 100,000 boxes", peer)
    row("obbstack.nms", best_of(lambda: obbstack.nms(rectangles, scores), 7), peer)
    kept = set(obbstack.nms(to_corners(rectangles), scores).tolist())
    theirs = set(powerboxes.rtree_rotated_nms(degrees, scores, 0.5, 0.0).tolist())
    print(
        f"  kept {len(kept)} boxes, of which {len(kept - theirs)} are not among its {len(theirs)}"
    )


def time_commands(folder: Path, peer: float | None, repeats: int) -> None:
    members = [part for name in MEMBERS for part in ("--member", f"{name}={folder / name}")]
    labels = ["--labels", folder / "labelTxt"]
    for name, arguments in {
        "fit obbstacking": [
            "fit",
            *labels,
            *members,
            "--method",
            "obbstacking",
            "-o",
            folder / "stack.json",
        ],
        "fuse obbstacking": [
            "fuse",
            *members,
            "--model",
            folder / "stack.json",
            "-o",
            folder / "fused",
        ],
        "evaluate": ["evaluate", *labels, "--detections", folder / MEMBERS[0]],
        "fit auto": ["fit", *labels, *members, "-o", folder / "auto.json"],
        "fuse auto": [
            "fuse",
            *members,
            "--model",
            folder / "auto.json",
            "-o",
            folder / "fused.parquet",
        ],
    }.items():
        seconds, megabytes = command(*OBBSTACK, *arguments, repeats=repeats)
        row(f"command: {name}, {folder.name}", seconds, peer, megabytes)


def as_one_scene(source: Path, target: Path) -> None:
    """Lay all scenes on a grid, in one scene."""
    labels, members = load(source)
    pitch, columns = 1.1 * np.quantile(labels.corners, 0.95), int(len(labels.scenes) ** 0.5)
    for name, boxes in ({"labelTxt": labels} | members).items():
        boxes = boxes.recode(labels.scenes)
        corners = (
            boxes.corners + pitch * np.stack(np.divmod(boxes.scene, columns), 1)[:, None]
        ).round(1)
        write(
            replace(boxes, scenes=("all",), scene=0 * boxes.scene, corners=corners), target / name
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, help="a scratch folder")
    parser.add_argument("--scaling", action="store_true")
    parser.add_argument("--no-peers", action="store_true")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    for name, scale in {"x1": 1, **({"x10": 10} if args.scaling else {})}.items():
        if not (args.work / name).exists():
            subprocess.run(
                [
                    sys.executable,
                    Path(__file__).with_name("workload.py"),
                    args.work / name,
                    "--scale",
                    str(scale),
                ],
                check=True,
            )
    folder, wbf, coco = args.work / "x1", None, None
    labels, members = load(folder)
    print(f"{len(labels):,} labels and {sum(map(len, members.values())):,} detections")
    if not args.no_peers:
        row("ensemble-boxes WBF, in memory", wbf := time_wbf(members))
        row("hotcoco, from files", coco := time_hotcoco(folder))
        time_nms(members)
    model = jobs.fit(labels, members, "obbstacking")
    row(
        "OBBStacking fit, in memory",
        best_of(lambda: fit_stacking(make_pool(members), labels), 7),
        wbf,
    )
    row("OBBStacking fuse, in memory", best_of(lambda: model.fuse(make_pool(members)), 7), wbf)
    frames = {name: obbstack.read(folder / name) for name in ("labelTxt", *MEMBERS)}
    truth = frames.pop("labelTxt")
    row(
        "obbstack.fit on DataFrames",
        best_of(lambda: obbstack.fit(truth, frames, "obbstacking"), 7),
        wbf,
    )
    row("obbstack.fuse on DataFrames", best_of(lambda: obbstack.fuse(frames, model), 7), wbf)
    row(
        "obbstack.evaluate, from files",
        best_of(lambda: obbstack.evaluate(folder / "labelTxt", folder / MEMBERS[0]), 7),
        coco,
    )
    time_commands(folder, wbf, 3)
    if args.scaling:
        if not (args.work / "dense").exists():
            as_one_scene(args.work / "x10", args.work / "dense")
        for name in ("x10", "dense"):
            time_commands(args.work / name, None, 1)


if __name__ == "__main__":
    main()
