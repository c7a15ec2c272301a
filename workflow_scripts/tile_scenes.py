"""Cut one split into tiles."""

from pathlib import Path

from obbstack.formats import parquet
from obbstack.imagery.tiling import write_tiles
from obbstack.workflow.job import Job, run
from obbstack.workflow.scene_lists import read_scenes


def main(job: Job) -> None:
    data = job.params.data
    scenes = read_scenes(Path(job.input.scenes), job.params.root)
    labels = parquet.load(job.input.labels[0]) if job.input.labels else None
    write_tiles(
        scenes,
        job.params.tiling,
        data.radiometry,
        Path(job.output.tiles),
        labels,
        job.threads,
    )


if __name__ == "__main__":
    run(main, snakemake)  # type: ignore[name-defined]  # noqa: F821
