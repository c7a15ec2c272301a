"""Imports point one way."""

import ast
import subprocess
import sys

import pytest
from runs import REPOSITORY

PACKAGE = REPOSITORY / "src/obbstack"
BASE = {"arrays", "errors", "files", "names", "progress", "settings", "table"}
MAY_IMPORT = {
    "geometry": {"arrays"},
    "evaluation": {"arrays", "errors", "table", "geometry"},
    "ensemble": {"arrays", "errors", "progress", "table", "geometry", "evaluation"},
    "detectors": {"errors", "settings"},
    "imagery": BASE | {"geometry"},
    "formats": BASE | {"geometry", "imagery"},
    "training": BASE | {"presets", "geometry", "imagery", "detectors"},
    "report": BASE | {"config", "geometry", "imagery", "formats", "evaluation", "ensemble"},
}


def imported(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


@pytest.mark.parametrize("part", MAY_IMPORT)
def test_a_part_imports_only_what_lies_below_it(part):
    names = {name for file in (PACKAGE / part).glob("*.py") for name in imported(file)}
    assert {name.split(".")[1] for name in names if name.startswith("obbstack.")} <= MAY_IMPORT[
        part
    ] | {part}
    libraries = {name.split(".")[0] for name in names}
    assert "snakemake" not in libraries
    assert "torch" not in libraries or part in ("detectors", "training")


@pytest.mark.parametrize(
    ("modules", "absent"),
    [
        ("cli.main", "numpy pydantic"),
        ("cli.boxes", "torch snakemake pandas rasterio shapely pydantic"),
        ("workflow.snakefile", "torch numba rasterio"),
        (
            "training.step detectors.redet detectors.rtmdet detectors.bbavectors",
            "numba rasterio shapely pyarrow snakemake",
        ),
    ],
)
def test_entry_points_stay_light(modules, absent):
    code = f"import sys, {', '.join(f'obbstack.{name}' for name in modules.split())}; print(*sys.modules)"
    assert not set(absent.split()) & set(
        subprocess.check_output([sys.executable, "-c", code], text=True).split()
    )
