"""Writing boxes in any format, whole or not at all."""

import os
import re
import shutil
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

from obbstack.errors import InputError, some, suggest
from obbstack.files import replacing, write_text
from obbstack.formats.options import Options
from obbstack.names import DOTA, DOTA_2, FAIR1M, class_key
from obbstack.progress import log
from obbstack.table import Boxes

SUFFIX_FORMATS = {
    ".parquet": "parquet",
    ".csv": "csv",
    ".json": "coco",
    ".gpkg": "gpkg",
    ".geojson": "geojson",
}
FOLDER_WRITERS = {
    "dota": ("dota", "write"),
    "fair1m": ("scene_xml", "write_fair1m"),
    "dior": ("scene_xml", "write_dior"),
    "yolo": ("yolo", "write"),
    "labelme": ("labelme", "write"),
}
FORMATS = (*FOLDER_WRITERS, *SUFFIX_FORMATS.values())
MAP_DRIVERS = {"gpkg": "GPKG", "geojson": "GeoJSON"}
_SIGNATURES = re.compile(
    rb'\Ascene,label,x1,|\A{"images": \[({"id": 1, "file_name"|\])|\APK\x03\x04.{6}\0\0!\0'  # CSV, COCO, zip
    rb'|length_m.{0,60}width_m|"features": \[\s*\]|"obbstack-model"|<title>obbstack report',
    re.DOTALL,
)
MARKER = ".obbstack"  # in a folder that we wrote and may therefore replace


def _module(name: str) -> Any:
    return import_module(f"obbstack.formats.{name}")


def output_format(path: Path, chosen: str | None) -> str:
    """Decide the format, and refuse a folder that is not ours to replace. Call before the work."""
    if chosen is not None and chosen not in FORMATS:
        raise InputError(f"unknown output format '{chosen}'. {suggest(chosen, FORMATS)}")
    suffix = path.suffix.lower()
    found = SUFFIX_FORMATS.get(suffix) or chosen or ("dota" if suffix in ("", ".zip") else None)
    if found is None:
        raise InputError(
            f"{path}: give --format, or end the name in {', '.join(SUFFIX_FORMATS)} or .zip"
        )
    if chosen not in (None, found) or (suffix == ".zip" and found not in FOLDER_WRITERS):
        raise InputError(f"{path}: a {suffix} file cannot hold the {chosen} format")
    folder = found in FOLDER_WRITERS and suffix != ".zip"
    if path.exists() and path.is_dir() != folder:
        raise InputError(f"{path}: exists, and is not a {'folder' if folder else 'file'}")
    if path.is_dir():
        ours = (path / MARKER).read_text().split("\n") if (path / MARKER).exists() else []
        if foreign := sorted(set(os.listdir(path)) - {MARKER, *ours}):
            raise InputError(
                f"{path}: holds files that obbstack did not write ({some(foreign, 3)})"
            )
    return found


def spare(path: Path, inputs: Iterable[Path]) -> None:
    """Refuse a command's output if it is one of the inputs, or a file that obbstack did not write."""
    if any(source.resolve().is_relative_to(path.resolve()) for source in inputs):
        raise InputError(f"{path}: is an input too; write the result elsewhere")
    if not path.is_file() or not path.stat().st_size:
        return
    with path.open("rb") as file:
        head = file.read(1 << 20)
    if not (_module("parquet").is_ours(path) if head[:4] == b"PAR1" else _SIGNATURES.search(head)):
        raise InputError(
            f"{path}: exists and was not written by obbstack; remove it or choose another name"
        )


def _checked_submission(boxes: Boxes, chosen: str, scenes: Sequence[str] | None) -> Boxes:
    """Catch here what a test server would answer with a bare error or a low score."""
    if scenes is not None:
        if boxes.listed and (missing := sorted(set(scenes) - set(boxes.scenes))):
            raise InputError(f"{len(missing)} scenes were never processed: {some(missing, 10)}")
        boxes = boxes.recode(scenes)
    elif chosen == "fair1m" and not boxes.listed:
        log.warning("FAIR1M needs a file for every test image; give --scenes to add the empty ones")
    if chosen == "dota" and (spaced := [name for name in boxes.scenes if len(name.split()) > 1]):
        raise InputError(
            f"the DOTA server splits lines at spaces, which these scenes hold: {some(spaced)}"
        )
    official = {class_key(name): name for name in (DOTA_2 if chosen == "dota" else FAIR1M)}
    if len(boxes.classes) > 1 and all(class_key(name) in official for name in boxes.classes):
        boxes = boxes.rename(classes=[official[class_key(name)] for name in boxes.classes])
        if chosen == "dota" and (absent := sorted(set(DOTA) - set(boxes.classes))):
            log.warning(
                "the DOTA server also expects %s; name all classes with --classes", some(absent)
            )
    return boxes


def _safe(files: Iterable[tuple[str, str]]) -> Iterator[tuple[str, str]]:
    for name, text in files:
        if re.search(r"[/\\\x00-\x1f]|^\.", name) or len(name.encode()) > 240:
            raise InputError(f"{name!r} cannot be a file name; rename that scene or class")
        yield name, text


def _write_folder(files: Iterable[tuple[str, str]], path: Path) -> None:
    path = path.resolve()
    fresh, stale = (
        path.with_name(f".{state}-{os.getpid()}-{path.name}") for state in ("partial", "replaced")
    )
    fresh.mkdir(parents=True)
    try:
        for name, text in files:
            (fresh / name).write_text(text, encoding="utf-8")
        (fresh / MARKER).write_text("\n".join(os.listdir(fresh)))
        if path.exists():
            path.rename(stale)
        fresh.rename(path)
        shutil.rmtree(stale, ignore_errors=True)
    finally:
        shutil.rmtree(fresh, ignore_errors=True)


def write(
    boxes: Boxes, path: Path, options: Options | None = None, scenes: Sequence[str] | None = None
) -> None:
    """Write boxes. A zip of detections is a submission, checked against the expected ``scenes``."""
    options = options or Options()
    chosen, scored = output_format(path, options.format), "score" in boxes.columns
    if scored and chosen in ("dior", "labelme"):
        raise InputError(f"the {chosen} format has no place for scores")
    if chosen == "yolo" and boxes.difficult.any():
        log.warning("YOLO text has no difficult flag; %d labels lose theirs", boxes.difficult.sum())
    if chosen in ("csv", "coco"):
        write_text(path, _module("csv_table" if chosen == "csv" else chosen).write(boxes, options))
    elif chosen == "parquet":
        _module("parquet").save(boxes, path)
    elif chosen in MAP_DRIVERS:
        with replacing(path) as temporary:
            _module("vector").write(boxes, temporary, options, MAP_DRIVERS[chosen], path.stem)
    else:
        zipped, (module, function) = path.suffix.lower() == ".zip", FOLDER_WRITERS[chosen]
        if zipped and scored and chosen != "yolo":
            boxes = _checked_submission(boxes, chosen, scenes)
        if broken := [
            name for name in (*boxes.scenes, *boxes.classes) if re.search(r"[\x00-\x1f]", name)
        ]:
            raise InputError(f"{broken[0]!r} holds a control character; rename that scene or class")
        files = _safe(getattr(_module(module), function)(boxes, options))
        if not zipped:
            return _write_folder(files, path)
        folder = "test/" if chosen == "fair1m" and scored else ""
        with replacing(path) as temporary, zipfile.ZipFile(temporary, "w") as archive:
            for name, text in files:
                entry = zipfile.ZipInfo(folder + name)  # undated, so equal results give equal bytes
                entry.external_attr = 0o644 << 16
                archive.writestr(entry, text, zipfile.ZIP_DEFLATED, compresslevel=1)
