"""Write the run's report."""

from pathlib import Path

from obbstack.workflow.job import Job, run
from obbstack.workflow.reporting import report_run


def main(job: Job) -> None:
    report_run(job.params.plan, job.input, Path(job.output.page))


if __name__ == "__main__":
    run(main, snakemake)  # type: ignore[name-defined]  # noqa: F821
