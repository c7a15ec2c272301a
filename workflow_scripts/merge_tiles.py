"""Merge one member's tiles into scenes."""

from dataclasses import replace
from pathlib import Path

from obbstack.files import read_json
from obbstack.formats import parquet
from obbstack.imagery.merging import merge_tiles
from obbstack.imagery.store import PLACE, TileStore
from obbstack.settings import Merging
from obbstack.table import concatenate
from obbstack.workflow.job import Job, run


def main(job: Job) -> None:
    found, index = (
        concatenate([parquet.load(file) for file in job.input.found]),
        TileStore(Path(job.input.tiles)).index,
    )
    place = {key: index[key][found.columns["tile"]] for key in PLACE}
    merged = merge_tiles(found, place, job.params.member.group(Merging))
    train, *held_out = (
        frozenset(read_json(job.params.data.folder / f"{split}.json"))
        for split in ("train", "val", "test")
    )
    # Separate folders may reuse a name; such a scene of val or test was not trained on.
    parquet.save(replace(merged, trained_on=train.difference(*held_out)), job.output.detections)


if __name__ == "__main__":
    run(main, snakemake)  # type: ignore[name-defined]  # noqa: F821
