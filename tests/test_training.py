import os
import re
import signal
from dataclasses import replace

import numpy as np
import pytest
import timm
import torch
from members import Line, Tiles, drawn_tiles, member, needs_gpu
from PIL import Image, ImageDraw
from safetensors.torch import load_file, save_file
from support import table

from obbstack import ObbstackError
from obbstack.detectors.boxes import to_corners
from obbstack.evaluation.precision import evaluate
from obbstack.presets import MODELS
from obbstack.settings import Inference, Recipe
from obbstack.training import loop
from obbstack.training.devices import claim_devices, hold_gpus
from obbstack.training.inference import Predictor
from obbstack.training.member import Training
from obbstack.training.sampling import Batches, JoinedTiles, upright_classes
from obbstack.training.step import Trainer, augment, rate_share
from obbstack.training.weights import load_weights, save_weights, start_from

CPU = torch.device("cpu")


@pytest.mark.parametrize("crop", [None, 64])
def test_augmentation_moves_pixels_and_labels_together(crop):
    box, image = [70, 50, 36, 12, 0.5], Image.new("RGB", (4 * 160, 4 * 128))
    ImageDraw.Draw(image).polygon(
        (4 * to_corners(torch.tensor(box)) - 0.5).ravel().tolist(), "white"
    )
    batches = Batches(
        Tiles([np.asarray(image.reduce(4))], [[[*box, 1]]]), Recipe(batch=48, crop=crop, zoom=1.3)
    )
    images, targets = augment(batches[0], batches.side)
    checked = 0
    for mass, (x, y, w, h, angle), valid in zip(
        images[:, 0].numpy() / 255, targets.boxes[:, 0].numpy(), targets.valid[:, 0], strict=True
    ):
        if valid and mass.sum() > 0.99 * w * h:
            points = np.indices(mass.shape)[::-1].reshape(2, -1) + 0.5
            np.testing.assert_allclose(np.average(points, 1, mass.ravel()), [x, y], atol=0.4)
            axis = np.linalg.eigh(np.cov(points, aweights=mass.ravel()))[1][:, 1]
            assert abs(axis @ [np.cos(angle), np.sin(angle)]) > 0.999
            checked += 1
    assert checked > 20


def test_an_epoch_of_whole_tiles_visits_each_once_and_no_label_is_cut_off():
    crowd = np.tile([[32, 32, 6, 3, 0, 1]], (700, 1))
    tiles = Tiles([np.zeros((64, 64, 3), np.uint8)] * 7, [crowd, *[crowd[:0]] * 6])
    batches = Batches(tiles, Recipe(batch=7))
    assert sorted(batches.order(0)) == list(range(7))
    assert batches[0].targets.valid.sum() == 700


def test_classes_labelled_as_upright_squares_are_found():
    objects = np.array(
        [
            [9, 9, 20, 19, 0, 0],
            [9, 9, 20, 20, np.pi / 2, 0],
            [9, 9, 20, 20, 0.4, 1],
            [9, 9, 60, 20, 0, 2],
        ]
    )
    assert upright_classes(objects, 3).tolist() == [True, False, False]


def test_the_published_schedules():
    steps = [rate_share(Recipe(), step, 1000) for step in (500, 7999, 8000, 11000)]
    assert steps == pytest.approx([1, 1, 0.1, 0.01])
    assert rate_share(Recipe(schedule="exponential", warmup_steps=0), 2500, 1000) == pytest.approx(
        0.96**2
    )
    assert [
        rate_share(Recipe(schedule="flat_cosine"), step, 1000) for step in (6000, 12000)
    ] == pytest.approx([1, 0.05])


@pytest.mark.parametrize(
    "model", [pytest.param(m, marks=[pytest.mark.slow] * (m == "redet")) for m in MODELS]
)
def test_every_model_overfits_a_few_tiles(model):
    tiles = drawn_tiles(2)
    detector, recipe, _ = member(
        model, epochs=90, batch=2, rotation=0, zoom=1, colour="none", warmup_steps=10
    )
    batches = Batches(tiles, recipe)
    trainer, batch = Trainer(detector, recipe, batches.side, 1, CPU), batches[0]
    for step in range(recipe.epochs):
        trainer.step(step, [batch])
    images, (boxes, label, valid) = augment(batch, batches.side)
    found = Predictor(trainer.model, Inference(), CPU)(
        images.round().byte().permute(0, 2, 3, 1).numpy()
    )
    labels = table(
        to_corners(boxes[valid]).numpy(),
        None,
        label[valid].numpy().astype(str),
        valid.nonzero()[:, 0].numpy().astype(str),
    )
    assert (
        evaluate(
            labels,
            table(found.corners, found.score, found.label.astype(str), found.tile.astype(str)),
        ).mean["ap50"]["area"]
        > 0.95
    )


def after_step(monkeypatch, number, action):
    real = Trainer.step

    def step(self, done, parts):
        loss = real(self, done, parts)
        if done == number:
            action(self)
        return loss

    monkeypatch.setattr(Trainer, "step", step)


def test_a_training_stopped_mid_epoch_resumes_to_the_same_weights(tmp_path, monkeypatch):
    tiles, chosen = drawn_tiles(6, 64), {"epochs": 2, "batch": 2}
    detector, recipe, _ = member("oriented_rcnn", **chosen)
    unbroken, _ = loop.train(detector, tiles, recipe, tmp_path / "a.pt", CPU)
    after_step(monkeypatch, 3, lambda _: os.kill(os.getpid(), signal.SIGTERM))
    with pytest.raises(ObbstackError, match="told to stop at step 4"):
        loop.train(member("oriented_rcnn", **chosen)[0], tiles, recipe, tmp_path / "b.pt", CPU)
    resumed, _ = loop.train(
        member("oriented_rcnn", **chosen)[0], tiles, recipe, tmp_path / "b.pt", CPU
    )
    torch.testing.assert_close(resumed.state_dict(), unbroken.state_dict(), atol=0, rtol=0)


@needs_gpu
@pytest.mark.parametrize("model", [*MODELS, "swin"])
def test_a_deterministic_gpu_repeats_weights_and_detections_though_stopped(
    model, tmp_path, monkeypatch, request
):
    tiles, chosen = drawn_tiles(6, 128), {"epochs": 4, "batch": 2}

    def trained(checkpoint):
        detector, recipe, _ = member(model, **chosen)
        detector, _ = loop.train(detector, tiles, recipe, tmp_path / checkpoint, gpu)
        found = Predictor(detector, Inference(score_floor=1e-3), gpu)(tiles.images)
        assert len(found.score)
        return detector.state_dict(), found

    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))  # so as not to queue for the GPU's lock
    with claim_devices("cuda", 1, deterministic=True) as (gpu,):
        unbroken = trained("a.pt")
        after_step(monkeypatch, 3, lambda _: os.kill(os.getpid(), signal.SIGTERM))
        with pytest.raises(ObbstackError, match="told to stop at step 4"):
            trained("b.pt")
        torch.testing.assert_close(trained("b.pt"), unbroken, atol=0, rtol=0)


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_one_bad_batch_is_skipped_and_a_step_equals_a_plain_one(optimizer):
    recipe = Recipe(
        optimizer=optimizer,
        batch=4,
        accumulate=2,
        warmup_steps=0,
        weight_decay=0,
        average_weights=False,
    )
    batches, model, plain = Batches(drawn_tiles(4, 64), recipe), Line(), Line()
    plain.load_state_dict(model.state_dict())
    trainer, model.poison = Trainer(model, recipe, 64, 10, CPU), np.nan
    assert trainer.step(0, [batches[0], batches[1]]).isnan()
    model.poison = 1.0
    trainer.step(1, [batches[0], batches[1]])
    plain(*augment(Batches(drawn_tiles(4, 64), replace(recipe, accumulate=1))[0], 64))[
        "loss"
    ].backward()
    {"sgd": torch.optim.SGD, "adamw": torch.optim.Adam}[optimizer](plain.parameters(), 0.005).step()
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


def test_a_loss_that_stays_non_finite_fails_and_keeps_the_last_good_checkpoint(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(loop, "SHORTEST_EPOCH_SECONDS", 0)
    after_step(monkeypatch, 4, lambda trainer: setattr(trainer.model, "poison", np.inf))
    with pytest.raises(ObbstackError, match=r"no longer finite.*last good checkpoint"):
        loop.train(Line(), drawn_tiles(4, 64), Recipe(epochs=30), tmp_path / "a.pt", CPU)
    state = torch.load(tmp_path / "a.pt")
    assert (state["step"], state["model"]["conv.weight"].isfinite().all()) == (4, True)


@pytest.mark.parametrize("model", MODELS)
def test_weights_saved_while_training_load_strictly_and_carry_over_to_other_classes(
    model, tmp_path
):
    detector, _, network = member(model)
    images = 255 * torch.rand(1, 3, 64, 64)
    save_weights(detector.train(), model, network, ("plane", "ship"), tmp_path / "w.safetensors")
    loaded, classes = load_weights(tmp_path / "w.safetensors")
    with torch.inference_mode():
        torch.testing.assert_close(
            loaded.detect(images, 32, 0.01), detector.eval().detect(images, 32, 0.01)
        )
    wider = member(model, classes=3)[0]
    start_from(wider, ("ship", "tank", "plane"), tmp_path / "w.safetensors")
    assert (classes, bool(wider.class_rows())) == (("plane", "ship"), True)
    for name, rows in wider.class_rows().items():
        assert torch.equal(
            wider.state_dict()[name][:rows], detector.state_dict()[name][rows : 2 * rows]
        )


def as_published(backbone):
    """Expanded filters and norms, by the names and in the channel order of the authors' network."""

    def reordered(x, axis):
        turns = x.unflatten(axis, (8, -1)).index_select(axis, -torch.arange(8) % 8)
        return turns.transpose(axis, axis + 1).flatten(axis, axis + 1)

    state = {}
    for name, layer in backbone.named_modules():
        name = re.sub(r"stages.(\d)", lambda found: f"layer{int(found[1]) + 1}", name)
        name = re.sub(
            r"(?:stem|path).(\d)",
            lambda found: f"{('conv', 'bn', '')[int(found[1]) % 3]}{int(found[1]) // 3 + 1}",
            name,
        )
        name = name.replace("shortcut", "downsample")
        if hasattr(layer, "kernel"):
            kernel = reordered(layer.kernel().detach(), 0)
            state[f"{name}.filter"] = (
                kernel if name == "conv1" else reordered(kernel, 1)
            ).contiguous()
        elif hasattr(layer, "running_var"):
            state |= {f"{name}.batch_norm_[8].{k}": x for k, x in layer.state_dict().items()}
    return state


def test_redet_starts_from_the_published_backbone(tmp_path):
    source, file = member("redet")[0].backbone, tmp_path / "re_resnet.safetensors"
    source(255 * torch.rand(2, 3, 64, 64))
    save_file(state := as_published(source), file)
    detector = member("redet")[0]
    for weight in detector.backbone.parameters():
        weight.data.zero_()
    start_from(detector, ("ship",), file)
    torch.testing.assert_close(detector.backbone.state_dict(), source.state_dict())
    with pytest.raises(ObbstackError, match="not a ReResNet of this member's depth"):
        start_from(member("redet", depth=50)[0], ("ship",), file)
    save_file(state | {"conv1.filter": torch.randn(64, 3, 7, 7)}, file)
    with pytest.raises(ObbstackError, match="conv1 do not turn"):
        start_from(detector, ("ship",), file)


def trained(folder, processes=1, score=None, **chosen):
    _, recipe, network = member("oriented_rcnn", **{"epochs": 2, "batch": 4} | chosen)
    output = folder / "weights.safetensors"
    Training("oriented_rcnn", network, recipe, drawn_tiles(8, 64), output, score=score).run(
        [CPU] * processes
    )
    return load_file(output)


def test_two_processes_match_one_at_the_same_total_batch(tmp_path):
    """Batch norm and the losses' denominators see half a batch, as they do with accumulation."""
    alone = trained(tmp_path / "one", accumulate=2, frozen_norms=True)
    shared = trained(tmp_path / "two", processes=2, frozen_norms=True)
    torch.testing.assert_close(shared, alone, atol=1e-6, rtol=0)
    start = member("oriented_rcnn")[0].state_dict()
    assert (alone["heads.0.classify.weight"] - start["heads.0.classify.weight"]).abs().max() > 1e-4


def test_patience_stops_and_keeps_the_best_epoch(tmp_path):
    scores = iter([0.2, 0.5, 0.4, 0.5, 0.9])
    stopped = trained(
        tmp_path / "a", score=lambda _: next(scores), epochs=9, patience=2, keep_epochs=[2]
    )
    assert list(scores) == [0.9]
    torch.testing.assert_close(stopped, load_file(tmp_path / "a/.epoch-2"), atol=0, rtol=0)


def test_joined_tiles_renumber_their_classes():
    first, second = drawn_tiles(2), drawn_tiles(3)
    second.classes = ("boat", "plane")
    both = JoinedTiles(first, second)
    assert both.classes == ("boat", "plane", "ship")
    np.testing.assert_array_equal(both.objects(1)[:, 5], first.objects(1)[:, 5] + 1)
    np.testing.assert_array_equal(both.objects(4), second.objects(2))
    assert both.pixels(4) is second.pixels(2)


def test_jobs_take_separate_gpus_and_a_gpu_job_without_one_fails(tmp_path, monkeypatch):
    with (
        hold_gpus(list("abc"), 1, tmp_path) as first,
        hold_gpus(list("abc"), 2, tmp_path) as second,
    ):
        assert (first, second) == ([0], [1, 2])
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(ObbstackError, match="sees no GPU"), claim_devices("cuda", 1):
        pass


def test_redet_starts_from_a_distilled_backbone(tmp_path):
    save_file(timm.create_model("resnet10t").state_dict(), teacher := tmp_path / "t.safetensors")
    stems = []
    for distil_epochs in (0, 2):
        detector, recipe, network = member("redet", epochs=1, batch=2, learning_rate=1e-12)
        recipe, output = (
            replace(recipe, distil_epochs=distil_epochs),
            tmp_path / f"{distil_epochs}/w",
        )
        Training("redet", network, recipe, drawn_tiles(2), output, teacher).run([CPU])
        stems.append(load_file(output)["backbone.stem.0.weight"] - detector.backbone.stem[0].weight)
    assert stems[0].abs().max() < 1e-6 < 1e-3 < stems[1].abs().max()
