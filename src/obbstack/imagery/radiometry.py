"""Turning any scene's pixels into 8-bit RGB, in one way for a whole run."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from rasterio.enums import ColorInterp
from rasterio.windows import Window

from obbstack.errors import InputError
from obbstack.imagery.scenes import Layout, open_scene
from obbstack.settings import Radiometry

Pixels = NDArray[np.uint8]
SAMPLED_SCENES = 64


def _read(dataset: Any, bands: Sequence[int] | None, window: Window) -> np.ma.MaskedArray:
    """Return ``(H, W, 1 or 3)`` values with nodata masked."""
    if bands is None:
        bands = (1, 2, 3) if dataset.count >= 3 else (1,)
    if max(bands) > dataset.count:
        raise InputError(
            f"{dataset.name}: has {dataset.count} bands, but band {max(bands)} is used"
        )
    values = np.empty(
        (window.height, window.width, len(bands)), dataset.dtypes[0].replace("_int16", "64")
    )
    dataset.read(list(bands), window=window, out=values.transpose(2, 0, 1))
    blank: Any = False
    if dataset.nodata is not None:
        # A real pixel may hit the nodata value in one band, but hardly in all.
        blank = (values == dataset.nodata).all(2, keepdims=True)
    if values.dtype.kind == "c":
        values = np.abs(values)
    if values.dtype.kind == "f":
        blank = blank | ~np.isfinite(values).all(2, keepdims=True)
    if dataset.colorinterp[bands[0] - 1] == ColorInterp.palette:
        colours = dataset.colormap(bands[0])
        palette = np.array([colours[k][:3] for k in range(len(colours))], np.uint8)
        values = palette.take(values[..., 0], axis=0, mode="clip")
    mask = np.broadcast_to(blank, values.shape) if np.any(blank) else np.ma.nomask
    return np.ma.MaskedArray(values, mask)


def read_rgb(dataset: Any, radiometry: Radiometry, window: Window) -> Pixels:
    """Read ``(H, W, 3)`` pixels. Nodata is black."""
    values = _read(dataset, radiometry.bands, window)
    if (values.dtype == np.uint8) != (radiometry.low is None):
        trained = "8-bit" if radiometry.low is None else "deeper than 8 bits"
        raise InputError(
            f"{dataset.name}: has {dataset.dtypes[0]} pixels, but the training scenes are {trained}"
        )
    pixels = values.data
    if radiometry.low is not None:
        low, high = np.array(radiometry.low, np.float32), np.array(radiometry.high, np.float32)
        if len(low) != pixels.shape[2]:
            raise InputError(
                f"{dataset.name}: gives {pixels.shape[2]} bands, the training scenes {len(low)}"
            )
        stretched = (values.filled(0) - low) * (254 / (high - low)) + 1.5
        pixels = stretched.clip(1, 255, out=stretched).astype(np.uint8)
    if values.mask is not np.ma.nomask:
        pixels = pixels * ~values.mask
    return pixels if pixels.shape[2] == 3 else pixels.repeat(3, 2)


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
        if _read(dataset, bands, Window(0, 0, 1, 1)).dtype == np.uint8:
            return None
        height, width = (min(side, 96) for side in dataset.shape)
        parts = [
            _read(dataset, bands, Window(int(x), int(y), width, height))
            for y in np.unique(np.linspace(0, dataset.height - height, 8).round())
            for x in np.unique(np.linspace(0, dataset.width - width, 8).round())
        ]
    return np.concatenate([part.compressed().reshape(-1, part.shape[2])[::3] for part in parts])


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
