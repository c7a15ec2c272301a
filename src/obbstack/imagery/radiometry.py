"""Turning any scene's pixels into 8-bit RGB, in one way for a whole run."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from rasterio.enums import ColorInterp
from rasterio.windows import Window

from obbstack.arrays import Mask
from obbstack.errors import InputError
from obbstack.imagery.scenes import Layout, open_scene
from obbstack.settings import Radiometry

Pixels = NDArray[np.uint8]
SAMPLED_SCENES = 64


def _read(dataset: Any, bands: Sequence[int] | None, window: Window) -> tuple[NDArray[Any], Mask]:
    """Return ``(1 or 3, H, W)`` values, and the ``(H, W)`` pixels that are nodata."""
    if bands is None:
        bands = (1, 2, 3) if dataset.count >= 3 else (1,)
    if max(bands) > dataset.count:
        raise InputError(
            f"{dataset.name}: has {dataset.count} bands, but band {max(bands)} is used"
        )
    # Arithmetic is many times as fast band by band. Pixels that need none are read as they are used.
    plain = dataset.dtypes[0] == "uint8" and dataset.nodata is None
    shape = window.height, window.width
    out = np.empty((*shape, len(bands)), np.uint8).transpose(2, 0, 1) if plain else None
    values, blank = dataset.read(list(bands), window=window, out=out), np.zeros(shape, bool)
    if dataset.nodata is not None:
        # A real pixel may hit the nodata value in one band, but hardly in all.
        blank = (values == dataset.nodata).all(0)
    if values.dtype.kind == "c":
        values = np.abs(values)
    if values.dtype.kind == "f":
        blank |= ~np.isfinite(values).all(0)
    if dataset.colorinterp[bands[0] - 1] == ColorInterp.palette:
        colours = dataset.colormap(bands[0])
        palette = np.array([colours[k][:3] for k in range(len(colours))], np.uint8)
        values = palette.T.take(values[0], axis=1, mode="clip")
    return values, blank


def read_rgb(dataset: Any, radiometry: Radiometry, window: Window) -> Pixels:
    """Read ``(H, W, 3)`` pixels. Nodata is black."""
    values, blank = _read(dataset, radiometry.bands, window)
    if (values.dtype == np.uint8) != (radiometry.low is None):
        trained = "8-bit" if radiometry.low is None else "deeper than 8 bits"
        raise InputError(
            f"{dataset.name}: has {dataset.dtypes[0]} pixels, but the training scenes are {trained}"
        )
    if radiometry.low is not None:
        low, high = np.array([radiometry.low, radiometry.high], np.float32)[..., None, None]
        if len(low) != len(values):
            raise InputError(
                f"{dataset.name}: gives {len(values)} bands, the training scenes {len(low)}"
            )
        np.copyto(values, 0, where=blank)
        stretched = values - low
        stretched *= 254 / (high - low)
        stretched += 1.5
        values = stretched.clip(1, 255, out=stretched).astype(np.uint8)
    if blank.any():
        values *= ~blank
    pixels: Pixels = values.transpose(1, 2, 0)
    if len(values) == 3 and pixels.flags.c_contiguous:
        return pixels
    return np.stack(list(np.broadcast_to(values, (3, *blank.shape))), axis=2)


def require_alike(layouts: Mapping[Path, Layout], bands: Sequence[int] | None) -> None:
    """Refuse scenes that one stretch cannot serve. In 8 bits, grey and colour may be mixed."""

    def kind(layout: Layout) -> tuple[bool, bool]:
        return (
            layout.dtype == "uint8",
            layout.dtype != "uint8" and bands is None and layout.bands < 3,
        )

    first, usual = next(iter(layouts.items()))
    for path, layout in layouts.items():
        if bands and max(bands) > layout.bands:
            raise InputError(f"{path}: has {layout.bands} bands, but band {max(bands)} is used")
        if kind(layout) != kind(usual):
            raise InputError(
                f"{path}: has {layout.bands} bands of {layout.dtype}, "
                f"but {first} has {usual.bands} of {usual.dtype}"
            )


def _sample(path: Path, bands: Sequence[int] | None) -> NDArray[Any] | None:
    """Return valid pixels ``(N, bands)`` from windows across a scene, or None if it is 8-bit."""
    with open_scene(path) as dataset:
        if _read(dataset, bands, Window(0, 0, 1, 1))[0].dtype == np.uint8:
            return None
        height, width = (min(side, 96) for side in dataset.shape)
        parts = [
            _read(dataset, bands, Window(int(x), int(y), width, height))
            for y in np.unique(np.linspace(0, dataset.height - height, 8).round())
            for x in np.unique(np.linspace(0, dataset.width - width, 8).round())
        ]
    return np.concatenate([values[:, ~blank].T[::3] for values, blank in parts])


def measure_radiometry(paths: Sequence[Path], bands: Sequence[int] | None = None) -> Radiometry:
    """Choose the stretch that clips a thousandth of the valid pixels at each end."""
    chosen = tuple(bands) if bands else None
    paths = paths[:: -(-len(paths) // SAMPLED_SCENES)]
    first = _sample(paths[0], chosen)
    if first is None:
        return Radiometry(chosen)
    samples = [first, *(_sample(path, chosen) for path in paths[1:])]
    pooled = np.concatenate([sample for sample in samples if sample is not None]).astype(np.float64)
    if not len(pooled):
        raise InputError(f"{paths[0]}: found only nodata in the training scenes")
    low, high = np.quantile(pooled, [0.001, 0.999], axis=0)
    return Radiometry(
        chosen, tuple(low.tolist()), tuple(np.where(high > low, high, low + 1).tolist())
    )
