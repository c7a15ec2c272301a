"""The peers' steps, at our tile size and batch, in each setting that might be their fastest.

They are spared what we are not: their images wait on the device, already augmented, and no box
reaches their last NMS.
"""

import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
from member_work import CLASSES, Case, Work
from torch.utils._pytree import tree_map

ORIENTED_DET = {
    "oriented_rcnn": "oriented_rcnn/dota_le90_1x.json",
    "rtmdet": "rotated_rtmdet/dota_le90_3x_s.json",
}


def _inputs(case: Case, mode: str) -> tuple[torch.Tensor, torch.Tensor]:
    batch = case.batches.recipe.batch if mode == "train" else case.inference_batch
    images = torch.from_numpy(case.tiles.images[:batch]).permute(0, 3, 1, 2) / 255
    objects = torch.stack([torch.from_numpy(case.tiles.objects(k)) for k in range(batch)])
    return images.contiguous().to(case.device), objects.to(case.device)


def _work(model, loss: Callable, find: Callable, mode: str, half: bool, images) -> Work:
    optimizer = torch.optim.SGD(model.train(mode == "train").parameters(), 1e-7, 0.9)
    precision = torch.autocast(images.device.type, torch.bfloat16, enabled=half)

    def train() -> None:
        optimizer.zero_grad()
        with precision:
            total = loss()
        total.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 35)
        optimizer.step()

    return train if mode == "train" else torch.no_grad()(precision(find)), len(images)


def oriented_det(case: Case, mode: str, half: bool) -> Work:
    import oriented_det
    from oriented_det.train.config import TrainingExperimentConfig
    from tools.train import create_model_from_config

    configs = Path(oriented_det.__file__).with_name("configs")
    config = TrainingExperimentConfig.load(configs / ORIENTED_DET[case.model])
    config.model.pretrained_backbone = False
    config.model.inference_pre_nms_score_threshold = 0.999
    if case.model == "rtmdet":
        config.model.backbone = "cspnext_l"
    model = create_model_from_config(config, CLASSES, case.device)[0]
    if half:
        model.to(memory_format=torch.channels_last)
    if half and case.model == "rtmdet":  # its loss fails on 16-bit inputs
        model.head.register_forward_hook(lambda _, __, out: tree_map(torch.Tensor.float, out))
    images, objects = _inputs(case, mode)
    targets = [{"rboxes": held[:, :5], "labels": held[:, 5].long() + 1} for held in objects]

    def loss() -> torch.Tensor:
        return sum(x for name, x in model(list(images), targets).items() if "loss" in name)

    return _work(model, loss, lambda: model(list(images)), mode, half, images)


def ultralytics(case: Case, mode: str, compiling: bool) -> Work:
    """It has none of our architectures. YOLO11x, with 59 million parameters, is nearest to RTMDet-L."""
    os.environ["YOLO_OFFLINE"] = "1"
    from ultralytics.cfg import get_cfg
    from ultralytics.nn.tasks import OBBModel

    model = OBBModel("yolo11x-obb.yaml", nc=CLASSES, verbose=False)
    model.args = get_cfg()
    model = model if mode == "train" else model.fuse(verbose=False)
    model.to(case.device, memory_format=torch.channels_last)
    images, objects = _inputs(case, mode)
    rows = objects.flatten(0, 1)
    batch = {
        "img": images,
        "batch_idx": torch.arange(len(images)).repeat_interleave(objects.shape[1]).to(rows),
        "cls": rows[:, 5:],
        "bboxes": torch.cat([rows[:, :4] / case.tiles.tile, rows[:, 4:5] % (torch.pi / 2)], 1),
    }
    if compiling and mode == "infer":
        with torch.no_grad(), torch.autocast(images.device.type, torch.bfloat16):
            model.eval()(images)  # it keeps its anchors, and making them would break the graph
    run = torch.compile(model) if compiling else model  # as its `compile=True` does

    def loss() -> torch.Tensor:
        return model.loss(batch, run(images))[0].sum()

    return _work(model, loss, lambda: run(images), mode, True, images)


def peers(case: Case, mode: str) -> Iterator[tuple[str, Callable[[], Work]]]:
    ours = partial(oriented_det, case, mode)
    if case.model in ORIENTED_DET:
        yield "oriented-det, its own config", partial(ours, False)
        yield "oriented-det, bfloat16", partial(ours, True)
    if case.model == "rtmdet":
        yield "Ultralytics YOLO11x, bfloat16", partial(ultralytics, case, mode, False)
    if case.model == "rtmdet" and case.compile:
        yield "Ultralytics YOLO11x, bfloat16, compiled", partial(ultralytics, case, mode, True)
