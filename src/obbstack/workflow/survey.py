"""What a data set holds. The answer is kept on disk, so a run with nothing to do reads no data."""

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path

from pydantic import TypeAdapter

from obbstack.config import Dataset
from obbstack.files import read_text, write_text
from obbstack.formats.sources import files_under
from obbstack.presets import Sizes
from obbstack.settings import Radiometry
from obbstack.workflow.digests import FORMAT_MODULES, FileDigests, code_digest, digest


@dataclass(frozen=True)
class SplitSurvey:
    root: Path  # that the scenes' paths start from
    scenes: int
    objects: int
    scenes_digest: str
    labels_digest: str | None  # None for a split without labels
    shapes: list[tuple[int, int, float, int]]  # width, height, zoom, and how many scenes have them


@dataclass(frozen=True)
class Survey:
    folder: Path  # holds SPLIT.json, the scenes, and SPLIT.parquet, their labels
    classes: tuple[str, ...]
    splits: dict[str, SplitSurvey]
    radiometry: Radiometry
    sizes: Sizes | None  # None without a training split


def _yolo_folders(path: Path) -> list[Path]:
    from obbstack.formats import yolo  # imports numba

    images = [folder for split in yolo.data_folders(path).values() for folder in split]
    return images + [folder for folder in map(yolo.labels_beside, images) if folder.exists()]


def files_read_with(path: Path) -> list[str]:
    """List a folder's files, or a file with its sidecars and whatever it points to."""
    if path.is_dir():
        files = files_under(path)
    elif path.suffix.lower() in (".yaml", ".yml"):
        files = [
            str(path),
            *(file for folder in _yolo_folders(path) for file in files_under(folder)),
        ]
    else:
        files = sorted(
            str(p)
            for p in path.parent.iterdir()
            if p.name.startswith(path.stem + ".") and p.is_file()
        ) or [str(path)]
    sources = [
        source for file in files if file.lower().endswith(".vrt") for source in mosaic_sources(file)
    ]
    return list(dict.fromkeys([str(path)] * path.is_file() + files + sources))


def mosaic_sources(vrt: str) -> list[str]:
    names = re.findall(r"<SourceFilename[^>]*>([^<]+)<", read_text(Path(vrt)))
    return [
        file for name in names if os.path.isfile(file := os.path.join(os.path.dirname(vrt), name))
    ]


def survey(dataset: Dataset, needs_training: bool, store: Path, digests: FileDigests) -> Survey:
    """Check and describe the data set, unless that was done for these very files and settings."""
    paths = [
        path
        for group in (dataset.images, dataset.labels)
        for each in group.values()
        for path in each
    ]
    paths += [*dataset.splits.values(), *([dataset.area] if dataset.area else [])]
    contents = digests(file for path in paths for file in files_read_with(path))
    code = code_digest(modules=["obbstack.workflow.inventory", *FORMAT_MODULES])
    folder = store / "surveys" / digest(dataset.model_dump(), needs_training, contents, code)
    adapter, summary = TypeAdapter(Survey), folder / "survey.json"
    if not summary.exists():
        from obbstack.workflow.inventory import take_inventory  # imports GDAL and numba

        write_text(
            summary,
            adapter.dump_json(take_inventory(dataset, needs_training, contents, folder)).decode(),
        )
    return replace(adapter.validate_json(read_text(summary)), folder=folder)
