import numpy as np
import pytest
import shapely
from PIL import Image, ImageOps
from rasterio.windows import Window
from support import (
    corners,
    table,
    write_raster,
)

from obbstack import InputError
from obbstack.formats.sources import find_images
from obbstack.imagery import cutting
from obbstack.imagery.cutting import assign_labels
from obbstack.imagery.grid import starts, tile_grid
from obbstack.imagery.radiometry import measure_radiometry, read_rgb, require_alike
from obbstack.imagery.scenes import Scene, open_scene, verify
from obbstack.imagery.store import TileStore
from obbstack.imagery.tiling import write_tiles
from obbstack.settings import Radiometry, Tiling

NOISE = np.random.default_rng(0).integers(1, 256, (150, 230, 3), np.uint8)


def rgb(path, radiometry=None):
    with open_scene(path) as dataset:
        return read_rgb(
            dataset,
            radiometry or measure_radiometry([path]),
            Window(0, 0, dataset.width, dataset.height),
        )


def test_known_grids():
    assert starts(3875, 1024, 200) == [0, 824, 1648, 2472, 2851]
    huge = tile_grid(30000, 30000, Tiling())
    assert (len(huge), huge[-1][:2]) == (1369, (28976, 28976))
    assert [tile.shape for tile in tile_grid(300, 200, Tiling())] == [(200, 300)]


@pytest.mark.parametrize("seed", range(20))
def test_tiles_cover_the_scene_and_never_exceed_their_size(seed):
    rng = np.random.default_rng(seed)
    (width, height), tiling = (
        rng.integers(1, 900, 2),
        Tiling(int(rng.integers(64, 300)), int(rng.integers(60)), (rng.uniform(0.3, 2),)),
    )
    covered = np.zeros((height, width), bool)
    for tile in tile_grid(width, height, tiling):
        covered[tile.y : tile.y + tile.height, tile.x : tile.x + tile.width] = True
        assert max(tile.shape) <= tiling.tile
        assert (tile.x + tile.width <= width, tile.y + tile.height <= height) == (True, True)
    assert covered.all()


def test_a_cut_label_stays_whole_where_most_of_it_shows():
    tile, row, boxes = assign_labels(
        corners([1005, 500, 80, 20, 30], [1030, 100, 80, 20, 0]), tile_grid(1848, 1024, Tiling())
    )
    assert (tile.tolist(), row.tolist()) == ([0, 1, 1], [0, 0, 1])
    np.testing.assert_allclose(boxes[1], [181, 500, 80, 20, np.radians(30)])


@pytest.mark.parametrize("name", ["a.png", "a.bmp", "a.tif", "a.jp2"])
def test_stored_tiles_are_the_scenes_own_pixels(tmp_path, name):
    path = write_raster(
        tmp_path / name, NOISE, **({"REVERSIBLE": "YES", "QUALITY": 100} if "jp2" in name else {})
    )
    write_tiles(
        {"a": Scene(path), "b": Scene(path)},
        Tiling(64, 20),
        Radiometry(),
        tmp_path / "t.parquet",
        threads=2,
    )
    store = TileStore(tmp_path / "t.parquet")
    assert len(store) == 2 * 15
    for k, (x, y) in enumerate(zip(store.index["x"], store.index["y"], strict=True)):
        np.testing.assert_array_equal(store.pixels(k), NOISE[y : y + 64, x : x + 64])


def test_labels_and_pixels_stay_together_at_every_scale_and_zoom(tmp_path):
    pixels = np.full((333, 417), 10, np.uint8)
    pixels[200:220, 300:340] = 250
    scene = Scene(write_raster(tmp_path / "a.png", pixels), zoom=0.9)
    write_tiles(
        {"s": scene},
        Tiling(128, 64, (0.37, 1.0, 1.5)),
        Radiometry(),
        tmp_path / "t.parquet",
        table([[320, 210, 40, 20, 0]]),
    )
    store, checked = TileStore(tmp_path / "t.parquet"), set()
    for k in range(len(store)):
        bright = store.pixels(k)[..., 0] - 10.0
        for cx, cy, w, h, *_ in store.objects(k):
            if bright.sum() / 240 > 0.98 * w * h:
                centre = [
                    np.average(np.indices(bright.shape)[axis], weights=bright) + 0.5
                    for axis in (1, 0)
                ]
                np.testing.assert_allclose(centre, [cx, cy], atol=0.3)
                checked.add(store.index["scale"][k])
    assert len(checked) == 3


def test_nodata_tiles_are_skipped_and_unlabelled_ground_is_blank(tmp_path):
    pixels = NOISE[:64, :192].copy()
    pixels[:, 128:] = 7
    scene = Scene(
        write_raster(tmp_path / "a.tif", pixels, nodata=7), area=shapely.box(100, 0, 192, 64).wkt
    )
    write_tiles({"s": scene}, Tiling(64, 0), Radiometry(), tmp_path / "t.parquet")
    store = TileStore(tmp_path / "t.parquet")
    assert store.index["x"].tolist() == [64]
    np.testing.assert_array_equal(
        store.pixels(0), pixels[:, 64:128] * (np.arange(64) >= 36)[:, None]
    )


@pytest.mark.parametrize(
    ("dtype", "nodata"), [("uint16", 0), ("float32", np.nan), ("int16", -9999), ("complex64", 0)]
)
def test_deep_pixels_get_one_stretch_that_ignores_nodata(tmp_path, dtype, nodata):
    path = write_raster(
        tmp_path / "a.tif",
        np.tile(np.array([nodata, 300, 900, 1500, 2047], dtype), (9, 1)),
        nodata=nodata,
    )
    stretch = measure_radiometry([path])
    assert (stretch.low, stretch.high) == ((300,), (2047,))
    assert rgb(path)[0, :, 0].tolist() == [0, 1, 88, 175, 255]
    assert (
        rgb(write_raster(tmp_path / "b.tif", np.full((2, 2), 900, dtype)), stretch)[0, 0, 0] == 88
    )


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "int32", "float64"])
def test_each_band_is_stretched_and_only_a_pixel_without_any_data_is_black(tmp_path, dtype):
    values = np.random.default_rng(0).choice([7, 7, 30, 90, 250], (6, 11, 3)).astype(dtype)
    stretch, expected = Radiometry(), values
    if dtype != "uint8":
        stretch = Radiometry(None, (10, 20, 30), (264, 147, 93.5))
        expected = ((values - np.array(stretch.low)) * [1, 2, 4] + 1).clip(1, 255)
    blank = (values == 7).all(2, keepdims=True)
    assert 0 < blank.sum() < (values == 7).any(2).sum()
    found = rgb(write_raster(tmp_path / "a.tif", values, nodata=7), stretch)
    np.testing.assert_array_equal(found, expected * ~blank)


def test_bands_grey_and_palettes(tmp_path):
    four = write_raster(tmp_path / "a.tif", np.array([[[10, 20, 30, 0]]], np.uint8))
    assert rgb(four, Radiometry((3, 2, 1))).tolist() == [[[30, 20, 10]]]
    assert rgb(write_raster(tmp_path / "b.png", np.array([[77]], np.uint8))).tolist() == [
        [[77, 77, 77]]
    ]
    indexed = Image.new("P", (1, 1), 1)
    indexed.putpalette([0, 0, 0, 200, 30, 60])
    indexed.save(tmp_path / "c.png")
    assert rgb(tmp_path / "c.png").tolist() == [[[200, 30, 60]]]


@pytest.mark.parametrize("orientation", range(1, 9))
def test_photographs_are_read_as_they_are_displayed(tmp_path, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(NOISE).save(tmp_path / "a.JPG", exif=exif, subsampling=0)
    with Image.open(tmp_path / "a.JPG") as stored:
        np.testing.assert_allclose(
            rgb(tmp_path / "a.JPG"), np.asarray(ImageOps.exif_transpose(stored), float), atol=3
        )


@pytest.mark.parametrize("name", ["a.png", "a.jpg", "a.tif", "a.bmp"])
def test_a_truncated_image_is_an_error(tmp_path, name):
    path = write_raster(tmp_path / name, NOISE)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    with pytest.raises(InputError, match=f"{name}: unreadable image"):
        verify(path)


def test_mismatched_and_oversized_imagery_is_refused(tmp_path):
    layouts = {
        name: verify(write_raster(tmp_path / name, pixels))
        for name, pixels in (("a.tif", NOISE), ("b.tif", NOISE.astype("uint16")))
    }
    with pytest.raises(
        InputError, match=r"b\.tif: has 3 bands of uint16, but a\.tif has 3 of uint8"
    ):
        require_alike(layouts, None)
    with pytest.raises(InputError, match="band 4 is used"):
        require_alike(layouts, (4, 3, 2))
    with pytest.raises(InputError, match="training scenes are 8-bit"):
        rgb(tmp_path / "b.tif", Radiometry())
    (tmp_path / "c.vrt").write_text(
        '<VRTDataset rasterXSize="900000" rasterYSize="9"><VRTRasterBand band="1"/></VRTDataset>'
    )
    with pytest.raises(InputError, match="at most 200,000"):
        verify(tmp_path / "c.vrt")


def test_scene_names_are_kept_and_must_be_distinct(tmp_path):
    names = ["0007", "7", "a__1__0___0", "port__2021", "quai nord é", "site.v1.2", "site.v1.3"]
    for name in names:
        (tmp_path / f"{name}.TIF").touch()
    assert list(find_images(tmp_path)) == names
    (tmp_path / "7.png").touch()
    with pytest.raises(InputError, match="both be the scene '7'"):
        find_images(tmp_path)


def test_wide_scenes_read_by_window_give_the_same_tiles(tmp_path, monkeypatch):
    path, tiles = (
        write_raster(tmp_path / "a.tif", NOISE),
        tile_grid(230, 150, Tiling(64, 20, (0.5, 1.0))),
    )
    by_strip = list(cutting.read_tiles(path, tiles, Radiometry()))
    monkeypatch.setattr(cutting, "MOST_STRIP_PIXELS", 0)
    for found, expected in zip(
        cutting.read_tiles(path, tiles, Radiometry()), by_strip, strict=True
    ):
        np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("suffix", ["tif", "png"])
def test_some_tiles_are_read_as_among_all_and_without_the_columns_beside_them(
    tmp_path, monkeypatch, suffix, seed
):
    path, rng = write_raster(tmp_path / f"a.{suffix}", NOISE), np.random.default_rng(seed)
    tiles = tile_grid(230, 150, Tiling(32, 8, (0.5, 1.0)))
    every = dict(zip(tiles, cutting.read_tiles(path, tiles, Radiometry()), strict=True))
    some = [t for t in tiles if t.x >= 48 and t.x + t.width <= 176 and rng.random() < 0.6]
    windows = []
    monkeypatch.setattr(cutting, "read_rgb", lambda *a: windows.append(a[2]) or read_rgb(*a))
    for tile, pixels in zip(some, cutting.read_tiles(path, some, Radiometry()), strict=True):
        np.testing.assert_array_equal(pixels, every[tile])
    assert min(window.col_off for window in windows) >= 48
    assert max(window.col_off + window.width for window in windows) <= 176
