"""Where a scene's pixels lie on the ground."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import shapely
from rasterio import warp
from rasterio.crs import CRS

from obbstack.arrays import Floats
from obbstack.errors import InputError
from obbstack.geometry.rectangles import to_rectangles
from obbstack.imagery.scenes import open_scene

LONGITUDE_LATITUDE = CRS.from_epsg(4326)


def reproject(points: Floats, source: CRS, target: CRS) -> Floats:
    if source == target or not points.size:
        return points
    return np.stack(warp.transform(source, target, *points.reshape(-1, 2).T), axis=1).reshape(
        points.shape
    )


@dataclass(frozen=True)
class Ground:
    crs: CRS
    affine: Floats  # (2, 3), from pixels to the CRS
    width: int
    height: int

    def to_map(self, pixels: Floats) -> Floats:
        return pixels @ self.affine[:, :2].T + self.affine[:, 2]

    def to_pixels(self, points: Floats, crs: CRS) -> Floats:
        shifted = reproject(points, crs, self.crs) - self.affine[:, 2]
        return shifted @ np.linalg.inv(self.affine[:, :2]).T

    def footprint(self, crs: CRS) -> Any:
        outline = shapely.box(0, 0, self.width, self.height).segmentize(
            max(self.width, self.height) / 16
        )
        return shapely.transform(outline, lambda xy: reproject(self.to_map(xy), self.crs, crs))

    @cached_property
    def _middle(self) -> Floats:
        """The central pixel's corners."""
        return (
            np.array([[[0, 0], [1, 0], [1, 1], [0, 1]]]) + np.array([self.width, self.height]) / 2
        )

    @cached_property
    def metric(self) -> CRS:
        """The raster's own CRS if its units are metres on the ground, else a local one that is."""
        middle = self.to_map(self._middle)
        longitude, latitude = reproject(middle, self.crs, LONGITUDE_LATITUDE)[0, 0]
        local = CRS.from_proj4(f"+proj=tmerc +lon_0={longitude} +lat_0={latitude} +datum=WGS84")
        true, own = (
            np.linalg.norm(np.diff(x[0], axis=0), axis=1)
            for x in (reproject(middle, self.crs, local), middle)
        )
        return self.crs if np.allclose(own, true, rtol=0.003, atol=0) else local

    def measure(self, corners: Floats) -> Floats:
        """Return length and width in metres, and bearing from grid north in [0, 180) degrees."""
        rectangles = to_rectangles(reproject(self.to_map(corners), self.crs, self.metric))
        return np.column_stack([rectangles[:, 2:4], (90 - np.degrees(rectangles[:, 4])) % 180])

    @property
    def resolution(self) -> float:
        """Metres a pixel."""
        return float(np.sqrt(self.measure(self._middle)[0, :2].prod()))


def find_ground(path: Path) -> Ground | None:
    with open_scene(path) as dataset:
        if not dataset.crs or dataset.transform.is_identity:
            return None
        return Ground(
            dataset.crs,
            np.array(dataset.transform[:6]).reshape(2, 3),
            dataset.width,
            dataset.height,
        )


def read_ground(path: Path) -> Ground:
    if (ground := find_ground(path)) is None:
        raise InputError(f"{path}: has no CRS or no geotransform, so it has no place on a map")
    return ground
