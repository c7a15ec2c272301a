"""A member's settings, as plain dataclasses that need neither torch nor pydantic.

Each group is what one step depends on, so changing a setting reruns that step and what follows.
The defaults here are Oriented R-CNN's and BBAVectors' published ones; `presets` holds the rest.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Literal, TypeVar

Group = TypeVar("Group")


def setting(default: Any, description: str, **limits: float) -> Any:
    """A field with the description and limits (``gt``, ``le``, ...) that the config enforces."""
    finite = {"allow_inf_nan": False} if isinstance(default, float) else {}
    return field(default=default, metadata={"description": description, **finite, **limits})


def group_of(group: type[Group], settings: Mapping[str, Any]) -> Group:
    """Build one of the dataclasses below from the keys that belong to it, without checking them."""
    own = {each.name for each in fields(group)}  # type: ignore[arg-type]
    return group(**{key: value for key, value in settings.items() if key in own})


@dataclass(frozen=True)
class Radiometry:
    """Which bands become red, green and blue, and which of their values become 1 and 255."""

    bands: tuple[int, ...] | None = None
    low: tuple[float, ...] | None = None  # None for 8-bit imagery, which is used as it is
    high: tuple[float, ...] | None = None


@dataclass(frozen=True)
class Tiling:
    tile: int = setting(1024, "Tile side in pixels, after scaling.", ge=32, le=8192)
    overlap: int = setting(200, "Pixels that neighbouring tiles share.", ge=0)
    scales: tuple[float, ...] = setting(
        (1.0,), "Tile pixels per scene pixel. Several values give multi-scale tiles.", min_length=1
    )
    whole_scenes: bool = setting(False, "Resize each scene to fit one tile, whatever its size.")

    def __post_init__(self) -> None:
        object.__setattr__(self, "scales", tuple(self.scales))  # JSON's list could not be hashed


@dataclass(frozen=True)
class Network:
    backbone: str = setting("resnet50.tv_in1k", "A timm model name, or `swin` for Swin-T.")
    frozen_stages: int = setting(
        0, "Early backbone stages that do not learn; a ResNet's stem is the first.", ge=0, le=4
    )
    frozen_norms: bool = setting(False, "Keep the backbone's batch-norm statistics fixed.")
    imagenet_statistics: bool = setting(
        True, "Normalise pixels as the backbone was pretrained; otherwise as x / 255 - 0.5."
    )


@dataclass(frozen=True)
class BBAVectorsNetwork(Network):
    variant: Literal["rh", "r", "wh_theta"] = setting(
        "rh", "The full method, vectors only, or the width-height-angle baseline."
    )
    width: int | None = setting(None, "Upper limit on the neck's channels.", ge=8)
    heatmap_bias: float = setting(-2.19, "The heatmap's logit before training.")
    rotated_threshold: float = setting(
        0.8, "Probability above which the vectors are used, not the upright box.", ge=0, le=1
    )
    stray_cells: int = setting(0, "Random cells near each centre that also learn its box.", ge=0)
    soft_heatmap: bool = setting(False, "Learn box-shaped Gaussians, and not one peak cell each.")
    iou_loss: bool = setting(
        False, "Decode true rectangles, add their IoU to the loss, and weigh errors by box size."
    )


@dataclass(frozen=True)
class RCNNNetwork(Network):
    width: int = setting(256, "Channels of the feature pyramid.", ge=8)
    head_width: int = setting(1024, "Width of the box head's two layers.", ge=8)
    anchor_scale: float = setting(8.0, "Anchor side, in strides.", gt=0)
    anchor_iou: float = setting(0.7, "IoU from which an anchor is positive.", gt=0.3, le=1)
    anchor_claim_iou: float = setting(
        0.3, "IoU from which a label claims its best anchors anyway.", gt=0, le=1
    )
    border_anchors: bool = setting(False, "Also train the anchors that leave the image.")
    anchor_samples: int = setting(256, "Anchors that an image trains on.", ge=2)
    proposals: int = setting(2000, "Proposals an image; a crowded tile gets more.", ge=8)
    roi_samples: int = setting(512, "Proposals that an image trains on.", ge=4)
    jittered_labels: int = setting(0, "Shaken copies of each label among the proposals.", ge=0)
    score_fit: bool = setting(False, "Teach lower scores for refined boxes that fit poorly.")


@dataclass(frozen=True)
class CascadeNetwork(RCNNNetwork):
    enlarge_rois: bool = setting(False, "The second head also pools the ground around its boxes.")
    sharp_angles: bool = setting(
        False, "Weigh angle errors ten times as much, as the published HRSC2016 recipe does."
    )


@dataclass(frozen=True)
class ReDetNetwork(CascadeNetwork):
    depth: Literal[18, 50] = setting(50, "Layers of the equivariant ResNet.")


@dataclass(frozen=True)
class RTMDetNetwork(Network):
    width: int = setting(256, "Channels of the head and of the neck's finest level.", ge=8)
    neck_blocks: int = setting(3, "Blocks in each layer of the neck.", ge=1)


@dataclass(frozen=True)
class Recipe:
    epochs: int = setting(12, "An epoch draws as many samples as there are training tiles.", ge=1)
    batch: int = setting(2, "Samples in each optimiser step.", ge=1)
    accumulate: int = setting(1, "Parts in which a batch is computed, to save memory.", ge=1)
    optimizer: Literal["sgd", "adam", "adamw"] = setting("sgd", "SGD has momentum 0.9.")
    learning_rate: float = setting(0.005, "The peak rate.", gt=0)
    backbone_rate: float = setting(1.0, "The backbone's share of the learning rate.", gt=0)
    weight_decay: float = setting(1e-4, "AdamW spares norms, biases and position tables.", ge=0)
    schedule: Literal["steps", "exponential", "cosine", "flat_cosine"] = setting(
        "steps",
        "A tenth after 2/3 and 11/12 of training; 0.96 an epoch; a cosine; or one from half-way.",
    )
    warmup_steps: int = setting(500, "Linear warm-up, cut to a fifth of a short training.", ge=0)
    clip_norm: float | None = setting(35.0, "Upper limit on the gradient's norm.", gt=0)
    average_weights: bool = setting(True, "Save a moving average of the weights.")
    crop: int | None = setting(
        None, "Train on squares of this side about the objects; null for whole tiles.", ge=32
    )
    rotation: float = setting(0.5, "Share of samples turned by any angle.", ge=0, le=1)
    zoom: float = setting(1.0, "Samples are enlarged or shrunk by up to this factor.", ge=1, le=4)
    colour: Literal["none", "mild", "strong"] = setting(
        "none", "Colour changes; `strong` also shuffles the channels, as BBAVectors does."
    )
    empty_tiles: bool = setting(True, "Also train on tiles that hold no object.")
    min_size: float = setting(
        0.0, "Leave out labels whose envelope is this narrow, in pixels.", ge=0
    )
    patience: int | None = setting(
        None,
        "Stop after so many epochs without a better val AP50, and keep the best weights.",
        ge=1,
    )
    keep_epochs: tuple[int, ...] = setting((), "Epochs whose weights other members may use.")
    distil_epochs: int = setting(
        0, "ReDet: epochs spent first on imitating the pretrained `backbone`'s features.", ge=0
    )
    seed: int = setting(0, "Seeds the weights, the order of samples and the augmentation.", ge=0)


@dataclass(frozen=True)
class Inference:
    score_floor: float = setting(0.01, "The lowest score that is kept.", gt=0, lt=1)
    nms_iou: float = setting(0.1, "NMS inside a tile.", ge=0, le=1)
    box_voting: bool = setting(False, "Average each kept box with those that it suppresses.")
    views: Literal[1, 2, 4, 8] = setting(1, "Flips and quarter turns of each tile, fused.")
    halve_from: float | None = setting(
        None, "Objects this many pixels long are also sought in each tile at half size.", gt=0
    )
    max_detections: int | None = setting(
        None, "A cap for each tile. Tiles that reach it are counted in the log.", ge=1
    )


@dataclass(frozen=True)
class Merging:
    merge_iou: float = setting(0.1, "NMS over a whole scene.", ge=0, le=1)
    align_to_labels: bool = setting(
        False, "Remove the constant shift and size error that the member shows on training scenes."
    )
    mend_seams: bool = setting(
        True, "Prefer whole objects to pieces cut by a tile's edge, and join such pieces."
    )
