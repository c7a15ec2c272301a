"""Download one backbone's pretrained weights."""

from pathlib import Path

from obbstack.workflow.backbones import fetch_backbone
from obbstack.workflow.job import Job, run


def main(job: Job) -> None:
    fetch_backbone(job.wildcards.backbone, Path(job.output.weights))


if __name__ == "__main__":
    run(main, snakemake)  # type: ignore[name-defined]  # noqa: F821
