"""Reading an imported member's detections for one split of a run."""

from obbstack.config import Imported
from obbstack.errors import InputError, some
from obbstack.formats.members import coverage, read_member, reconcile, with_lists
from obbstack.progress import log
from obbstack.table import Boxes
from obbstack.workflow.inventory import reading_options, scenes_of
from obbstack.workflow.scene_lists import image_paths
from obbstack.workflow.splitting import restricted
from obbstack.workflow.survey import Survey


def import_member(name: str, member: Imported, split: str, data: Survey) -> Boxes:
    scenes = scenes_of(data, split)
    sources = [scene.part_of or own for own, scene in scenes.items()]
    boxes = read_member(
        member.detections[split], reading_options(member, image_paths(scenes)), data.classes
    )
    boxes = reconcile({name: boxes}, sources or None, data.classes, member.tiles)[name]
    boxes = with_lists(boxes, member.scenes, member.trained_on)
    if split == "val" and (seen := sorted(boxes.trained_on.intersection(sources))):
        raise InputError(
            f"member {name} trained on {len(seen)} val scenes ({some(seen, 3)}), so it cannot be stacked there"
        )
    log.info(
        "%s, %s: %s", name, split, coverage(name, boxes, sources or boxes.scenes, data.classes)
    )
    boxes = boxes.recode(classes=data.classes)
    return restricted(boxes, scenes) if scenes else boxes
