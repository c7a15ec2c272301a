"""Import one split of someone else's detections."""

from obbstack.formats import parquet
from obbstack.workflow.importing import import_member
from obbstack.workflow.job import Job, run


def main(job: Job) -> None:
    boxes = import_member(
        job.wildcards.member, job.params.member.source, job.wildcards.split, job.params.data
    )
    parquet.save(boxes, job.output.detections)


if __name__ == "__main__":
    run(main, snakemake)  # type: ignore[name-defined]  # noqa: F821
