"""Fuse the test detections."""

from obbstack import jobs
from obbstack.formats import parquet
from obbstack.workflow.fusing import load_members, load_model
from obbstack.workflow.job import Job, run


def main(job: Job) -> None:
    fused = jobs.fuse(load_members(job.input.test), load_model(job.input.model), tiles="keep")
    parquet.save(fused, job.output.fused)


if __name__ == "__main__":
    run(main, snakemake)  # type: ignore[name-defined]  # noqa: F821
