"""The public benchmarks: where their downloads keep things, and their official sizes."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from obbstack.errors import InputError
from obbstack.names import DOTA, DOTA_2, FAIR1M, FAIR1M_UNSCORED


class Benchmark(NamedTuple):
    """Patterns match folders or files below the root, in any case; SPLIT stands for a split."""

    scenes: tuple[int, int, int]  # in train, val and test
    images: str
    labels: str
    lists: str | None = None
    settings: Mapping[str, Any] = {}


_DOTA_IMAGES = r"SPLIT/images"
_DOTA_1 = (1411, 458, 937)
BENCHMARKS = {
    "dota-1.0": Benchmark(
        _DOTA_1, _DOTA_IMAGES, r"SPLIT/(labelTxt-v1\.0/)?labelTxt", None, {"classes": DOTA}
    ),
    "dota-1.5": Benchmark(
        _DOTA_1,
        _DOTA_IMAGES,
        r"SPLIT/(labelTxt-v1\.5/)?(DOTA-v1\.5_SPLIT|labelTxt)",
        None,
        {"classes": DOTA_2[:16], "count_difficult": True},
    ),
    "dota-2.0": Benchmark(
        (1830, 593, 2792),
        r"SPLIT(-dev)?/images",
        r"SPLIT/(labelTxt-v2\.0/)?(DOTA-v2\.0_SPLIT|labelTxt)",
        None,
        {"classes": DOTA_2},
    ),
    "hrsc2016": Benchmark(
        (436, 181, 444),
        r"FullDataSet/AllImages",
        r"FullDataSet/Annotations",
        r"ImageSets/SPLIT\.txt",
    ),
    "fair1m": Benchmark(
        (16488, 8287, 8137),
        r"SPLIT(idation)?(/part\d)?/images(-\d)?",
        r"SPLIT(idation)?(/part\d)?/labelXml",
        None,
        {"classes": FAIR1M[:34], "ignore_classes": FAIR1M_UNSCORED},
    ),
    "dior-r": Benchmark(
        (5862, 5863, 11738),
        r"JPEGImages-(trainval|test)",
        r"Annotations/Oriented Bounding Boxes",
        r"(ImageSets/)?(Main/)?SPLIT\.txt",
    ),
}
SPLITS = ("train", "val", "test")


def _entries(root: Path) -> list[str]:
    """List folders and split lists, without entering the folders that hold thousands of files."""
    found = []
    for folder, folders, files in os.walk(root, followlinks=True):
        found += [
            os.path.relpath(f"{folder}/{name}", root)
            for name in (*folders, *(f for f in files if f[:-4] in SPLITS))
        ]
        folders[:] = [
            name
            for name in folders
            if not re.match(r"(?i)\.|(all|jpeg)?images(-|$)|labelxml|labeltxt$|dota-v\d\.\d_", name)
        ]
    return sorted(found)


def locate(name: str, root: Path) -> dict[str, Any]:
    """Return the `dataset` keys of a benchmark that was unpacked in ``root``."""
    benchmark, entries = BENCHMARKS[name], _entries(root)

    def find(pattern: str, split: str = "") -> list[Path]:
        pattern = pattern.replace("SPLIT", split)
        if not (
            paths := [
                root / entry
                for entry in entries
                if re.fullmatch(f"(.*/)?{pattern}", entry, re.IGNORECASE)
            ]
        ):
            raise InputError(f"{root}: nothing matches {pattern}, which a download of {name} has")
        return paths

    if benchmark.lists:
        lists = {split: find(benchmark.lists, split)[0] for split in SPLITS}
        return {
            "images": find(benchmark.images),
            "labels": find(benchmark.labels),
            "splits": lists,
            **benchmark.settings,
        }

    def labels(split: str) -> list[Path]:
        """One download may hold several versions' labels; the folders that name this one win."""
        paths = find(benchmark.labels, split)
        versioned = [path for path in paths if re.search(r"-v\d", path.parent.name + path.name)]
        return [
            path for path in versioned if f"-v{name[-3:]}" in path.parent.name + path.name
        ] or paths

    images = {split: find(benchmark.images, split) for split in SPLITS}
    return {
        "images": images,
        "labels": {split: labels(split) for split in SPLITS[:2]},
        **benchmark.settings,
    }


def check_counts(name: str, counts: Mapping[str, int]) -> None:
    """A missing part of a download would otherwise show only as a poor score from the server."""
    for split, official in zip(SPLITS, BENCHMARKS[name].scenes, strict=True):
        # HRSC2016's test list names more images than its paper counts.
        if counts.get(split, official) != official and (name, split, counts[split]) != (
            "hrsc2016",
            "test",
            453,
        ):
            raise InputError(
                f"{name} has {official} {split} scenes, but {counts[split]} were found. "
                "Complete the download, or set `dataset.partial: true` to go on with these."
            )
