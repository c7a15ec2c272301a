"""Every model must learn a few real tiles by heart. DATA has images/ and labelTxt/."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import torch

from obbstack.detectors.boxes import to_corners
from obbstack.evaluation.precision import evaluate
from obbstack.formats.reading import read
from obbstack.formats.sources import find_images
from obbstack.imagery.scenes import Scene
from obbstack.imagery.store import TileStore
from obbstack.imagery.tiling import write_tiles
from obbstack.presets import MODELS, architecture, preset
from obbstack.settings import Inference, Radiometry, Recipe, Tiling, group_of
from obbstack.table import Boxes
from obbstack.training.devices import claim_devices
from obbstack.training.inference import Predictor
from obbstack.training.sampling import Batches
from obbstack.training.step import Trainer, augment
from obbstack.training.weights import build

VARIANTS = {model: (model, {}) for model in MODELS}
VARIANTS |= {variant: ("bbavectors", {"variant": variant}) for variant in ("r", "wh_theta")}
VARIANTS["swin"] = ("oriented_rcnn", {"backbone": "swin"})


def overfit(name: str, args: argparse.Namespace, tiles: TileStore, device: torch.device) -> float:
    size, steps = args.size, args.steps
    model, chosen = VARIANTS[name]
    chosen = chosen | {
        "pretrained": False,
        "epochs": steps,
        "batch": 3,
        "crop": 96,
        "warmup_steps": 10,
        "rotation": 0,
    }
    # Random weights need a brisker optimiser than the papers' recipes for pretrained ones.
    chosen |= {
        "optimizer": "adamw",
        "schedule": "cosine",
        "learning_rate": 3e-4 if name == "swin" else 1e-3,
    }
    settings = preset(model, size, chosen)
    torch.manual_seed(0)
    detector = build(model, group_of(architecture(model).network, settings), len(tiles.classes))
    recipe = group_of(Recipe, settings)
    batches = Batches(tiles, recipe)
    batch = max(
        (batches[k] for k in range(10)), key=lambda each: int(each.targets.valid.any(1).sum())
    )
    detector.static = not args.settle  # a recorded step would not see the norms change
    trainer = Trainer(detector, recipe, batches.side, 1, device)
    for step in range(steps):
        if args.settle and step == steps * 2 // 3:
            detector.eval()
        trainer.step(step, [batch])
    images, (boxes, label, valid) = augment(batch, batches.side)
    found = Predictor(detector, Inference(), device)(
        images.round().byte().permute(0, 2, 3, 1).numpy()
    )
    names = tuple("abc"), tiles.classes
    labels = Boxes(
        *names,
        np.nonzero(valid.numpy())[0].copy(),
        label[valid].numpy(),
        to_corners(boxes[valid]).double().numpy(),
        {},
    )
    return evaluate(
        labels, Boxes(*names, found.tile, found.label, found.corners, {"score": found.score})
    ).mean["ap50"]["area"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("models", nargs="*", default=list(VARIANTS))
    parser.add_argument("--size", default="small")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument(
        "--settle",
        action="store_true",
        help="fix the norms' statistics for the last third; a deep network can learn three tiles' own",
    )
    args = parser.parse_args()
    images = dict(list(find_images(args.data / "images").items())[:12])
    with (
        tempfile.TemporaryDirectory() as scratch,
        claim_devices("auto", torch.get_num_threads()) as (device,),
    ):
        scenes = {name: Scene(path) for name, path in images.items()}
        index = Path(scratch, "tiles.parquet")
        write_tiles(
            scenes, Tiling(), Radiometry(), index, read(args.data / "labelTxt").recode(images)
        )
        for name in args.models:
            print(
                f"{name:<16}AP50 {100 * overfit(name, args, TileStore(index), device):.1f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
