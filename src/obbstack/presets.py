"""The built-in models, and the settings that each size gives them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from obbstack.errors import InputError, suggest
from obbstack.settings import (
    BBAVectorsNetwork,
    CascadeNetwork,
    Network,
    RCNNNetwork,
    ReDetNetwork,
    RTMDetNetwork,
)

SWIN = "swin_tiny_patch4_window7_224.ms_in1k"


class Architecture(NamedTuple):
    detector: str  # module:class
    network: type[Network]
    paper: Mapping[str, Any] = {}
    small: Mapping[str, Any] = {}


_SMALL = {
    "backbone": "resnet18.tv_in1k",
    "frozen_stages": 1,
    "batch": 8,
    "optimizer": "adamw",
    "learning_rate": 1e-3,
    "backbone_rate": 0.2,
    "weight_decay": 0.05,
    "schedule": "cosine",
    "warmup_steps": 50,
    "zoom": 1.3,
    "colour": "mild",
    "nms_iou": 0.5,
    "box_voting": True,
    "views": 4,
    "merge_iou": 0.4,
    "align_to_labels": True,
}
_PAPER_RCNN = {"frozen_stages": 2, "frozen_norms": True}
_SMALL_RCNN = {
    "width": 64,
    "head_width": 256,
    "anchor_scale": 4.0,
    "anchor_iou": 0.6,
    "anchor_claim_iou": 0.05,
    "border_anchors": True,
    "anchor_samples": 64,
    "proposals": 128,
    "roi_samples": 96,
    "score_fit": True,
    "jittered_labels": 4,
}
_SMALL_CASCADE = _SMALL_RCNN | {"sharp_angles": True, "enlarge_rois": True}

MODELS = {
    "bbavectors": Architecture(
        "obbstack.detectors.bbavectors:BBAVectors",
        BBAVectorsNetwork,
        paper={
            "backbone": "resnet101.tv_in1k",
            "imagenet_statistics": False,
            "tile": 608,
            "overlap": 100,
            "epochs": 40,
            "batch": 20,
            "optimizer": "adam",
            "learning_rate": 1.25e-4,
            "weight_decay": 0.0,
            "schedule": "exponential",
            "warmup_steps": 0,
            "clip_norm": None,
            "zoom": 1.1,
            "colour": "strong",
        },
        small={
            "width": 64,
            "heatmap_bias": -4.6,
            "rotated_threshold": 0.5,
            "stray_cells": 3,
            "soft_heatmap": True,
            "iou_loss": True,
            "learning_rate": 2e-3,
            "backbone_rate": 0.12,
        },
    ),
    "oriented_rcnn": Architecture(
        "obbstack.detectors.oriented_rcnn:OrientedRCNN", RCNNNetwork, _PAPER_RCNN, _SMALL_RCNN
    ),
    "roi_transformer": Architecture(
        "obbstack.detectors.roi_transformer:RoITransformer",
        CascadeNetwork,
        _PAPER_RCNN,
        _SMALL_CASCADE,
    ),
    "redet": Architecture(
        "obbstack.detectors.redet:ReDet",
        ReDetNetwork,
        paper={"distil_epochs": 6},
        small=_SMALL_CASCADE | {"depth": 18, "frozen_stages": 0, "backbone_rate": 1.0},
    ),
    "rtmdet": Architecture(
        "obbstack.detectors.rtmdet:RTMDet",
        RTMDetNetwork,
        paper={
            "backbone": "cspnext_l.rsb_a1_in1k",
            "epochs": 36,
            "batch": 8,
            "optimizer": "adamw",
            "learning_rate": 2.5e-4,
            "weight_decay": 0.05,
            "schedule": "flat_cosine",
            "warmup_steps": 1000,
            "clip_norm": None,
        },
        small={"width": 64, "neck_blocks": 1, "learning_rate": 2e-3, "backbone_rate": 0.12},
    ),
}


def architecture(model: str) -> Architecture:
    """Look up a built-in model, or take `module:Class` for a user's own."""
    if ":" in model:
        return Architecture(model, Network)
    if model not in MODELS:
        raise InputError(f"unknown model '{model}'. {suggest(model, MODELS)}")
    return MODELS[model]


def preset(model: str, size: str, chosen: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings of a size, overridden by those that the user chose."""
    entry = architecture(model)
    settings = dict(entry.paper) if size == "paper" else _SMALL | dict(entry.small)
    backbone = SWIN if chosen.get("backbone") == "swin" else chosen.get("backbone")
    if backbone is not None and not str(backbone).startswith(("resnet", "resnext")):
        settings |= {"frozen_stages": 0, "frozen_norms": False}
    if str(backbone).startswith("swin") and size == "paper":
        settings |= {"optimizer": "adamw", "learning_rate": 1e-4, "weight_decay": 0.05}
    elif str(backbone).startswith("swin"):
        settings |= {"backbone_rate": 0.1}
    if chosen.get("pretrained") is False:  # random features are not worth protecting
        settings |= {
            "frozen_stages": 0,
            "frozen_norms": False,
            "backbone_rate": 1.0,
            "distil_epochs": 0,
        }
    return settings | dict(chosen) | ({"backbone": backbone} if backbone else {})


@dataclass(frozen=True)
class Sizes:
    """What the training split looks like, in pixels at the run's ground resolution."""

    narrow: float  # a tenth of the objects are narrower
    long: float  # a tenth are longer
    longest: float  # a hundredth are longer
    scene: float  # the largest side of any scene


# Coarse steps, so that a few new labels do not change the tiling.
_SCALES = (0.0625, 0.125, 0.1875, 0.25, 0.375, 0.5, 0.625, 0.75, 1.0, 1.25)
NARROW_PIXELS = 9.0  # what `small` makes of narrow objects: two cells of the finest map
SMALL_SAMPLES = 52_000


def _stepped(pixels: float, low: int, high: int, step: int = 32) -> int:
    return min(max(math.ceil(pixels / step) * step, low), high)


def fitted_to_data(settings: Mapping[str, Any], size: str, sizes: Sizes) -> dict[str, Any]:
    """Fill in the scale, tile, overlap and crop that were not set."""
    fitted = dict(settings)
    if size == "small":
        wanted = NARROW_PIXELS / sizes.narrow
        fitted.setdefault(
            "scales", (min(_SCALES, key=lambda scale: abs(math.log(scale / wanted))),)
        )
    scale = max(fitted.get("scales", (1.0,)))
    tile = fitted.setdefault("tile", _stepped(sizes.scene * scale, 64, 1024))
    # Most objects should lie whole in some tile.
    fitted.setdefault(
        "overlap",
        min(_stepped(sizes.longest * scale, 64 if size == "small" else 200, 512, 40), tile // 2),
    )
    if size == "small":
        crop = fitted.setdefault("crop", _stepped(1.3 * sizes.long * scale, 192, 384))
        # Training seldom shows an object whole if it is nearly as long as a crop.
        if crop and crop < tile and sizes.longest * scale > 0.7 * crop:
            fitted.setdefault("halve_from", round(0.7 * crop))
    return fitted


def with_epochs(settings: Mapping[str, Any], model: str, size: str, tiles: int) -> dict[str, Any]:
    """Train `small` on about the same number of samples whatever the data set's size."""
    fitted = dict(settings)
    if size == "small":
        epochs = fitted.setdefault("epochs", min(max(round(SMALL_SAMPLES / tiles), 1), 1000))
        fitted.setdefault("distil_epochs", math.ceil(epochs / 6) if model == "redet" else 0)
    return fitted
