"""Glue between the config, Snakemake and the library."""

from pathlib import Path

PACKAGE = Path(__file__).parent.parent
# A wheel carries the workflow inside the package; a checkout has it at the top.
ROOT = PACKAGE if (PACKAGE / "Snakefile").exists() else PACKAGE.parent.parent
