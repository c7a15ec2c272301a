"""Train Ultralytics' yolo11n-obb from random weights for a set time, and score it by our evaluator.

DATA has images/, labelTxt/ and splits/. The peer comes from `pip install ultralytics`.
"""

import argparse
import json
import os
import time
from pathlib import Path

import numpy as np
import torch
from timing import cores

from obbstack.benchmarks import SPLITS
from obbstack.evaluation.precision import evaluate
from obbstack.formats.options import Options
from obbstack.formats.reading import read
from obbstack.formats.sources import find_images, read_scene_list
from obbstack.formats.writing import write
from obbstack.table import Boxes, concatenate
from obbstack.training.devices import keep_freed_memory


def prepare(data: Path, labels: dict[str, Boxes], work: Path) -> Path:
    """Lay the data out as the peer wants it, and return its data file."""
    images = find_images(data / "images")
    for split, own in labels.items():
        folder = work / split / "images"
        folder.mkdir(parents=True)
        for scene in own.scenes:
            (folder / images[scene].name).symlink_to(images[scene].resolve())
        write(own, folder.with_name("labels"), Options(format="yolo", images=images))
    content = {split: f"{split}/images" for split in SPLITS}
    file = work / "data.yaml"
    file.write_text(json.dumps(content | {"path": str(work), "names": labels["train"].classes}))
    return file


def boxes_of(result, classes: tuple[str, ...]) -> Boxes:
    label, score, corners = (
        x.double().numpy() for x in (result.obb.cls, result.obb.conf, result.obb.xyxyxyxy)
    )
    scenes, scene = (Path(result.path).stem,), np.zeros(len(label), np.int64)
    return Boxes(scenes, classes, scene, label.astype(np.int64), corners, {"score": score})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path, help="a new scratch folder")
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--size", type=int, default=416, help="pixels, of the peer's input")
    args = parser.parse_args()
    work, every = args.work.resolve(), read(args.data / "labelTxt", "labels")
    labels = {
        split: every.recode(list(read_scene_list(args.data / f"splits/{split}.txt")))
        for split in SPLITS
    }
    file = prepare(args.data, labels, work)
    os.environ |= {"YOLO_OFFLINE": "1", "YOLO_CONFIG_DIR": str(work)}
    from ultralytics import YOLO

    keep_freed_memory()  # as our own jobs do
    model, started = YOLO("yolo11n-obb.yaml"), time.perf_counter()
    # Its own default leaves one core idle.
    model.add_callback("on_train_start", lambda _: torch.set_num_threads(cores()))
    recipe = {"time": args.minutes / 60, "imgsz": args.size, "batch": 16}
    model.train(data=file, project=work, plots=False, **recipe)
    minutes = (time.perf_counter() - started) / 60
    print(f"{model.trainer.epoch + 1} epochs in {minutes:.1f} minutes")
    for split in SPLITS[1:]:  # `train` leaves the model at its best epoch on val
        results = model.predict(work / split / "images", conf=0.001, stream=True, verbose=False)
        found = concatenate([boxes_of(result, every.classes) for result in results])
        scores = evaluate(labels[split], found).mean
        print(split, {metric: round(100 * ap["area"], 1) for metric, ap in scores.items()})


if __name__ == "__main__":
    main()
