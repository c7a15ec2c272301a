"""Measure one member's speed."""

from pathlib import Path

from obbstack.files import write_json
from obbstack.imagery.store import TileStore
from obbstack.settings import Inference
from obbstack.training.detection import Member
from obbstack.training.devices import claim_devices
from obbstack.training.weights import load_weights
from obbstack.workflow.job import Job, run


def main(job: Job) -> None:
    member, tiles = job.params.member, TileStore(Path(job.input.tiles[0]))
    with claim_devices(member.device, job.threads, 1, member.deterministic) as (device,):
        detector = Member(*load_weights(Path(job.input.weights)), member.group(Inference), device)
        write_json(Path(job.output.speed), detector.tiles_per_second(tiles))


if __name__ == "__main__":
    run(main, snakemake)  # type: ignore[name-defined]  # noqa: F821
