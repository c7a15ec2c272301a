import json

import numpy as np
import pyogrio.raw
import pytest
import rasterio
import shapely
from support import (
    corners,
    random_boxes,
    same_shape,
    shapely_iou,
    table,
    utm,
    write_layer,
    write_raster,
)

from obbstack import InputError
from obbstack.formats.options import Options
from obbstack.formats.reading import read
from obbstack.formats.writing import write
from obbstack.imagery.ground import read_ground

NOISE = np.random.default_rng(0).integers(1, 256, (150, 230, 3), np.uint8)
RECTANGLE = [120, 205, 40, 10, 0]
LONLAT = [
    9.000680228,
    48.752113402,
    9.000952319,
    48.7521134,
    9.000952318,
    48.75206842,
    9.000680227,
    48.752068422,
]


@pytest.fixture
def raster(tmp_path):
    return Options(
        images={"s": write_raster(tmp_path / "s.tif", np.ones((400, 400), np.uint8), **utm())}
    )


def test_map_output_is_in_the_rasters_crs_or_in_degrees(tmp_path, raster):
    write(table([RECTANGLE], 0.9), tmp_path / "a.gpkg", raster)
    meta, _, shapes, values = pyogrio.raw.read(tmp_path / "a.gpkg")
    assert meta["crs"] == "EPSG:32632"
    assert shapely.from_wkb(shapes[0]).bounds == (500050, 5399895, 500070, 5399900)
    fields = {name: column[0] for name, column in zip(meta["fields"], values, strict=True)}
    assert fields == {
        "class": "ship",
        "probability": 0.9,
        "length_m": 20,
        "width_m": 5,
        "bearing": 90,
        "scene": "s",
    }
    write(table([RECTANGLE], 0.9), tmp_path / "a.geojson", raster)
    ring = json.loads((tmp_path / "a.geojson").read_text())["features"][0]["geometry"][
        "coordinates"
    ][0]
    np.testing.assert_allclose(
        np.sort(ring[:4], 0), np.sort(np.reshape(LONLAT, (4, 2)), 0), atol=1e-8, rtol=0
    )


@pytest.mark.parametrize(
    ("crs", "transform", "expected"),
    [
        ("EPSG:32632", (0.4, 0.3, 500000, 0.3, -0.4, 5400000), [20, 5, 53.1301]),
        (
            "EPSG:3857",
            (1, 0, 0, 0, -1, 8399738),
            [20.05, 5, 90],
        ),  # at 60 degrees north a unit is half a metre
        ("EPSG:4326", (1e-5, 0, 9, 0, -1e-5, 0), [44.53, 11.06, 90]),
    ],
)
def test_lengths_are_metres_on_the_ground(tmp_path, crs, transform, expected):
    path = write_raster(
        tmp_path / "a.tif",
        np.ones((400, 400), np.uint8),
        crs=crs,
        transform=rasterio.Affine(*transform),
    )
    np.testing.assert_allclose(
        read_ground(path).measure(corners(RECTANGLE))[0], expected, atol=0.02
    )


@pytest.mark.parametrize("name", ["a.gpkg", "a.geojson", "a.shp"])
def test_layers_are_reprojected_and_their_class_column_found(tmp_path, raster, name):
    outline = shapely.Polygon(np.reshape(LONLAT, (4, 2))).segmentize(1e-4)
    found = read(
        write_layer(tmp_path / name, [outline], "EPSG:4326", id=[4], kind=["ship"]),
        "labels",
        raster,
    )
    assert found.classes == ("ship",)
    assert same_shape(found.corners, RECTANGLE, iou=0.999)


@pytest.mark.parametrize("name", ["a.gpkg", "a.geojson"])
@pytest.mark.parametrize("scored", [False, True])
def test_layers_read_back_the_same(tmp_path, raster, name, scored):
    rng = np.random.default_rng(0)
    boxes = table(
        random_boxes(rng, 20, 390),
        rng.random(20) if scored else None,
        rng.choice(["a b", "é"], 20),
        difficult=rng.random(20) < 0.5,
    )
    write(boxes, tmp_path / name, raster)
    found = read(tmp_path / name, None, raster)
    assert shapely_iou(found.corners, boxes.corners).min() > 0.9999
    np.testing.assert_array_equal(found.label, boxes.label)
    for column, values in boxes.columns.items():
        np.testing.assert_allclose(found.columns[column], values)


@pytest.mark.filterwarnings("ignore:'crs' was not provided")
def test_layers_that_cannot_be_placed_are_clear_errors(tmp_path, raster):
    here = [shapely.box(500050, 5399895, 500070, 5399900)]
    bare = Options(images={"s": write_raster(tmp_path / "s.png", NOISE)})
    for path, options, message in [
        (
            write_layer(tmp_path / "a.gpkg", here, "EPSG:32633", a=["x"]),
            raster,
            "no shape touches any raster",
        ),
        (write_layer(tmp_path / "b.shp", here, None, a=["x"]), raster, "has no CRS"),
        (write_layer(tmp_path / "c.gpkg", here, a=["x"], b=["y"]), raster, "`class_column`: a, b"),
        (tmp_path / "c.gpkg", Options(), "needs the rasters"),
        (tmp_path / "a.gpkg", bare, r"s\.png: has no CRS"),
    ]:
        with pytest.raises(InputError, match=message):
            read(path, "labels", options)


def test_evaluation_writes_hit_miss_and_false_alarm_layers(cli, tmp_path, raster):
    write(table([RECTANGLE, [50, 50, 30, 10, 0]]), tmp_path / "labels.gpkg", raster)
    write(
        table([RECTANGLE, RECTANGLE, [300, 300, 30, 10, 0]], [0.9, 0.8, 0.7]),
        tmp_path / "found.gpkg",
        raster,
    )
    files = [
        "--labels",
        tmp_path / "labels.gpkg",
        "--detections",
        tmp_path / "found.gpkg",
        "--images",
        tmp_path / "s.tif",
    ]
    cli("evaluate", *files, "--errors", tmp_path / "errors.gpkg")
    counts = {
        name: pyogrio.read_info(tmp_path / "errors.gpkg", name)["features"]
        for name in ("hits", "misses", "false_alarms")
    }
    assert counts == {"hits": 1, "misses": 1, "false_alarms": 2}


@pytest.mark.parametrize("name", ["x.parquet", "x.csv", "x.json", "x.zip", "x.gpkg", "x.geojson"])
def test_a_command_replaces_its_own_output_and_nobody_elses(cli, tmp_path, raster, name):
    write(table([RECTANGLE], 0.9), tmp_path / "in.csv")
    command = [
        "convert",
        tmp_path / "in.csv",
        "--images",
        tmp_path / "s.tif",
        "-o",
        tmp_path / name,
    ]
    cli(*command)
    cli(*command)
    write_layer(tmp_path / "mine.gpkg", [shapely.box(0, 0, 1, 1)], kind=["ship"]).replace(
        tmp_path / name
    )
    assert "not written by obbstack" in cli(*command, fails=True)
