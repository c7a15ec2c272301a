"""The Triton kernel behind `lookup.blend_rows`."""

import triton
import triton.language as tl
from torch import Tensor

SUMS_IN_A_ROW = 7  # neighbouring bins read the same cells, which one warp then finds in its cache


@triton.jit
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
