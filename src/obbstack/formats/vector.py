"""Map layers: anything that GDAL reads in, GeoPackage and GeoJSON out."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyogrio
import pyogrio.raw
import shapely
from pyogrio.errors import DataLayerError, DataSourceError
from rasterio.crs import CRS

from obbstack.errors import InputError, suggest
from obbstack.formats.options import Options
from obbstack.formats.rows import Rows, located
from obbstack.imagery.ground import LONGITUDE_LATITUDE, Ground, read_ground, reproject
from obbstack.progress import log
from obbstack.table import Boxes

CLASS_COLUMNS = ("class", "label", "class_name", "classname", "category", "type", "name")


class Layer(NamedTuple):
    crs: CRS
    shapes: Any
    fields: dict[str, Any]
    ids: Any


def read_layer(path: Path, name: str | None = None) -> Layer:
    try:
        names = [layer for layer, kind in pyogrio.list_layers(path) if kind]
        if name is None and len(names) > 1:
            raise InputError(
                f"{path}: has several layers; name one with `layer`: {', '.join(names)}"
            )
        if not names or (name is not None and name not in names):
            raise InputError(
                f"{path}: has no layer '{name or 'with shapes'}'. {suggest(name or '', names)}"
            )
        meta, ids, shapes, values = pyogrio.raw.read(
            path, name or names[0], force_2d=True, return_fids=True
        )
    except (DataSourceError, DataLayerError) as error:
        raise InputError(f"{path}: not a readable map layer: {error}") from None
    if not meta["crs"] or "Undefined" in meta["crs"][:40]:
        raise InputError(f"{path}: the layer has no CRS; assign one (a shapefile needs its .prj)")
    fields = dict(zip(meta["fields"], values, strict=True))
    return Layer(
        CRS.from_user_input(meta["crs"]), shapely.from_wkb(shapes, on_invalid="ignore"), fields, ids
    )


def on_images(layer: Layer, options: Options, path: Path) -> Iterator[tuple[str, Ground, Any, Any]]:
    """Yield each scene, its ground, the features that touch it and their shapes in its pixels."""
    tree, touched = shapely.STRtree(layer.shapes), not len(layer.shapes)
    for scene, image in options.images.items():
        ground = read_ground(image)
        features = np.sort(tree.query(ground.footprint(layer.crs), predicate="intersects"))
        touched |= len(features) > 0
        pixels = shapely.transform(
            layer.shapes[features], lambda xy, g=ground: g.to_pixels(xy, layer.crs)
        )
        yield scene, ground, features, pixels
    if not touched:
        raise InputError(
            f"{path}: no shape touches any raster. The layer is in {layer.crs.to_string()[:60]}, around "
            f"{np.round(shapely.total_bounds(layer.shapes), 3).tolist()}; check that this is its CRS."
        )


def _class_column(layer: Layer, options: Options, path: Path) -> Any:
    by_lower = {name.lower(): name for name in layer.fields}
    if (wanted := options.class_column) is not None:
        if wanted.lower() not in by_lower:
            raise InputError(f"{path}: has no column '{wanted}'. {suggest(wanted, layer.fields)}")
        return layer.fields[by_lower[wanted.lower()]]
    used = [
        name
        for name, values in layer.fields.items()
        if 2 * sum(x not in (None, "") for x in values) > len(values)
    ]
    filled = [name for name in CLASS_COLUMNS if by_lower.get(name) in used]
    texts = [name for name in used if layer.fields[name].dtype == object]
    if filled or len(texts) == 1:
        found = by_lower[filled[0]] if filled else texts[0]
        log.info("%s: classes come from the column '%s'", path, found)
        return layer.fields[found]
    if options.classes and len(options.classes) == 1:
        return np.full(len(layer.shapes), options.classes[0], object)
    if texts or set(by_lower) - {"id", "fid"}:
        raise InputError(
            f"{path}: name the class column with `class_column`: {', '.join(texts or layer.fields)}"
        )
    return np.full(len(layer.shapes), "object", object)


def read(path: Path, options: Options, scored: bool) -> Boxes:
    layer, rows, placed = read_layer(path, options.layer), Rows(), set()
    if not options.images:
        raise InputError(f"{path}: a map layer needs the rasters that it belongs to; give --images")
    label = _class_column(layer, options, path) if len(layer.shapes) else []
    nothing = [None] * len(layer.shapes)
    flag, source = layer.fields.get("difficult", nothing), layer.fields.get("scene", nothing)
    score = (
        layer.fields.get("probability", layer.fields.get("score", nothing)) if scored else nothing
    )
    for scene, ground, features, shapes in on_images(layer, options, path):
        rows.scenes.append(scene)
        x, y = (axis(shapely.centroid(shapes)) for axis in (shapely.get_x, shapely.get_y))
        inside = (x >= 0) & (x < ground.width) & (y >= 0) & (y < ground.height)
        for feature, shape, centred in zip(features, shapes, inside, strict=True):
            # Our own files say which scene a box is from; overlapping scenes must not share it.
            if source[feature] != scene if source[feature] in options.images else not centred:
                continue
            placed.add(feature)
            with located(where := f"{path}, feature {layer.ids[feature]}"):
                if shapely.get_dimensions(shape) < 2:
                    rows.skipped.append(f"{where} ({shape.geom_type})")
                    continue
                name = label[feature] if label[feature] == label[feature] else None  # NaN is empty
                outline = shapely.get_coordinates(shape)
                rows.add(where, scene, name, outline, flag[feature], score[feature])
    if len(placed) < len(layer.shapes):
        log.warning(
            "%s: %d of %d shapes lie off the imagery",
            path,
            len(layer.shapes) - len(placed),
            len(layer.shapes),
        )
    return rows.finish(options)


def write(boxes: Boxes, path: Path, options: Options, driver: str, layer: str = "boxes") -> None:
    """Add a layer: in longitude and latitude for GeoJSON, else in the first raster's CRS."""
    crs = LONGITUDE_LATITUDE if driver == "GeoJSON" else None
    boxes = boxes.take(np.argsort(boxes.scene, kind="stable"))
    outlines, measures = [np.empty((0, 4, 2))], [np.empty((0, 3))]
    for scene, held in boxes.by_scene():
        ground = read_ground(
            options.image_of(scene, "a map layer takes its position from the rasters")
        )
        crs = crs or ground.crs
        outlines.append(reproject(ground.to_map(held.corners), ground.crs, crs))
        measures.append(ground.measure(held.corners))
    length, width, bearing = np.concatenate(measures).round(3).T.copy()
    fields = {"class": np.array(boxes.classes, object)[boxes.label]}
    fields |= {
        "probability" if name == "score" else name: values for name, values in boxes.columns.items()
    }
    fields |= {"length_m": length, "width_m": width, "bearing": bearing % 180}
    fields |= {"scene": np.array(boxes.scenes, object)[boxes.scene]}
    pyogrio.raw.write(
        path,
        shapely.to_wkb(shapely.polygons(np.concatenate(outlines))),
        list(fields.values()),
        list(fields),
        layer=layer,
        driver=driver,
        geometry_type="Polygon",
        crs=(crs or LONGITUDE_LATITUDE).to_wkt(),
        # GeoPackage 1.4, GDAL's default, makes older QGIS releases warn.
        dataset_options={} if driver == "GeoJSON" else {"VERSION": "1.2"},
        layer_options={"RFC7946": "YES", "COORDINATE_PRECISION": "10"}
        if driver == "GeoJSON"
        else {},
    )
