"""Each fast path against its plain form. Those that exist only on a GPU skip without one."""

import math

import numpy as np
import pytest
import torch
from members import DEVICE, drawn_tiles, member, needs_gpu
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn import functional as F

from obbstack.detectors import lookup, suppression
from obbstack.detectors.backbone import Backbone
from obbstack.detectors.base import Targets
from obbstack.detectors.equivariant import TURNS, GroupConv, filter_basis, turn_fields
from obbstack.detectors.folding import Folded, folded
from obbstack.detectors.pyramid import doubled, plus_doubled
from obbstack.presets import MODELS
from obbstack.settings import Inference, Network
from obbstack.training import acceleration, devices
from obbstack.training.inference import Predictor
from obbstack.training.sampling import Batches
from obbstack.training.step import Trainer, augment


@pytest.fixture
def _in_float32(monkeypatch):
    monkeypatch.setattr(devices, "has_bfloat16", lambda _: False)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def distance(found, expected):
    found, expected = (torch.cat([x.flatten() for x in each]) for each in (found, expected))
    return float((found - expected).norm() / expected.norm())


@pytest.mark.parametrize(("count", "taps", "width"), [(37, 16, 256), (301, 1, 24), (1, 4, 3)])
def test_blending_rows_equals_embedding_bag_with_its_gradient(count, taps, width):
    torch.manual_seed(0)
    table = torch.randn(20, width, device=DEVICE, requires_grad=True)
    rows = torch.randint(19, (count, taps), device=DEVICE)
    weights = torch.randn(count, taps, device=DEVICE).relu()
    found = lookup.blend_rows(table, rows, weights)
    sums = F.embedding_bag(rows, table, per_sample_weights=weights, mode="sum")
    gradient, own = (torch.autograd.grad(x.square().sum() / 2, table)[0] for x in (sums, found))
    torch.testing.assert_close((found, own), (sums, gradient), atol=1e-3, rtol=1e-4)
    # Without a GPU the kernel runs in Triton's interpreter.
    visit = pytest.importorskip("obbstack.detectors.kernels").visit
    found, own = torch.full_like(sums, math.nan), torch.zeros_like(table)
    visit(table.detach(), rows.int(), weights, found, back=False)
    visit(own, rows.int(), weights, found, back=True)
    torch.testing.assert_close((found, own), (sums, gradient), atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("count", [1, 150])
def test_the_triton_nms_equals_the_matrix_form(count):
    pytest.importorskip("triton")
    torch.manual_seed(0)
    boxes = 10 + 20 * torch.rand(2, count, 4, device=DEVICE)
    expected = suppression.survives_nms(boxes.cpu(), 0.5)
    assert torch.equal(suppression.unbeaten(boxes, 0.5).cpu(), expected)
    assert 0 < expected.sum() <= max(2, count)


@pytest.mark.parametrize("shape", [(1, 1), (3, 5)])
def test_doubling_equals_interpolation(shape):
    x, fine = torch.randn(2, 4, *shape), torch.randn(2, 4, 2 * shape[0], 2 * shape[1])
    nearest, smooth = (F.interpolate(x, scale_factor=2.0, mode=m) for m in ("nearest", "bilinear"))
    found = doubled(x), doubled(x, bilinear=True), plus_doubled(fine, x)
    torch.testing.assert_close(found, (nearest, smooth, fine + nearest))


@pytest.mark.parametrize("name", ["resnet18", "resnet26d", "resnext50_32x4d", "resnetblur18"])
def test_every_kind_of_resnet_folds(name):
    backbone, images = Backbone(Network(name)).to(DEVICE), 255 * torch.rand(2, 3, 64, 64).to(DEVICE)
    with torch.no_grad():
        for weight in (p for p in backbone.parameters() if p.dim() == 1):
            weight.uniform_(0.2, 1)
        backbone(images)
        assert distance(folded(backbone, torch.float32)(images), backbone.eval()(images)) < 2e-3


@pytest.mark.parametrize(("inputs", "side"), [(3, 7), (16, 3), (24, 1)])
def test_filter_expansion_equals_its_definition(inputs, side):
    layer, basis = GroupConv(inputs, 16, side), filter_basis(side)
    turns = 1 if inputs == 3 else TURNS
    weight = layer.weight.unflatten(2, (turns, -1))
    kernel = layer.kernel().unflatten(0, (TURNS, -1)).unflatten(2, (turns, -1))
    for i, j in np.ndindex(TURNS, turns):
        expected = torch.einsum("fbg,byx->fgyx", weight[:, :, (j - i) % turns], basis[i])
        torch.testing.assert_close(kernel[i, :, j], expected)


def test_turning_fields_equals_a_product_with_each_boxs_matrix():
    torch.manual_seed(0)
    pooled = torch.randn(2, 9, 3, 3, 24, device=DEVICE, requires_grad=True)
    angle = torch.linspace(-2 * math.pi, 2.25 * math.pi, 18, device=DEVICE).view(2, 9)
    angle[1] += torch.rand_like(angle[1])  # the others lie on an orientation
    steps = torch.arange(TURNS, device=DEVICE)
    apart = (steps - steps[:, None] - angle[..., None, None] * 4 / math.pi) % TURNS
    matrix = (1 - torch.minimum(apart, TURNS - apart)).relu()
    product = matrix[:, :, None, None, :, :, None] * pooled.unflatten(-1, (1, TURNS, -1))
    found, expected = turn_fields(pooled, angle), product.sum(-2).flatten(-2)
    own, gradient = (torch.autograd.grad(x.sin().sum(), pooled)[0] for x in (found, expected))
    torch.testing.assert_close((found, own), (expected, gradient), atol=1e-4, rtol=0)


@pytest.mark.parametrize("model", MODELS)
def test_folding_changes_no_detection_and_spares_the_original(model):
    detector, images = member(model)[0], 255 * torch.rand(2, 3, 64, 96)
    detector.detect(images, 16, 0.01)  # moves the norms' statistics
    before = {name: value.clone() for name, value in detector.state_dict().items()}
    fast = folded(detector, torch.float32)
    assert detector.training
    torch.testing.assert_close(detector.state_dict(), before, atol=0, rtol=0)
    with torch.no_grad():
        found, expected = (x.detect(images, 16, 0.01) for x in (fast, detector.eval()))
        assert distance([found.scores], [expected.scores]) < 1e-4
        assert distance(fast.backbone(images), detector.backbone(images)) < 1e-4


@pytest.mark.parametrize("model", MODELS)
def test_each_model_compiles_as_one_graph_that_gives_the_same_losses(model):
    detector, recipe, _ = member(model, batch=2)
    inputs = augment(Batches(drawn_tiles(2, 64), recipe)[0], 64)
    losses = []
    for run in (detector, torch.compile(detector, backend="eager", fullgraph=True)):
        torch.manual_seed(0)
        losses.append(run(*inputs))
    torch.testing.assert_close(*losses)
    detect = folded(detector, torch.float32).detect
    whole = torch.compile(detect, backend="eager", fullgraph=True)
    torch.testing.assert_close(whole(inputs[0], 16, 0.01), detect(inputs[0], 16, 0.01))
    torch.compiler.reset()


@pytest.mark.skipif(not torch.version.cuda, reason="needs torch's CUDA build")
@pytest.mark.filterwarnings("ignore:Accessing the data pointer of FakeTensor")
@pytest.mark.parametrize("triton", [True, False])
@pytest.mark.parametrize("model", MODELS)
def test_the_gpus_branches_give_the_cpus_shapes_and_stay_on_the_device(model, triton, monkeypatch):
    """Fake CUDA tensors need no GPU. They have no values, and refuse to mix with the CPU's."""
    monkeypatch.setattr(lookup, "HAS_TRITON", triton)
    monkeypatch.setattr(Folded, "to", lambda layer, _: layer)  # fake weights cannot be swapped
    detector, recipe, _ = member(model, batch=2)
    images, targets = augment(Batches(drawn_tiles(2, 64), recipe)[0], 64)

    def results(images, targets):
        found = folded(detector, torch.float32).detect(images, 16, 0.01)
        return [
            (x.shape, x.dtype, x.is_cuda) for x in (*found, *detector(images, targets).values())
        ]

    def fake(x):
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="cuda")

    with torch.no_grad():
        expected = [(shape, dtype, True) for shape, dtype, _ in results(images, targets)]
        with FakeTensorMode(allow_non_fake_inputs=True):
            for held in (x for m in detector.modules() for x in (m._parameters, m._buffers)):
                held.update({name: fake(x) for name, x in held.items() if x is not None})
            assert results(fake(images), Targets(*map(fake, targets))) == expected


def trainer_and_parts(model, static=True, compiling=False):
    """A rate of nearly nothing keeps the weights still, so that errors do not grow with the steps."""
    chosen = {"batch": 4, "accumulate": 2, "optimizer": "sgd", "learning_rate": 1e-12}
    detector, recipe, _ = member(model, **chosen)
    detector.static, batches = static, Batches(drawn_tiles(8, 128), recipe, one_shape=True)
    compile_for = batches.least_labels if compiling else None
    trainer = Trainer(detector, recipe, batches.side, 10, DEVICE, compile_for)
    parts = [batches[k] for k in range(8)]
    batches.least_labels *= 2
    parts[3::2] = [batches[k] for k in range(3, 8, 2)]  # a second shape comes between
    return trainer, [parts[k : k + 2] for k in range(0, 8, 2)]


def losses_and_gradients(trainer, steps):
    losses = [trainer.step(number, parts) for number, parts in enumerate(steps)]
    return losses, [state["momentum_buffer"] for state in trainer.optimizer.state.values()]


@needs_gpu
@pytest.mark.usefixtures("_in_float32")
@pytest.mark.parametrize("compiling", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("model", MODELS)
def test_fast_training_gives_the_plain_losses_and_gradients(model, compiling, monkeypatch):
    monkeypatch.setattr("torch._inductor.config.fallback_random", True)  # the same samples
    fast = losses_and_gradients(*trainer_and_parts(model, compiling=compiling))
    monkeypatch.setattr(lookup, "HAS_TRITON", False)
    plain = losses_and_gradients(*trainer_and_parts(model, static=False))
    errors = [distance(*pair) for pair in zip(fast, plain, strict=True)]
    print(model, compiling, errors)
    assert errors[0] < 1e-3
    assert errors[1] < 2e-2  # a tie among samples or at a ReLU may fall the other way


@needs_gpu
@pytest.mark.parametrize("triton", [True, False])
@pytest.mark.parametrize("model", [*MODELS, "swin"])
def test_a_training_step_never_waits_for_the_gpu(model, triton, monkeypatch):
    monkeypatch.setattr(lookup, "HAS_TRITON", triton)
    trainer, steps = trainer_and_parts(model)
    losses_and_gradients(trainer, steps)
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss = trainer.step(4, steps[-1])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite()


@needs_gpu
@pytest.mark.usefixtures("_in_float32")
@pytest.mark.parametrize("compiling", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("model", MODELS)
def test_fast_inference_gives_the_plain_detections(model, compiling, monkeypatch):
    tiles = drawn_tiles(16, 128)
    detector, recipe, _ = member(model, epochs=300, learning_rate=2e-3, warmup_steps=10)
    batches = Batches(tiles, recipe, one_shape=True)
    trainer = Trainer(detector, recipe, batches.side, 1, DEVICE)
    for step in range(recipe.epochs):
        trainer.step(step, [batches[step % 16]])
    settings = Inference(score_floor=0.3, views=2)
    monkeypatch.setitem(acceleration.PIXELS_TO_COMPILE, "inference", 0 if compiling else math.inf)
    fast, plain = (Predictor(detector, settings, DEVICE) for _ in range(2))
    fast.pixels_per_batch, plain.uploads = 2 * 128**2, None
    fast.expect([(128, 128)] * 1000)
    found = fast(tiles.images)
    monkeypatch.setattr(lookup, "HAS_TRITON", False)
    monkeypatch.setattr("obbstack.detectors.rectified.HAS_CUDNN", False)
    expected = plain(tiles.images)
    assert fast.fast
    assert len(expected.score) > 16
    np.testing.assert_array_equal(found.group, expected.group)
    np.testing.assert_allclose(found.score, expected.score, atol=1e-3)
    np.testing.assert_allclose(found.corners, expected.corners, atol=0.02)
