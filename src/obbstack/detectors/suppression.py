"""NMS of upright boxes, at fixed shapes."""

import torch
from torch import Tensor

from obbstack.detectors.base import chunk_size
from obbstack.detectors.boxes import upright_iou
from obbstack.detectors.lookup import uses_triton

ROUNDS = 6
STRIP = 128  # columns of IoUs that stay in a CPU's cache


@torch.library.custom_op("obbstack::unbeaten", mutates_args=())
def unbeaten(boxes: Tensor, max_iou: float) -> Tensor:
    from obbstack.detectors.kernels import suppress

    boxes, alive = boxes.mT.contiguous(), boxes.new_ones(boxes.shape[:2], dtype=torch.bool)
    for _ in range(ROUNDS):
        alive = suppress(boxes, alive, max_iou)
    return alive


unbeaten.register_fake(lambda boxes, _: boxes.new_empty(boxes.shape[:2], dtype=torch.bool))


def _by_matrix(boxes: Tensor, max_iou: float) -> Tensor:
    """Only an earlier box can beat a later one, so the matrix is a triangle, built in strips."""
    strips = []
    for first in range(0, boxes.shape[1], STRIP):
        earlier, own = boxes[:, : first + STRIP, None], boxes[:, None, first : first + STRIP]
        strips.append((upright_iou(earlier, own) > max_iou).triu(1 - first).to(boxes.dtype))
    alive = torch.ones_like(boxes[:, None, :, 0])
    with torch.autocast(boxes.device.type, enabled=False):  # it would copy the strips every round
        for _ in range(ROUNDS):
            beaten = torch.cat([alive[..., : strip.shape[1]] @ strip for strip in strips], -1)
            alive = (beaten == 0).to(boxes.dtype)
    return alive[:, 0].bool()


def survives_nms(boxes: Tensor, max_iou: float) -> Tensor:
    """NMS of ``(B, N, 4)`` boxes in falling order of score, as a mask.

    Each round lets the last round's survivors suppress, which reaches greedy NMS exactly unless
    suppressions chain deeper than the rounds. An even count errs towards keeping a box.
    """
    if uses_triton(boxes.device):
        return unbeaten(boxes, max_iou)
    return torch.cat([_by_matrix(x, max_iou) for x in boxes.split(chunk_size(boxes.shape[1] ** 2))])
