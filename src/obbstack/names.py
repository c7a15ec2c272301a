"""Names of scenes and classes, and the class lists of the public benchmarks."""

import re
import unicodedata
from pathlib import PureWindowsPath

IMAGE_SUFFIXES = frozenset({".tif", ".tiff", ".vrt", ".jp2", ".png", ".jpg", ".jpeg", ".bmp"})
RUN_OUTPUTS = (
    *("store", "members", "ensemble", "bundle", "submissions", "figures", "logs"),
    *("results.json", "run.json", "report.html"),
)
RUN_MARKER = "store/.obbstack"
BUNDLE_VERSION = 1
# Beside a member's weights. Snakemake deletes a killed job's outputs, and these survive it.
FINISHED, CHECKPOINT, KEPT_EPOCH = ".finished", "resume.pt", ".epoch-{}"
SHEET_ENDING = ".tiles.png"  # what `check` draws, which must never be taken for a scene
FORMULA = re.compile(r"'*[=+\-@\t\r]")

DOTA = (
    *("plane", "baseball-diamond", "bridge", "ground-track-field", "small-vehicle"),
    *("large-vehicle", "ship", "tennis-court", "basketball-court", "storage-tank"),
    *("soccer-ball-field", "roundabout", "harbor", "swimming-pool", "helicopter"),
)
DOTA_2 = (*DOTA, "container-crane", "airport", "helipad")
FAIR1M_UNSCORED = ("other-airplane", "other-ship", "other-vehicle")
FAIR1M = (
    *("Boeing737", "Boeing747", "Boeing777", "Boeing787", "C919", "A220", "A321", "A330", "A350"),
    *("ARJ21", "Passenger Ship", "Motorboat", "Fishing Boat", "Tugboat", "Engineering Ship"),
    *("Liquid Cargo Ship", "Dry Cargo Ship", "Warship", "Small Car", "Bus", "Cargo Truck"),
    *("Dump Truck", "Van", "Trailer", "Tractor", "Excavator", "Truck Tractor", "Basketball Court"),
    *("Tennis Court", "Football Field", "Baseball Field", "Intersection", "Roundabout", "Bridge"),
    *FAIR1M_UNSCORED,
)


def composed(name: str) -> str:
    """One spelling for accents, which macOS stores apart from their letters."""
    return unicodedata.normalize("NFC", name)


def class_key(name: str) -> str:
    """What is left of a class name without its case, spaces, hyphens and underscores."""
    return re.sub(r"[\s_-]+", "", unicodedata.normalize("NFKC", name).casefold())


def without_image_suffix(name: str) -> str:
    stem, dot, suffix = name.rpartition(".")
    return stem if stem and (dot + suffix).lower() in IMAGE_SUFFIXES else name


def scene_of(image: str) -> str:
    """The scene that an image's path stands for. Dots inside the name stay."""
    return composed(without_image_suffix(PureWindowsPath(image).name))


def as_text(cell: str) -> str:
    """Stop a spreadsheet from taking a name for a formula."""
    return f"'{cell}" if FORMULA.match(cell) else cell
