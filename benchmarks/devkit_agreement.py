"""Check per-class AP against figures from DOTA_devkit, given in the shape of `evaluate --json`."""

import argparse
import json
from pathlib import Path

import obbstack


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("labels", "detections", "reference"):
        parser.add_argument(name, type=Path)
    args = parser.parse_args()
    ours = obbstack.evaluate(args.labels, args.detections).classes
    gaps = {
        (name, metric, variant): abs(ours[name][metric][variant] - value)
        for name, metrics in json.loads(args.reference.read_text())["classes"].items()
        for metric, variants in metrics.items()
        for variant, value in variants.items()
    }
    worst = max(gaps, key=gaps.get)
    print(f"{len(gaps)} figures; the largest difference is {gaps[worst]:.1e}, in {' '.join(worst)}")
    raise SystemExit(gaps[worst] > 1e-5)


if __name__ == "__main__":
    main()
