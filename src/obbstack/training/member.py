"""Training one member, from tiles to a weights file."""

import os
import shutil
import time
from dataclasses import asdict, replace
from pathlib import Path

import torch

from obbstack.detectors.backbone import Backbone
from obbstack.detectors.distillation import Imitation
from obbstack.files import replacing, write_json
from obbstack.progress import log
from obbstack.settings import Network, Recipe
from obbstack.training.devices import describe_hardware
from obbstack.training.loop import train
from obbstack.training.sampling import Tiles
from obbstack.training.weights import build, save_weights, start_from


def train_member(
    model: str,
    network: Network,
    recipe: Recipe,
    tiles: Tiles,
    output: Path,
    device: torch.device,
    backbone_weights: Path | None = None,
    earlier_weights: Path | None = None,
) -> None:
    """Train, or go on from a checkpoint beside ``output``, whose folder must be this training's own."""
    # Snakemake deletes a job's outputs if it is killed. The same file under this name survives.
    finished, checkpoints = (
        output.with_name(".finished"),
        [output.with_name(f"{step}.pt") for step in ("distil", "resume")],
    )
    if not finished.exists():
        started = time.monotonic()
        torch.manual_seed(recipe.seed)
        detector = build(model, network, len(tiles.classes), backbone_weights)
        if earlier_weights is not None:
            start_from(detector, tiles.classes, earlier_weights)
        elif recipe.distil_epochs and backbone_weights is not None and not checkpoints[1].exists():
            log.info("distilling %s", network.backbone)
            lesson = replace(
                recipe, epochs=recipe.distil_epochs, optimizer="adamw", learning_rate=3e-3, weight_decay=0.0,
                schedule="cosine", average_weights=False,
            )  # fmt: skip
            pair = Imitation(detector.backbone, Backbone(network, backbone_weights))  # type: ignore[arg-type]
            train(pair, tiles, lesson, checkpoints[0], device)
        detector, history = train(detector, tiles, recipe, checkpoints[1], device)
        about = {
            "model": model,
            **asdict(network),
            **asdict(recipe),
            "hardware": describe_hardware(device),
        }
        write_json(
            output.with_name("training.json"),
            about | {"seconds": time.monotonic() - started, "history": history},
        )
        save_weights(detector, model, network, tiles.classes, finished)
    with replacing(output) as temporary:
        try:
            os.link(finished, temporary)
        except OSError:  # a file system without hard links
            shutil.copyfile(finished, temporary)
    for checkpoint in checkpoints:
        checkpoint.unlink(missing_ok=True)
