"""Write a submission for each row of the results table."""

from pathlib import Path

from obbstack.files import read_json
from obbstack.formats.options import Options
from obbstack.formats.writing import write
from obbstack.names import FAIR1M, FAIR1M_UNSCORED
from obbstack.workflow.fusing import fused_rows, load_members
from obbstack.workflow.job import Job, run


def main(job: Job) -> None:
    data, members = job.params.plan.data, load_members(job.input.test)
    rows = members | fused_rows(job.params.plan, job.input)
    scenes = list(read_json(data.folder / "test.json"))
    options = Options(format="fair1m" if set(data.classes) <= set(FAIR1M) else "dota")
    classes = [name for name in data.classes if name not in FAIR1M_UNSCORED]
    for file in map(Path, job.output.zips):
        write(rows[file.stem].recode(classes=classes), file, options, scenes or None)


if __name__ == "__main__":
    run(main, snakemake)  # type: ignore[name-defined]  # noqa: F821
