"""Feature maps as one table of cells, read only where a loss or a detection needs them."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from obbstack.detectors.boxes import rotate
from obbstack.detectors.lookup import as_table, blend_rows
from obbstack.detectors.rectified import conv_relu


def plus_doubled(fine: Tensor, coarse: Tensor) -> Tensor:
    """Add each coarse cell to the four fine ones below it.

    Here and in `doubled`, `F.interpolate` would work in float32 and scatter its gradient atomically.
    """
    batch, channels, height, width = coarse.shape
    total = fine.permute(0, 2, 3, 1).reshape(batch, height, 2, width, 2, channels)
    total = total + coarse.permute(0, 2, 3, 1)[:, :, None, :, None]
    return total.reshape(batch, 2 * height, 2 * width, channels).permute(0, 3, 1, 2)


def doubled(x: Tensor, bilinear: bool = False) -> Tensor:
    """Enlarge a map to twice its height and width."""
    x = x.permute(0, 2, 3, 1)
    for axis in (2, 1):
        halves, last = [x, x], x.shape[axis] - 1
        if bilinear:
            before = torch.cat([x.narrow(axis, 0, 1), x.narrow(axis, 0, last)], axis)
            after = torch.cat([x.narrow(axis, 1, last), x.narrow(axis, last, 1)], axis)
            halves = [x.lerp(before, 0.25), x.lerp(after, 0.25)]
        x = torch.stack(halves, axis + 1).flatten(axis, axis + 1)
    return x.permute(0, 3, 1, 2)


class FeaturePyramid(nn.Module):
    """The FPN: maps at strides 4 to 32 in, maps of one width at strides 4 to 64 out."""

    def __init__(
        self, channels: Sequence[int], width: int, conv: Callable[..., nn.Module] = nn.Conv2d
    ) -> None:
        super().__init__()
        self.lateral = nn.ModuleList(conv(count, width, 1) for count in channels)
        self.smooth = nn.ModuleList(conv(width, width, 3, padding=1) for _ in channels)
        for layer in self.modules():
            initialise(layer)

    def forward(self, maps: list[Tensor]) -> list[Tensor]:
        sums = [lateral(x) for lateral, x in zip(self.lateral, maps, strict=True)]
        for level in range(len(sums) - 2, -1, -1):
            sums[level] = plus_doubled(sums[level], sums[level + 1])
        levels = [smooth(x) for smooth, x in zip(self.smooth, sums, strict=True)]
        return [*levels, levels[-1][..., ::2, ::2]]


def initialise(layer: nn.Module, std: float | None = None) -> None:
    """Give a convolution or linear layer normal weights, or else Xavier's, and no bias."""
    if isinstance(layer, nn.Conv2d | nn.Linear):
        if std is None:
            nn.init.xavier_uniform_(layer.weight)
        else:
            nn.init.normal_(layer.weight, std=std)
        if layer.bias is not None:
            nn.init.zeros_(layer.bias)


def flatten(maps: Sequence[Tensor]) -> Tensor:
    """Return ``(B, cells, C)``: level after level, each row by row."""
    return torch.cat([x.permute(0, 2, 3, 1).flatten(1, 2) for x in maps], 1)


class Cells:
    """The cells of a batch's maps, whose strides double from 4."""

    def __init__(self, maps: Sequence[Tensor]) -> None:
        self.table = as_table(flatten(maps))
        self.shapes = [(x.shape[2], x.shape[3]) for x in maps]
        self.starts = [sum(h * w for h, w in self.shapes[:level]) for level in range(len(maps))]

    def _of_level(self, level: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return start, height and width, chosen on the device so that nothing is uploaded."""
        start = height = width = torch.zeros_like(level)
        for k, (first, (h, w)) in enumerate(zip(self.starts, self.shapes, strict=True)):
            here = (level == k).to(level.dtype)
            start, height, width = start + here * first, height + here * h, width + here * w
        return start, height, width

    def _rows(self, level: Tensor, row: Tensor, column: Tensor) -> tuple[Tensor, Tensor]:
        """Return rows of the whole batch's table, and whether each cell is inside its map."""
        start, height, width = self._of_level(level)
        batch, cells, _ = self.table.shape
        image = torch.arange(batch, device=level.device, dtype=level.dtype)
        image = image.view(-1, *[1] * (level.dim() - 1))
        inside = ((row >= 0) & (row < height)) & ((column >= 0) & (column < width))
        return (image * cells + start + row * width + column) * inside, inside

    def patches(self, cell: Tensor, radius: int) -> tuple[Tensor, Tensor]:
        """Cut zero-padded squares about cells ``(B, N)``.

        Returns ``(B * N, C, side, side)`` and the mask ``(B * N, 1, side, side)`` of real cells.
        """
        cell = cell[..., None, None]
        level = torch.stack([cell >= start for start in self.starts]).sum(0) - 1
        start, _, width = self._of_level(level)
        steps = torch.arange(-radius, radius + 1, device=cell.device)
        row, column = (cell - start) // width + steps[:, None], (cell - start) % width + steps
        rows, inside = self._rows(level, row, column)
        values = blend_rows(self.table.flatten(0, 1), rows.view(-1, 1), inside.view(-1, 1).float())
        inside = inside.flatten(0, 1)
        return values.view(*inside.shape, -1).permute(0, 3, 1, 2), inside[:, None]

    def roi_align(self, rois: Tensor, level: Tensor, bins: int = 7, samples: int = 2) -> Tensor:
        """Rotated RoIAlign of ``(B, R, 5)`` boxes, each from its level: ``(B, R, bins, bins, C)``.

        Columns run along ``w``. A bin is the mean of ``samples`` squared bilinear samples, with
        zeros outside the map, taken as one weighted sum of table rows.
        """
        level = level.int()[..., None]
        x, y, w, h, angle = rois[..., None, :].unbind(-1)
        # All of a box's samples lie along one axis, bin by bin: short axes are slow to run over.
        steps = (torch.arange(bins * samples, device=rois.device) + 0.5) / (bins * samples) - 0.5
        steps = steps.view(bins, samples)
        across, along = torch.broadcast_tensors(steps[:, None, :, None], steps[:, None])
        dx, dy = rotate(along.flatten() * w, across.flatten() * h, angle)
        stride = 4 * 2**level
        column, row = (x + dx) / stride - 0.5, (y + dy) / stride - 0.5
        left, top = column.floor(), row.floor()
        pair = torch.arange(2, device=rois.device, dtype=torch.int32).view(2, 1, 1, 1)
        weight_x, weight_y = 1 - (column - left - pair).abs(), 1 - (row - top - pair).abs()
        rows, inside = self._rows(level, (top.int() + pair)[:, None], left.int() + pair)
        weights = weight_x * (weight_y / samples**2)[:, None] * inside
        rows, weights = (x.movedim((0, 1), (-2, -1)) for x in (rows, weights))
        taps = 4 * samples**2
        pooled = blend_rows(
            self.table.flatten(0, 1), rows.reshape(-1, taps), weights.reshape(-1, taps)
        )
        return pooled.view(*rois.shape[:2], bins, bins, -1)


class Head(nn.Module):
    """A 3 x 3 convolution, ReLU and an output convolution, run densely or at chosen cells."""

    def __init__(self, width: int, hidden: int, outputs: int, kernel: int = 1) -> None:
        super().__init__()
        self.radius = 1 + kernel // 2
        self.hidden = nn.Conv2d(width, hidden, 3, padding=1)
        self.output = nn.Conv2d(hidden, outputs, kernel, padding=kernel // 2)

    def forward(self, x: Tensor) -> Tensor:
        return self.output.forward(conv_relu(self.hidden, x)).float()

    def at(self, patches: Tensor, inside: Tensor) -> Tensor:
        """Return the dense result ``(N, outputs)`` at the centres of ``Cells.patches``."""
        side = patches.shape[-1]
        margin = side // 2 - self.radius
        outer, inner = slice(margin, side - margin), slice(margin + 1, side - margin - 1)
        hidden = F.conv2d(patches[..., outer, outer], self.hidden.weight, self.hidden.bias).relu()
        # The dense output convolution sees zeros beyond the map, not the hidden layer's bias.
        hidden = (hidden * inside[..., inner, inner]).flatten(1)
        # Box coordinates need more than bfloat16's three digits.
        with torch.autocast(patches.device.type, enabled=False):
            return F.linear(hidden.float(), self.output.weight.flatten(1), self.output.bias)
