"""Run one member over one shard of tiles."""

from pathlib import Path

import numpy as np

from obbstack.formats import parquet
from obbstack.imagery.store import TileStore
from obbstack.settings import Inference
from obbstack.training.detection import Member
from obbstack.training.devices import claim_devices
from obbstack.training.weights import load_weights
from obbstack.workflow.job import Job, run


def main(job: Job) -> None:
    member, tiles = job.params.member, TileStore(Path(job.input.tiles[0]))
    shards = np.array_split(np.arange(len(tiles)), member.shards(job.wildcards.split))
    with claim_devices(member.device, job.threads, 1, member.deterministic) as (device,):
        detector = Member(*load_weights(Path(job.input.weights)), member.group(Inference), device)
        found = detector.detect_stored(tiles, shards[int(job.wildcards.shard)])
    parquet.save(found, job.output.found)


if __name__ == "__main__":
    run(main, snakemake)  # type: ignore[name-defined]  # noqa: F821
