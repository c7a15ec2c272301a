"""Finding and opening scenes through GDAL."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import rasterio
from rasterio.errors import NotGeoreferencedWarning, RasterioError
from rasterio.windows import Window

from obbstack.errors import InputError

MAX_SIDE = 200_000
_GDAL_OPTIONS = {
    "GDAL_CACHEMAX": 128 << 20,
    # Listing a folder of thousands of scenes for every scene would take quadratic time.
    "GDAL_DISABLE_READDIR_ON_OPEN": "TRUE",
    # By default GDAL paints the rest of a truncated JPEG grey, and of a truncated PNG black.
    "GDAL_ERROR_ON_LIBJPEG_WARNING": "TRUE",
    "GDAL_PNG_WHOLE_IMAGE_OPTIM": "NO",
}

warnings.filterwarnings("ignore", category=NotGeoreferencedWarning)


@dataclass(frozen=True)
class Scene:
    path: Path
    zoom: float = 1.0  # brings the pixels to the run's ground resolution
    area: str | None = None  # WKT, in pixels, of the only part that is used
    part_of: str | None = None  # the image's own scene name, where splits share the image

    @property
    def has_image(self) -> bool:
        """A run of imported members may have none."""
        return bool(self.path.suffix)


@contextmanager
def _as_displayed(dataset: Any) -> Iterator[Any]:
    """Turn a photograph as its EXIF tag says, since labelling tools show it so. GDAL does not."""
    tag = dataset.get_tag_item("EXIF_Orientation") if dataset.driver == "JPEG" else None
    if tag not in tuple("2345678"):
        yield dataset
        return
    pixels = dataset.read().swapaxes(1, 2) if tag in "5678" else dataset.read()
    pixels = np.flip(
        pixels, tuple(axis for axis, tags in ((1, "3478"), (2, "2367")) if tag in tags)
    )
    count, height, width = pixels.shape
    with rasterio.open("", "w+", "MEM", width, height, count, dtype=pixels.dtype) as turned:
        turned.write(pixels)
        yield turned


@contextmanager
def open_scene(path: Path) -> Iterator[Any]:
    """Open a rasterio dataset. Any failure to read it becomes an error that names the file."""
    try:
        with rasterio.Env(**_GDAL_OPTIONS), rasterio.open(path) as dataset:
            if max(dataset.shape) > MAX_SIDE:
                raise InputError(f"{path}: a scene may have at most {MAX_SIDE:,} pixels a side")
            with _as_displayed(dataset) as displayed:
                yield displayed
    except RasterioError as error:
        raise InputError(f"{path}: unreadable image: {error.__cause__ or error}") from None


class Layout(NamedTuple):
    width: int
    height: int
    bands: int
    dtype: str


def verify(path: Path) -> Layout:
    """Describe an image after reading the last pixels, which a truncated file lacks."""
    with open_scene(path) as dataset:
        for x, y in (
            (0, 0),
            (dataset.width - 1, dataset.height - 1),
        ):  # a BMP ends with its top row
            dataset.read(window=Window(x, y, 1, 1))
        return Layout(dataset.width, dataset.height, dataset.count, dataset.dtypes[0])
