"""The work that `members.py` times: drawn tiles, and each model whole, as layers alone, and plain."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import timm
import torch
from torch import nn
from torch.nn import functional as F

from obbstack.detectors.base import Targets, pick
from obbstack.detectors.bbavectors import BBAVectors
from obbstack.detectors.pyramid import flatten
from obbstack.detectors.roi_head import BINS
from obbstack.detectors.two_stage import TwoStage
from obbstack.presets import architecture, preset
from obbstack.settings import Inference, Network, Recipe, group_of
from obbstack.training import acceleration
from obbstack.training.devices import mixed_precision, working_type
from obbstack.training.inference import Predictor
from obbstack.training.sampling import Batch, Batches
from obbstack.training.step import Trainer, augment
from obbstack.training.weights import build

CLASSES, LABELS, CANDIDATES = 15, 40, 300  # the last two in a tile, and before NMS
KINDS = 4  # of tile: random weights behave only on those that their norms have seen
Work = tuple[Callable[[], object], int]  # a call, and the images that it handles


class DrawnTiles:
    """Blotches with grain, which pack about as well as aerial photographs."""

    classes = tuple(f"class {k:02}" for k in range(CLASSES))

    def __init__(self, side: int, count: int = 32) -> None:
        rng, self.tile = np.random.default_rng(0), side
        blotches = rng.integers(30, 220, (KINDS, side // 16, side // 16, 3), np.uint8)
        self.images = blotches.repeat(16, 1).repeat(16, 2)
        self.images += rng.integers(0, 16, self.images.shape, np.uint8)
        self.images = np.tile(self.images, (count // KINDS, 1, 1, 1))
        low, high = [40, 40, 20, 8, 0, 0], [side - 40, side - 40, 80, 20, np.pi, CLASSES]
        self.all_objects = rng.uniform(low, high, (count * LABELS, 6)).astype(np.float32)
        self.all_objects[:, 5] //= 1
        self.first_object = np.arange(count + 1) * LABELS

    def objects(self, tile: int) -> np.ndarray:
        return self.all_objects[tile * LABELS :][:LABELS]

    def pixels(self, tile: int) -> np.ndarray:
        return self.images[tile]


class Layers(nn.Module):
    """Every convolution and linear layer that a detector's step runs, on fixed inputs."""

    static = True

    def __init__(self, detector: nn.Module, batch: int, side: int, labels: int, device) -> None:
        super().__init__()
        self.detector, network = detector, detector.network

        def fixed(*shape: int) -> torch.Tensor:
            return torch.randn(*shape, device=device, dtype=working_type(device))

        self.images = 255 * torch.rand(batch, side, side, 3, device=device).permute(0, 3, 1, 2)
        if isinstance(detector, TwoStage):
            rois = network.roi_samples if detector.training else network.proposals
            self.pooled = fixed(batch * rois, network.width * BINS**2)
            self.shift = nn.Parameter(torch.zeros((), device=device))  # asks for its gradient
            self.patches = fixed(batch * network.anchor_samples, 3, 3, network.width)
        elif isinstance(detector, BBAVectors):
            cells = labels * (1 + network.stray_cells) if detector.training else detector.limit
            self.patches = fixed(batch * cells, 5, 5, detector.shape.hidden.in_channels)

    def _at_cells(self, *heads: nn.Module) -> list[torch.Tensor]:
        patches = self.patches.permute(0, 3, 1, 2)
        return [head.at(patches, torch.ones_like(patches[:, :1])) for head in heads]

    def outputs(self, images: torch.Tensor) -> list[torch.Tensor]:
        model = self.detector
        if isinstance(model, BBAVectors):
            sparse = self._at_cells(model.offset, model.shape, model.rotated)
            return [model.heatmap(model.features(images)), *sparse]
        if not isinstance(model, TwoStage):
            maps = model.neck(*model.backbone(images)[1:])
            return [model.classify(maps), model.locate(maps)]
        maps = model.pyramid(model.backbone(images))
        with torch.no_grad():
            outputs = [model.proposer.head(x) for x in maps]
        for head in model.heads:
            hidden = head.hidden(self.pooled + self.shift if model.training else self.pooled)
            outputs += [head.classify(hidden), head.refine(hidden)]
        return outputs + (maps + self._at_cells(model.proposer.head) if model.training else [])

    def forward(self, *_: object) -> dict[str, torch.Tensor]:
        return {"dummy": sum(x.mean(dtype=torch.float32) for x in self.outputs(self.images))}


class DenseHeads(BBAVectors):
    """Runs every head at every cell, as the authors do."""

    def regress(self, x, cell):
        heads = (self.offset, self.shape, self.rotated)
        offset, shape, rotated = (pick(flatten([head(x)]), cell) for head in heads)
        return offset, shape, rotated[..., 0]


@dataclass
class Case:
    model: str
    size: str
    tile: int | None
    compile: bool
    device: torch.device

    @cached_property
    def settings(self) -> dict:
        own = preset(self.model, self.size, {"views": 1})
        if not timm.is_model(own.get("backbone", Network.backbone)):
            own["backbone"] = "cs3darknet_l"  # CSPNeXt's nearest relative in an older timm
        usual = {"tile": 512, "crop": 192} if self.size == "small" else {"tile": 1024}
        return usual | own | ({"tile": self.tile} if self.tile else {})

    @cached_property
    def tiles(self) -> DrawnTiles:
        return DrawnTiles(self.settings["tile"])

    @cached_property
    def batches(self) -> Batches:
        # So slow a rate that random weights do not diverge, which would skip the optimiser.
        recipe = replace(group_of(Recipe, self.settings), learning_rate=1e-7, epochs=10_000)
        return Batches(self.tiles, recipe, one_shape=self.device.type == "cuda")

    @cached_property
    def detector(self) -> nn.Module:
        torch.manual_seed(0)
        network = group_of(architecture(self.model).network, self.settings)
        return build(self.model, network, CLASSES).to(self.device)

    def _training(self, model: nn.Module, batches: Batches) -> Work:
        compile_for = batches.least_labels if self.compile else None
        trainer = Trainer(model, batches.recipe, batches.side, 1, self.device, compile_for)
        steps, draw = itertools.count(), batches.__getitem__
        if self.device.type == "cuda":  # there, other processes draw the batches
            pinned = [Batch.of(x.pin_memory() for x in batches[k].tensors()) for k in range(4)]
            draw = pinned.__getitem__
        return lambda: trainer.step(step := next(steps), [draw(step % 4)]), batches.recipe.batch

    def train(self) -> Work:
        return self._training(self.detector, self.batches)

    def train_dense(self) -> Work:
        recipe, side = self.batches.recipe, self.batches.side
        labels = self.batches[0].targets.valid.shape[1]
        layers = Layers(self.detector.train(), recipe.batch, side, labels, self.device)
        ignored = Batches(DrawnTiles(96), replace(recipe, average_weights=False, batch=1, crop=32))
        ignored.least_labels = 64
        return self._training(layers, ignored)[0], recipe.batch

    def _plain(self) -> nn.Module:
        model = DenseHeads(self.detector.network, CLASSES, None).to(self.device)
        model.load_state_dict(self.detector.state_dict())
        model.backbone.forward = lambda images: model.backbone.maps(images.contiguous() / 255 - 0.5)
        return model

    def train_plain(self) -> Work:
        model, batch = self._plain(), self.batches[0]
        optimizer = torch.optim.Adam(model.parameters(), 1e-7)
        images, targets = augment(batch, self.batches.side)
        images, targets = images.to(self.device), Targets(*(x.to(self.device) for x in targets))

        def step() -> None:
            optimizer.zero_grad()
            sum(model(images, targets).values()).backward()
            optimizer.step()

        return step, len(images)

    @cached_property
    def predictor(self) -> Predictor:
        """Random weights find nothing or everything, so the norms and the floor are set to suit."""
        model, side = self.detector.train(), self.tiles.tile
        pixels = torch.from_numpy(self.tiles.images[:KINDS]).to(self.device)
        images = pixels.permute(0, 3, 1, 2).float()
        with torch.no_grad(), mixed_precision(self.device):
            for layer in model.modules():
                if isinstance(layer, nn.BatchNorm2d):
                    layer.momentum = 1.0
            for head in getattr(model, "heads", ()):
                head.classify.bias[-1] = 6
            model.detect(images, model.limit, 0.5)
            scores = model.eval().detect(images, model.limit, 0.5).scores
        floor = float(scores.topk(CANDIDATES).values[:, -1].mean())
        settings = replace(group_of(Inference, self.settings), score_floor=floor)
        predictor = Predictor(model, settings, self.device)
        acceleration.PIXELS_TO_COMPILE["inference"] = 0 if self.compile else np.inf
        predictor.expect([(side, side)] * 100_000)
        return predictor

    @property
    def inference_batch(self) -> int:
        return self.predictor.batch_size(self.tiles.images.shape[1:3])

    def infer(self) -> Work:
        count = self.inference_batch * (24 if self.device.type == "cuda" else 2)
        images, predictor = self.tiles.images, self.predictor
        return lambda: predictor(images[k % len(images)] for k in range(count)), count

    def infer_dense(self) -> Work:
        batch = self.inference_batch
        layers = Layers(self.predictor.model, batch, self.tiles.tile, 0, self.device)
        run = acceleration.compiled(layers.outputs) if self.compile else layers.outputs
        if self.device.type == "cuda":
            run = acceleration.Replay(lambda run=run: run(layers.images), self.device)
        arguments = () if self.device.type == "cuda" else (layers.images,)

        def call() -> None:
            with torch.inference_mode(), mixed_precision(self.device):
                run(*arguments)

        return call, batch

    def infer_plain(self) -> Work:
        batch, floor = self.inference_batch, self.predictor.settings.score_floor
        model, side = self._plain().eval(), self.tiles.tile
        images = F.interpolate(255 * torch.rand(batch, 3, 32, 32, device=self.device), side)
        return torch.no_grad()(lambda: model.detect(images, model.limit, floor)), batch
