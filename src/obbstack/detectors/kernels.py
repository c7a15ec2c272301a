"""The Triton kernels behind `lookup.blend_rows` and `suppression.survives_nms`."""

import triton
import triton.language as tl
from torch import Tensor

SUMS_IN_A_ROW = 7  # neighbouring bins read the same cells, which one warp then finds in its cache


@triton.jit  # type: ignore[untyped-decorator]
def _visit(  # type: ignore[no-untyped-def]
    table, rows, weights, sums, count,
    WIDTH: tl.constexpr, TAPS: tl.constexpr, BACK: tl.constexpr,
    SUMS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    for k in range(SUMS):
        number = tl.program_id(0).to(tl.int64) * SUMS + k
        real = (number < count) & (column < WIDTH)
        if BACK:
            total = tl.load(sums + number * WIDTH + column, real, 0.0).to(tl.float32)
        else:
            total = tl.full((COLUMNS,), 0.0, tl.float32)
        for tap in tl.static_range(TAPS):
            row = tl.load(rows + number * TAPS + tap, number < count, 0).to(tl.int64)
            weight = tl.load(weights + number * TAPS + tap, number < count, 0.0)
            cells = table + row * WIDTH + column
            if BACK:
                if weight != 0:  # or all that lies outside the maps would queue at row 0
                    tl.atomic_add(cells, weight * total, real, sem="relaxed")
            else:
                total += weight * tl.load(cells, real, 0.0).to(tl.float32)
        if not BACK:
            tl.store(sums + number * WIDTH + column, total, real)


def visit(table: Tensor, rows: Tensor, weights: Tensor, sums: Tensor, back: bool) -> None:
    """Fill ``sums`` from the table's rows or, with ``back``, add them into those rows."""
    (count, taps), width = rows.shape, table.shape[1]
    # One warp, of which each thread moves 16 bytes of the table at a time.
    columns = min(triton.next_power_of_2(width), 32 * 16 // table.element_size())
    grid = triton.cdiv(count, SUMS_IN_A_ROW), triton.cdiv(width, columns)
    constants = width, taps, back, SUMS_IN_A_ROW, columns
    _visit[grid](table, rows, weights, sums, count, *constants, num_warps=1)


@triton.jit  # type: ignore[untyped-decorator]
def _suppress(  # type: ignore[no-untyped-def]
    boxes, alive, survivors, count, share, OWN: tl.constexpr, RIVALS: tl.constexpr
):
    boxes += tl.program_id(1) * 4 * count
    group = tl.program_id(1) * count
    own = tl.program_id(0) * OWN + tl.arange(0, OWN)
    real = own < count
    x, y = tl.load(boxes + own, real, 0.0), tl.load(boxes + count + own, real, 0.0)
    w, h = tl.load(boxes + 2 * count + own, real, 0.0), tl.load(boxes + 3 * count + own, real, 0.0)
    excess = tl.full((OWN, RIVALS), 0.0, tl.float32)
    for first in range(0, (tl.program_id(0) + 1) * OWN, RIVALS):
        rival = first + tl.arange(0, RIVALS)[None, :]
        there = rival < count
        u, v = tl.load(boxes + rival, there, 0.0), tl.load(boxes + count + rival, there, 0.0)
        a = tl.load(boxes + 2 * count + rival, there, 0.0)
        b = tl.load(boxes + 3 * count + rival, there, 0.0)
        wide = tl.minimum((w[:, None] + a) / 2 - tl.abs(x[:, None] - u), tl.minimum(w[:, None], a))
        high = tl.minimum((h[:, None] + b) / 2 - tl.abs(y[:, None] - v), tl.minimum(h[:, None], b))
        over = tl.maximum(wide, 0.0) * high - share * ((w * h)[:, None] + a * b)
        counts = (rival < own[:, None]) & (tl.load(alive + group + rival, there, 0) != 0)
        excess = tl.maximum(excess, tl.where(counts, over, 0.0))
    tl.store(survivors + group + own, tl.max(excess, 1) <= 0, real)


def suppress(boxes: Tensor, alive: Tensor, max_iou: float) -> Tensor:
    """Which of ``(B, 4, N)`` boxes no earlier one that is alive overlaps by more than ``max_iou``."""
    survivors, (groups, count) = alive.new_empty(alive.shape), alive.shape
    share = max_iou / (1 + max_iou)  # the same limit, as a share of the two areas' sum
    _suppress[triton.cdiv(count, 64), groups](boxes, alive, survivors, count, share, 64, 32)
    return survivors
