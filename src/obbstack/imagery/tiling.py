"""Writing a split's tiles."""

import json
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import shapely
from rasterio import Affine
from rasterio.features import geometry_mask

from obbstack.files import replacing
from obbstack.imagery.cutting import assign_labels, read_tiles
from obbstack.imagery.grid import Tile, tile_grid
from obbstack.imagery.radiometry import Pixels
from obbstack.imagery.scenes import Scene, open_scene
from obbstack.imagery.store import SCHEMA, pack, pixels_beside
from obbstack.progress import Progress
from obbstack.settings import Radiometry, Tiling
from obbstack.table import Boxes

MOST_WAITING = 32  # tiles of one scene that are cut but not yet written


def _blanked(pixels: Pixels, tile: Tile, area: Any) -> Pixels:
    """Black out what lies outside the area, so that unlabelled ground is not taught as background."""
    if area.contains(shapely.box(tile.x, tile.y, tile.x + tile.width, tile.y + tile.height)):
        return pixels
    place = Affine(1 / tile.scale, 0, tile.x, 0, 1 / tile.scale, tile.y)
    return pixels * geometry_mask([area], tile.shape, place, invert=True)[..., None]


def tiles_of(scene: Scene, width: int, height: int, tiling: Tiling) -> list[Tile]:
    tiles = tile_grid(width, height, tiling, scene.zoom)
    if scene.area is None:
        return tiles
    x, y, w, h, _ = np.array(tiles).T
    inside = (
        shapely.area(
            shapely.intersection(shapely.from_wkt(scene.area), shapely.box(x, y, x + w, y + h))
        )
        > 0
    )
    return list(compress(tiles, inside))


def scene_tiles(
    scene: Scene, tiling: Tiling, radiometry: Radiometry, labels: Boxes | None = None
) -> Iterator[tuple[dict[str, Any], Pixels]]:
    """Yield each tile's index entry and pixels, but for tiles of nodata. ``labels`` are this scene's."""
    with open_scene(scene.path) as dataset:
        height, width = dataset.shape
    tiles, area = tiles_of(scene, width, height, tiling), shapely.from_wkt(scene.area)
    if not tiles:
        return
    owner, objects = np.empty(0, np.int64), np.empty((0, 6), np.float32)
    if labels is not None:
        owner, row, rectangles = assign_labels(labels.corners, tiles)
        objects = np.column_stack([rectangles, labels.label[row]]).astype(np.float32)
    per_tile = np.split(objects, np.searchsorted(owner, np.arange(1, len(tiles))))
    for tile, held, pixels in zip(
        tiles, per_tile, read_tiles(scene.path, tiles, radiometry), strict=True
    ):
        shown = pixels if area is None else _blanked(pixels, tile, area)
        if not shown.any():
            continue
        rows, columns = tile.shape
        sizes = {"rows": rows, "columns": columns, "scene_width": width, "scene_height": height}
        yield tile._asdict() | sizes | {"objects": held.ravel()}, shown


def write_tiles(
    scenes: Mapping[str, Scene],
    tiling: Tiling,
    radiometry: Radiometry,
    index: Path,
    labels: Boxes | None = None,
    threads: int = 1,
) -> None:
    """Tile the named scenes into ``index`` and the pixel file beside it."""
    own = {} if labels is None else dict(labels.by_scene())
    progress, lock = Progress("scenes tiled", len(scenes)), threading.Lock()
    with replacing(index) as new_index, replacing(pixels_beside(index)) as new_pixels:
        # Packing has its own threads, so that even a single huge scene is decoded and packed at once.
        packers, pool = ThreadPoolExecutor(threads), ThreadPoolExecutor(threads)
        with new_pixels.open("wb") as file, packers, pool:

            def store(entry: dict[str, Any], pixels: Pixels) -> dict[str, Any]:
                packed = pack(pixels)
                with lock:
                    entry |= {"offset": file.tell(), "length": len(packed)}
                    file.write(packed)
                return entry

            def cut(number: int, name: str) -> list[dict[str, Any]]:
                stored = []
                for entry, pixels in scene_tiles(scenes[name], tiling, radiometry, own.get(name)):
                    stored.append(packers.submit(store, entry | {"scene": number}, pixels))
                    if len(stored) > MOST_WAITING:
                        stored[-MOST_WAITING].result()
                return [each.result() for each in stored]

            everything = []
            for done, entries in enumerate(pool.map(cut, range(len(scenes)), scenes), 1):
                everything += entries
                progress.update(done)
        classes = labels.classes if labels is not None else ()
        names = {"scenes": list(scenes), "classes": classes, "tile": tiling.tile}
        schema = SCHEMA.with_metadata({"obbstack": json.dumps(names)})
        pq.write_table(pa.Table.from_pylist(everything, schema), new_index)
