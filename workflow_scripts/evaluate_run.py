"""Score every member and method."""

from pathlib import Path

from obbstack.files import write_json
from obbstack.workflow.job import Job, run
from obbstack.workflow.results import score_run


def main(job: Job) -> None:
    write_json(Path(job.output.results), score_run(job.params.plan, job.input))


if __name__ == "__main__":
    run(main, snakemake)  # type: ignore[name-defined]  # noqa: F821
