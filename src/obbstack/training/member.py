"""Training one member, from tiles to a weights file."""

import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import torch

from obbstack.detectors.backbone import Backbone
from obbstack.detectors.base import Detector
from obbstack.detectors.distillation import Imitation
from obbstack.files import link_or_copy, write_json
from obbstack.names import CHECKPOINT, FINISHED
from obbstack.progress import log
from obbstack.settings import Network, Recipe
from obbstack.training import team
from obbstack.training.devices import describe_hardware
from obbstack.training.epochs import Epochs, kept_epoch
from obbstack.training.loop import train
from obbstack.training.sampling import Tiles
from obbstack.training.weights import build, save_weights, start_from


@dataclass(frozen=True)
class Training:
    model: str
    network: Network
    recipe: Recipe
    tiles: Tiles
    output: Path  # in a folder of this training's own, where its checkpoints go too
    backbone_weights: Path | None = None
    earlier_weights: Path | None = None
    score: Callable[[Detector], float] | None = None  # AP50 on val

    def _save(self, detector: Detector, path: Path) -> None:
        save_weights(detector, self.model, self.network, self.tiles.classes, path)

    def _distil(self, detector: Detector, device: torch.device) -> None:
        log.info("distilling %s", self.network.backbone)
        lesson = replace(
            self.recipe, epochs=self.recipe.distil_epochs, optimizer="adamw", learning_rate=3e-3,
            weight_decay=0.0, schedule="cosine", average_weights=False,
        )  # fmt: skip
        pair = Imitation(detector.backbone, Backbone(self.network, self.backbone_weights))  # type: ignore[arg-type]
        train(pair, self.tiles, lesson, self.output.with_name("distil.pt"), device)

    def _work(self, device: torch.device) -> None:
        recipe = self.recipe
        started = time.monotonic()
        checkpoint = self.output.with_name(CHECKPOINT)
        torch.manual_seed(recipe.seed)
        detector = build(self.model, self.network, len(self.tiles.classes), self.backbone_weights)
        if self.earlier_weights is not None:
            start_from(detector, self.tiles.classes, self.earlier_weights)
        elif recipe.distil_epochs and self.backbone_weights is not None and not checkpoint.exists():
            self._distil(detector, device)
        epochs = Epochs(recipe, self.output, self._save, self.score)
        detector, history = train(detector, self.tiles, recipe, checkpoint, device, epochs)
        if team.place()[0]:
            return
        # From the history, which unlike the clock also covers the attempts before a resume.
        steps = [0, *(row["step"] for row in history)]
        seconds = sum(
            row["seconds"] * (row["step"] - before)
            for row, before in zip(history, steps, strict=False)
        )
        about = {
            "model": self.model,
            **asdict(self.network),
            **asdict(recipe),
            "hardware": describe_hardware(device),
        }
        about |= {
            "processes": team.place()[1],
            "seconds": max(seconds, time.monotonic() - started),
            "history": history,
        }
        write_json(self.output.with_name("training.json"), about)
        if recipe.patience and kept_epoch(self.output, "best").exists():
            link_or_copy(kept_epoch(self.output, "best"), self.output.with_name(FINISHED))
        else:
            self._save(detector, self.output.with_name(FINISHED))

    def run(self, devices: Sequence[torch.device]) -> None:
        """Train, or go on from the checkpoint of an interrupted attempt."""
        if not self.output.with_name(FINISHED).exists():
            team.run_on(devices, self._work)
        link_or_copy(self.output.with_name(FINISHED), self.output)
        for checkpoint in self.output.parent.glob("*.pt"):
            checkpoint.unlink()
