"""NMS of upright boxes, at fixed shapes."""

import torch
from torch import Tensor

from obbstack.detectors.base import chunk_size
from obbstack.detectors.boxes import upright_iou
from obbstack.detectors.lookup import uses_triton

ROUNDS = 6


@torch.library.custom_op("obbstack::unbeaten", mutates_args=())
def unbeaten(boxes: Tensor, max_iou: float) -> Tensor:
    from obbstack.detectors.kernels import suppress

    boxes, alive = boxes.mT.contiguous(), boxes.new_ones(boxes.shape[:2], dtype=torch.bool)
    for _ in range(ROUNDS):
        alive = suppress(boxes, alive, max_iou)
    return alive


unbeaten.register_fake(lambda boxes, _: boxes.new_empty(boxes.shape[:2], dtype=torch.bool))


def _by_matrix(boxes: Tensor, max_iou: float) -> Tensor:
    beats = (upright_iou(boxes[:, :, None], boxes[:, None]) > max_iou).triu(1).to(boxes.dtype)
    alive = torch.ones_like(beats[:, :1])
    for _ in range(ROUNDS):
        alive = (alive @ beats == 0).to(beats.dtype)
    return alive[:, 0].bool()


def survives_nms(boxes: Tensor, max_iou: float) -> Tensor:
    """NMS of ``(B, N, 4)`` boxes in falling order of score, as a mask.

    Each round lets the last round's survivors suppress, which reaches greedy NMS exactly unless
    suppressions chain deeper than the rounds. An even count errs towards keeping a box.
    """
    if uses_triton(boxes.device):
        return unbeaten(boxes, max_iou)
    return torch.cat([_by_matrix(x, max_iou) for x in boxes.split(chunk_size(boxes.shape[1] ** 2))])
