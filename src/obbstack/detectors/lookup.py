"""Weighted sums of a table's rows: all that RoIAlign and the sparse heads ask of the device."""

import os
import shutil
import sysconfig
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

# Triton builds a launcher in C for each kernel, and obbstack must also work without a compiler.
HAS_TRITON = bool(
    find_spec("triton")
    and any(map(shutil.which, (os.environ.get("CC", "gcc"), "clang")))
    and Path(sysconfig.get_path("include"), "Python.h").exists()
)


def uses_triton(device: torch.device) -> bool:
    """Triton's atomic sums are not repeatable, so the deterministic mode goes without."""
    return HAS_TRITON and device.type == "cuda" and not torch.are_deterministic_algorithms_enabled()


@torch.library.custom_op("obbstack::blend", mutates_args=())
def blend(table: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    from obbstack.detectors.kernels import visit

    sums = table.new_empty(len(rows), table.shape[1])
    visit(table.contiguous(), rows.contiguous(), weights.contiguous(), sums, back=False)
    return sums


@torch.library.custom_op("obbstack::spread", mutates_args=())
def spread(sums: Tensor, rows: Tensor, weights: Tensor, length: int) -> Tensor:
    from obbstack.detectors.kernels import visit

    table = weights.new_zeros(length, sums.shape[1])
    visit(table, rows.contiguous(), weights.contiguous(), sums.contiguous(), back=True)
    return table


@blend.register_kernel("cpu")
def _blend_on_cpu(table: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    return F.embedding_bag(rows, table.detach(), per_sample_weights=weights, mode="sum")


@spread.register_kernel("cpu")
def _spread_on_cpu(sums: Tensor, rows: Tensor, weights: Tensor, length: int) -> Tensor:
    """Each row's gradient is a weighted sum too, and quicker as one than by torch's own backward."""
    rows, order = rows.flatten().sort(stable=True)
    counts = rows.bincount(minlength=length)
    return F.embedding_bag(
        order // weights.shape[1], sums.contiguous(), counts.cumsum(0) - counts, mode="sum",
        per_sample_weights=weights.flatten().index_select(0, order),
    )  # fmt: skip


def _remember(ctx: Any, inputs: tuple[Tensor, Tensor, Tensor], output: Tensor) -> None:
    ctx.length = inputs[0].shape[0]
    ctx.save_for_backward(*inputs[1:])


def _backward(ctx: Any, sums: Tensor) -> tuple[Tensor, None, None]:
    return spread(sums, *ctx.saved_tensors, ctx.length).to(sums.dtype), None, None


blend.register_fake(lambda table, rows, _: table.new_empty(rows.shape[0], table.shape[1]))
spread.register_fake(lambda sums, _, weights, length: weights.new_empty(length, sums.shape[1]))
blend.register_autograd(_backward, setup_context=_remember)


def as_table(values: Tensor) -> Tensor:
    """Many small gradients add up in each row, which takes float32. The kernel sees to that itself."""
    return values if uses_triton(values.device) else values.float()


def blend_rows(table: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    """Return ``(N, C)`` sums of ``(N, taps)`` rows, each times its float32 weight."""
    if table.is_cpu or uses_triton(table.device):
        return blend(table, rows.int(), weights)
    return F.embedding_bag(rows, table, per_sample_weights=weights, mode="sum")
