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


def _dota(version: str, scenes: tuple[int, int, int], **settings: Any) -> Benchmark:
    images = "SPLIT(-dev)?/images" if version == "2.0" else "SPLIT/images"
    v = re.escape(f"-v{version}")
    # Files directly in `labelTxt-v1.5` could be from its archive of upright labels.
    labels = f"SPLIT/(labelTxt{v}/)?(labelTxt|DOTA{v}_SPLIT)"
    return Benchmark(scenes, images, labels, None, settings)


BENCHMARKS = {
    "dota-1.0": _dota("1.0", (1411, 458, 937), classes=DOTA),
    "dota-1.5": _dota("1.5", (1411, 458, 937), classes=DOTA_2[:16], count_difficult=True),
    "dota-2.0": _dota("2.0", (1830, 593, 2792), classes=DOTA_2),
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


def _example(pattern: str) -> str:
    """Return the plainest path that a pattern matches."""
    return re.sub(r"\([^)]*\)\?|\|[^)]*\)|[(\\]", "", pattern)


def _entries(root: Path) -> list[str]:
    """List folders and split lists, without entering the folders that hold thousands of files."""
    found = []
    for folder, folders, files in os.walk(root, followlinks=True):
        names = [*folders, *(name for name in files if name[:-4] in SPLITS)]
        found += [os.path.relpath(f"{folder}/{name}", root) for name in names]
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
        wanted = re.compile(f"(.*/)?{pattern}", re.IGNORECASE)
        paths = [root / entry for entry in entries if wanted.fullmatch(entry)]
        if not paths:
            raise InputError(
                f"{root}: found nothing like {_example(pattern)}, which a download of {name} has. "
                "Unpack each archive into a folder of its name, or give `images` and `labels`."
            )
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
        return [path for path in paths if f"-v{name[-3:]}" in path.parent.name + path.name] or paths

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
        found = counts.get(split, official)
        if found != official and (name, split, found) != ("hrsc2016", "test", 453):
            raise InputError(
                f"{name} has {official} {split} scenes, but {found} were found. "
                "Complete the download, or set `dataset.partial: true` to go on with these."
            )
