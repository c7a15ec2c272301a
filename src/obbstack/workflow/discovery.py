"""`obbstack init`: guessing a config's `dataset` from what a folder holds."""

import json
import os
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

from obbstack.benchmarks import SPLITS
from obbstack.errors import InputError
from obbstack.files import read_text
from obbstack.formats.sources import files_under
from obbstack.names import IMAGE_SUFFIXES
from obbstack.workflow import ROOT

_PER_SCENE = (".txt", ".xml", ".json")
_WHOLE_SET = (".gpkg", ".geojson", ".shp", ".json", ".xml", ".csv", ".parquet")
_SPLIT_NAMES = {"train": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}
_UPRIGHT = re.compile(
    r"horizontal|hbb", re.IGNORECASE
)  # DIOR and DOTA ship these beside the rotated ones


def _by_split(paths: list[Path], root: Path) -> Any:
    """Key paths by split if each has a split's name in it; else list them."""
    keyed = defaultdict(list)
    for path in paths:
        words = re.split(r"[^a-z]+", str(path.relative_to(root)).lower())
        keyed[next((_SPLIT_NAMES[word] for word in words if word in _SPLIT_NAMES), None)].append(
            path
        )
    return (
        {split: keyed[split] for split in SPLITS if split in keyed}
        if None not in keyed and "train" in keyed
        else paths
    )


def discover(root: Path) -> dict[str, Any]:
    files = [Path(file) for file in files_under(root)]
    for file in files:
        if (
            file.suffix in (".yaml", ".yml")
            and re.search(r"^train:", text := read_text(file), re.M)
            and re.search(r"^names:", text, re.M)
        ):
            return {"labels": [file]}
    images = [file for file in files if file.suffix.lower() in IMAGE_SUFFIXES]
    if not images:
        raise InputError(f"{root}: holds no images")
    scenes = {file.stem for file in images}
    lists = {
        _SPLIT_NAMES[f.stem]: [f]
        for f in files
        if f.suffix == ".txt" and f.stem in _SPLIT_NAMES and f.stem not in scenes
    }
    usable = [file for file in files if not _UPRIGHT.search(str(file.relative_to(root)))]
    labels = sorted(
        {
            file.parent
            for file in usable
            if file.suffix.lower() in _PER_SCENE and file.stem in scenes
        }
    )
    if not labels:
        whole = next(
            (
                found
                for suffix in _WHOLE_SET
                if (
                    found := [
                        f for f in usable if f.suffix.lower() == suffix and ".aux" not in f.name
                    ]
                )
            ),
            [],
        )
        labels = [file for file in whole if not re.fullmatch("areas?|aoi", file.stem.lower())]
    if not labels:
        raise InputError(f"{root}: found {len(images)} images, but no label files")
    dataset = {"images": sorted({file.parent for file in images}), "labels": labels}
    if not lists:
        dataset = {key: _by_split(paths, root) for key, paths in dataset.items()}
    areas = [
        file
        for file in files
        if re.fullmatch("areas?|aoi", file.stem.lower()) and file.suffix in _WHOLE_SET[:3]
    ]
    return dataset | ({"splits": lists} if lists else {}) | ({"area": areas[:1]} if areas else {})


def config_text(dataset: dict[str, Any], beside: Path) -> str:
    def written(value: Any) -> str:
        if isinstance(value, dict):
            return "".join(f"\n    {key}:{written(paths)}" for key, paths in value.items())
        paths = [os.path.relpath(path, beside) for path in value]
        return " " + json.dumps(paths[0] if len(paths) == 1 else paths, ensure_ascii=False)

    found = "".join(f"  {key}:{written(value)}\n" for key, value in dataset.items())
    return re.sub(
        r"(?m)^  images: .*\n  labels: .*\n",
        lambda _: found,
        read_text(ROOT / "config/template.yaml"),
    )
