"""A user's own model, so small that a test can train it in a second."""

import os

import torch
from torch import nn
from torch.nn import functional as F

from obbstack.detectors.base import Candidates, Detector
from obbstack.detectors.boxes import to_corners


class Blobs(Detector):
    """Scores each 16-pixel cell and puts a fixed box on it."""

    limit = 16

    def __init__(self, network, classes, weights):
        super().__init__()
        self.score = nn.Conv2d(3, classes, 16, 16)

    def forward(self, images, targets):
        if os.environ.get("BLOBS_FAIL") == str(len(images)):
            raise RuntimeError("the blobs fell apart")
        logits = self.score(images / 255).float()
        column, row = (targets.boxes[..., :2] // 16).long().clamp(0, logits.shape[3] - 1).unbind(-1)
        cell = (targets.labels * logits.shape[2] + row) * logits.shape[3] + column
        wanted = (
            torch.zeros_like(logits)
            .flatten(1)
            .scatter_reduce(1, cell, targets.valid.float(), "amax")
        )
        return {"cells": F.binary_cross_entropy_with_logits(logits.flatten(1), wanted)}

    def detect(self, images, limit, floor):
        heat = self.score(images / 255).float().sigmoid()
        scores, index = heat.flatten(1).topk(min(limit, heat[0].numel()))
        label, row, column = torch.unravel_index(index, heat.shape[1:])
        boxes = torch.stack(
            [16 * column + 8, 16 * row + 8, 0 * row + 30, 0 * row + 20, 0 * row], -1
        )
        return Candidates(
            to_corners(boxes.float()), scores, label, torch.zeros(len(images), dtype=torch.bool)
        )
