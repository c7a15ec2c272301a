import json
import zipfile

import pandas as pd
import pytest
from support import corners, rows_of, same_shape, table

import obbstack
from obbstack import InputError, jobs
from obbstack.formats import sources
from obbstack.formats.members import in_scene_terms, reconcile
from obbstack.formats.options import Options
from obbstack.formats.reading import read
from obbstack.formats.writing import write
from obbstack.geometry.overlap import areas

THREE = "10 10 50 10 50 30 10 30 ship 0\n60 10 90 10 90 30 60 30 ship 1\n10 50 50 50 50 70 10 70 plane 0\n"
BOX = "10 10 50 10 50 30 10 30"


@pytest.fixture
def parse(tmp_path):
    def parse(text, name="a.txt", kind=None, **options):
        (tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
        return read(tmp_path / name, kind, Options(**options))

    return parse


FLAGS = {"0": False, "0.0": False, "FALSE": False, "no": False, "": False}
FLAGS |= {"1": True, "1.0": True, "True": True, "yes": True, "2": True}


@pytest.mark.parametrize(("word", "meaning"), FLAGS.items())
def test_the_difficult_flag_means_the_same_in_every_format(parse, word, meaning):
    row = f"scene,label,x1,y1,x2,y2,x3,y3,x4,y4,difficult\na,ship,{BOX.replace(' ', ',')},{word}"
    box = "<bndbox><xmin>1</xmin><ymin>1</ymin><xmax>9</xmax><ymax>5</ymax></bndbox>"
    item = f"<annotation><object><name>ship</name>{box}<difficult>{word}</difficult></object></annotation>"
    assert parse(row, "a.csv").difficult.tolist() == [meaning]
    assert parse(item, "a.xml").difficult.tolist() == [meaning]


def test_a_frame_may_leave_the_difficult_flag_empty():
    frame = pd.DataFrame({"scene": "a", "label": "ship", "cx": [20, 60, 100]})
    frame = frame.assign(cy=9, w=9, h=4, angle_deg=0)
    labels, found = frame.assign(difficult=[0, None, 1]), frame.assign(score=0.9)
    assert obbstack.evaluate(labels, found).objects == {"ship": 2}


def classes_of(boxes):
    return [boxes.classes[k] for k in boxes.label]


@pytest.mark.parametrize(
    "text",
    [
        THREE,
        "imagesource:GoogleEarth\ngsd:0.25\n" + THREE,
        "\ufeffimagesource:GF\r\ngsd:null\r\n" + THREE.replace("\n", "\r\n") + "\r\n",
        THREE.replace(" ", "\t").replace("\n", " \n\n").rstrip(),
        THREE.replace(" ", "  ").replace("\n", "\r"),
    ],
)
def test_dota_labels_read_alike_however_they_were_saved(parse, text):
    found = parse(text)
    assert (classes_of(found), found.difficult.tolist()) == (
        ["ship", "ship", "plane"],
        [False, True, False],
    )
    assert same_shape(found.corners[0], [30, 20, 40, 20, 0])


def test_class_names_may_hold_spaces_and_the_flag_may_be_missing(parse):
    found = parse(
        f"{BOX} Dry Cargo Ship 0\n{BOX} Small Car 1\n{BOX} A220\n{BOX} Boeing 737\n{BOX} 3\n"
    )
    assert classes_of(found) == ["Dry Cargo Ship", "Small Car", "A220", "Boeing 737", "3"]
    assert found.difficult.tolist() == [False, True, False, False, False]


def test_a_class_typed_in_another_case_is_the_same_class(parse, caplog):
    assert classes_of(parse(f"{BOX} Ship 0\n{THREE}")) == ["ship", "ship", "ship", "plane"]
    assert "a.txt, line 1" in caplog.text


def test_flat_labels_are_reported_and_bow_ties_mended(parse, caplog):
    found = parse(
        "10 10 50 10 10 30 50 30 ship 0\n70 70 70 70 70 70 70 70 ship 0\n0 0 10 10 20 20 30 30 ship 0\n"
    )
    assert areas(found.corners).tolist() == [800]
    assert all(f"a.txt, line {line}" in caplog.text for line in (1, 2, 3))


def test_an_empty_file_is_a_background_scene_or_a_class_never_found(parse):
    assert parse("", kind="labels").scenes == ("a",)
    assert parse("", "Task1_ship.txt", "detections").classes == ("ship",)
    assert len(parse("P1 0.9 0 0 10 0 10 5 0 5", "Task1_ship.txt")) == 1


@pytest.mark.parametrize(
    ("name", "text", "options", "message"),
    [
        ("a.txt", THREE + "\n10 10 50 ship 0", {}, "a.txt, line 5: expected 'x1 y1"),
        ("a.txt", THREE.replace("90 30", "90 3O"), {}, "line 2: '3O' is not a number"),
        ("a.txt", THREE.replace("90 30", "90 3,5"), {}, "line 2: .* a point for decimals"),
        ("a.txt", THREE.replace("90 30", "90 nan"), {}, "line 2: a coordinate is NaN"),
        ("a.txt", THREE.replace(" ", ";"), {}, "line 1: .* with spaces between"),
        ("a.txt", f"{THREE}{BOX} 5 ship 0", {}, "line 4: expected a class"),
        ("a.txt", f"{THREE}{BOX} ship 0.93", {}, "line 4: expected a class"),
        (
            "a.txt",
            f"{BOX} ship\n{BOX} Ship",
            {"classes": ("ship",)},
            "line 2: unknown class 'Ship'. Did you mean",
        ),
        ("a.txt", "0 0.1 0.1 0.5 0.1 0.5 0.3 0.1 0.3", {"format": "dota"}, "looks like a YOLO"),
        ("a.txt", "0 0.1 0.1 0.5 0.1 0.5 0.3 0.1 0.3", {}, "Give their names"),
        (
            "a.txt",
            "0 0.1 0.1 0.5 0.1 0.5 0.3 0.1 0.3",
            {"names": ("a",)},
            "fractions of the image size",
        ),
        ("a.txt", f"{THREE}{BOX} péniche".encode("cp1252"), {}, "line 4: not UTF-8"),
        ("Task1_a.txt", f"P1 0.5 {BOX}\nP1 93 {BOX}", {}, "line 2: score 93.0 is not from 0 to 1"),
        ("Task1_a.txt", f"P1 nan {BOX}", {}, "line 1: score nan"),
        ("a.csv", "scene,label,cx,cy,w,h,angle\na,b,1,1,1,1,1", {}, "angle_deg or angle_rad"),
        (
            "a.csv",
            "scene,label,cx,cy,w,h,angle_deg\n\na,b,1,,1,1,1",
            {},
            "line 3: '' is not a number",
        ),
        (
            "a.xml",
            "<annotation><object><name>a</name></object></annotation>",
            {},
            "object 1: 'bndbox/xmin' is missing",
        ),
        (
            "a.xml",
            '<!DOCTYPE a [<!ENTITY b "c">]><annotation>&b;</annotation>',
            {},
            "entity declarations",
        ),
        ("a.xml", "<annotation>\n<object>", {}, "not valid XML: .* line 2"),
        ("a.json", '{\n"images": [', {}, "line 2: not valid JSON"),
        (
            "a.json",
            '{"shapes": [{"label": null, "points": [0, 0, 9, 0, 9, 9]}]}',
            {},
            "shape 1: no class name",
        ),
        ("a.parquet", "PAR1", {}, "not a readable Parquet"),
        ("a.zip", "PK", {}, "unreadable zip"),
        ("a.pkl", "x", {}, "never opened"),
    ],
)
def test_bad_files_are_named_with_line_and_cause(parse, name, text, options, message):
    with pytest.raises(InputError, match=message):
        parse(text, name, **options)


@pytest.mark.parametrize(
    "text",
    [
        "scene,label,cx,cy,w,h,angle_deg,score\n0007,ship,30.5,20,40,20,10,0.9\n",
        "\ufeffShips, 2024\r\n\r\nScene;Class;CX;CY;Width;Height;Angle_Deg;Confidence;\r\n"
        ";;;;;;;\r\n0007;ship;30,5;20;40;20;10;0,9;\r\n",
        "conf\tfile name\tlabel\tcx\tcy\tw\th\tangle deg\n"
        '0.9\t"C:\\x\\0007.JPG"\t ship \t30.5\t20\t40\t20\t1e1',
    ],
)
def test_csv_reads_alike_however_it_was_saved(parse, text):
    assert rows_of(parse(text, "a.csv")) == rows_of(
        table([[30.5, 20, 40, 20, 10]], 0.9, scene="0007")
    )


TURNED = [100, 50, 40, 10, 30]
POINTS = corners(TURNED)[0]
TOP_LEFT = POINTS[0] / [4, 2]
DIALECTS = {
    "hrsc.xml": "<HRSC_Image><HRSC_Objects><HRSC_Object>"
    "<mbox_cx>100</mbox_cx><mbox_cy>50</mbox_cy><mbox_w>40</mbox_w>"
    "<mbox_h>10</mbox_h><mbox_ang>0.5235988</mbox_ang></HRSC_Object></HRSC_Objects></HRSC_Image>",
    "rolabelimg.xml": "<annotation><object><name>ship</name><robndbox><cx>100</cx><cy>50</cy><w>10</w><h>40</h>"
    "<angle>2.0943951</angle></robndbox></object></annotation>",
    "cvat.xml": '<annotations><image name="d/cvat.png"><polyline label="x" points="0,0;1,1"/>'
    '<box label="ship" xtl="80" ytl="45" xbr="120" ybr="55" rotation="30"/></image></annotations>',
    "studio.json": json.dumps(
        [
            {
                "data": {"image": "/data/upload/1/0a1b2c3d-studio.jpg"},
                "annotations": [
                    {
                        "result": [
                            {
                                "type": "rectanglelabels",
                                "original_width": 400,
                                "original_height": 200,
                                "value": {
                                    "x": TOP_LEFT[0],
                                    "y": TOP_LEFT[1],
                                    "width": 10,
                                    "height": 5,
                                    "rotation": 30,
                                    "rectanglelabels": ["ship"],
                                },
                            }
                        ]
                    }
                ],
            }
        ]
    ),
    "coco.json": json.dumps(
        {
            "images": [{"id": 5, "file_name": "coco.tif"}],
            "categories": [{"id": 2, "name": "ship"}],
            "annotations": [
                {
                    "image_id": 5,
                    "category_id": 2,
                    "segmentation": [[*POINTS.ravel(), 100, 50, 101, 50]],
                }
            ],
        }
    ),
    "ultralytics.json": json.dumps(
        [
            {
                "image_id": "ultralytics",
                "category_id": 2,
                "score": 0.5,
                "poly": POINTS.ravel().tolist(),
            }
        ]
    ),
    "mmrotate.json": json.dumps(
        [
            {
                "image_id": "mmrotate",
                "category_id": 1,
                "score": 0.5,
                "bbox": [100, 50, 40, 10, 0.5235988],
            }
        ]
    ),
    "yolo.txt": ("1 " + " ".join(map(str, (POINTS / [400, 200]).ravel())) + " 0.5\n") * 2,
}


@pytest.mark.parametrize("name", DIALECTS)
def test_every_dialect_gives_the_same_turned_box(parse, name):
    found = parse(DIALECTS[name], name, names=("plane", "ship"), image_size=(400, 200))
    assert (found.scenes, classes_of(found)) == ((name.split(".")[0],), ["ship"])
    assert same_shape(found.corners, TURNED)


def test_masks_and_yolo_corners_outside_the_image_are_kept(parse):
    mask = '<mask label="b" rle="4, 8" left="10" top="20" width="4" height="3"/>'
    mask = f'<annotations><image name="a">{mask}</image></annotations>'
    assert same_shape(parse(mask, "a.xml").corners, [12, 22, 4, 2, 0])
    found = parse("0 0.9 0.2 1.04 0.2 1.04 0.3 0.9 0.3", names=("ship",), image_size=(1000, 500))
    assert same_shape(found.corners, [970, 125, 140, 50, 0])


def test_archives_are_read_in_place_and_limited(tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for name in ("deep/Task1_ship.txt", "../Task1_out.txt", "__MACOSX/deep/._Task1_ship.txt"):
            archive.writestr(name, f"P1 0.5 {BOX}")
    assert read(tmp_path / "a.zip").classes == ("ship",)
    monkeypatch.setattr(sources, "MAX_BYTES", 10)
    with pytest.raises(InputError, match="over the limit"):
        read(tmp_path / "a.zip")


def test_two_detectors_in_one_folder_are_not_added_together(tmp_path):
    for name in "ab":
        write(table([TURNED], 0.5), tmp_path / name)
    with pytest.raises(InputError, match="have the same name"):
        read(tmp_path)


@pytest.mark.parametrize(
    ("name", "scene", "box"),
    [
        ("P0042__0.5__500___1000", "P0042", [1200, 2100, 80, 20, 30]),
        ("P0042__2048__500___1000", "P0042", [600, 1050, 40, 10, 30]),
        ("port__2021__1__0___0", "port__2021", TURNED),
        ("a__1__0___0", "a__1__0___0", TURNED),
        ("P0042.png", "P0042", TURNED),
        ("12", "0012", TURNED),
    ],
)
def test_tiles_and_exporters_names_map_to_the_labels_scenes(name, scene, box):
    found = in_scene_terms(
        table([TURNED], 0.5, scene=name), ["P0042", "port__2021", "a__1__0___0", "0012"]
    )
    assert found.scenes == (scene,)
    assert same_shape(found.corners, box)


def test_classes_match_by_name_and_alias_and_come_from_every_member(parse):
    members = {
        "a": parse(f"s 0.5 {BOX}", "Task1_boat.txt", aliases={"Boat": "ship"}),
        "b": table([TURNED], 0.5, "Small_Vehicle"),
    }
    assert [
        boxes.classes for boxes in reconcile(members, None, ["ship", "small-vehicle"]).values()
    ] == [("ship",), ("small-vehicle",)]
    assert jobs.fuse(members, "nms").classes == ("Small_Vehicle", "ship")
    with pytest.raises(InputError, match=r"none of its classes .* --alias"):
        jobs.evaluate(table([TURNED]), members["b"])
