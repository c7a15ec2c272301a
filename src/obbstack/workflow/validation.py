"""Scoring a detector on val while it trains."""

from dataclasses import dataclass, replace

from obbstack.detectors.base import Detector
from obbstack.evaluation.precision import evaluate
from obbstack.settings import Inference, Merging, Tiling
from obbstack.table import concatenate
from obbstack.training.detection import Member
from obbstack.training.scene_detection import SceneMember, detect_scenes
from obbstack.workflow.inventory import labels_of, scenes_of
from obbstack.workflow.plan import TrainedPlan
from obbstack.workflow.survey import Survey

PIXELS_TO_SHOW = 8_000_000


@dataclass(frozen=True)
class Validation:
    """Uses all of val where the score decides when to stop, and else a few scenes."""

    member: TrainedPlan
    data: Survey
    classes: tuple[str, ...]

    def __call__(self, detector: Detector) -> float:
        member, val = self.member, self.data.splits["val"]
        scenes, labels = scenes_of(self.data, "val"), labels_of(self.data, "val")
        if not member.settings["patience"]:
            names = [
                labels.scenes[k] for k in sorted(set(labels.scene[~labels.difficult].tolist()))
            ]
            pixels = member.tile_counts["val"] * member.settings["tile"] ** 2
            count = max(1, PIXELS_TO_SHOW * val.scenes // max(pixels, 1))
            labels = labels.recode(names[:: -(-len(names) // count)])
        device = next(detector.parameters()).device
        running = Member(detector, self.classes, replace(member.group(Inference), views=1), device)
        groups = detect_scenes(
            {name: scenes[name] for name in labels.scenes},
            [SceneMember(running, member.group(Tiling), member.group(Merging))],
            self.data.radiometry,
        )
        found = concatenate([boxes for (boxes,) in groups])
        return evaluate(labels, found).mean["ap50"]["area"]
