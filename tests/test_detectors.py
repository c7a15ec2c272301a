import math
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from members import DEVICE
from support import corners, random_boxes, shapely_iou
from torch.nn import functional as F

from obbstack.detectors import bbavectors, rtmdet
from obbstack.detectors import boxes as ops
from obbstack.detectors.assignment import match, sample
from obbstack.detectors.backbone import Backbone, ConvNorm
from obbstack.detectors.equivariant import TURNS, GroupConv, turn_fields
from obbstack.detectors.proposals import decode_midpoints, encode_midpoints
from obbstack.detectors.pyramid import Cells, Head, flatten
from obbstack.detectors.redet import ReResNet
from obbstack.detectors.suppression import survives_nms
from obbstack.presets import MODELS, architecture, preset
from obbstack.settings import Network, ReDetNetwork, group_of
from obbstack.training.sampling import pad_targets
from obbstack.training.weights import build


@pytest.fixture(autouse=True)
def _seeded_and_exact():
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False


def some_boxes(count, seed=0, extent=200, dtype=torch.float32):
    """Random boxes, a quarter of them at the multiples of 45 degrees where conventions jump."""
    boxes = random_boxes(np.random.default_rng(seed), count, extent)
    boxes[::4, 4] = np.round(boxes[::4, 4] / 45) * 45
    boxes[:, 4] = np.radians(boxes[:, 4])
    return torch.tensor(boxes, dtype=dtype, device=DEVICE)


def targets_of(*images):
    rows = [F.pad(boxes.cpu(), (0, 1)).numpy() for boxes in images]
    targets = pad_targets(rows)
    return type(targets)(*(tensor.to(DEVICE) for tensor in targets))


def agreement(found, boxes):
    found = found if found.shape[-1] == 2 else ops.to_corners(found)
    return shapely_iou(
        found.double().cpu().numpy(), ops.to_corners(boxes).double().cpu().numpy()
    ).min()


def detector(model, size="small", classes=2, **chosen):
    settings = preset(model, size, {"pretrained": False} | chosen)
    return build(model, group_of(architecture(model).network, settings), classes)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-6), (torch.float32, 1e-4)])
def test_closed_form_iou_equals_shapely(dtype, tolerance):
    first, second = some_boxes(3000, 0, 40, dtype), some_boxes(3000, 1, 40, dtype)
    expected = shapely_iou(
        *(corners(*(x.double().cpu().numpy() * [1, 1, 1, 1, 180 / np.pi])) for x in (first, second))
    )
    np.testing.assert_allclose(ops.rotated_iou(first, second).cpu(), expected, atol=tolerance)
    np.testing.assert_allclose(
        ops.rotated_iou(
            first, ops.long_edge(first + first.new_tensor([0, 0, 0, 0, math.pi]))
        ).cpu(),
        1,
        atol=tolerance,
    )


def test_iou_gradient_is_right_and_stays_finite_on_shared_edges():
    first, second = some_boxes(8, 0, 20, torch.float64), some_boxes(8, 1, 20, torch.float64) + 0.1
    assert torch.autograd.gradcheck(
        ops.rotated_iou, (first.requires_grad_(), second.requires_grad_())
    )
    ops.rotated_iou(first, first.detach()).sum().backward()
    assert first.grad.isfinite().all()


def test_rcnn_targets_decode_to_their_labels():
    boxes, references = some_boxes(2000, 0, 30), some_boxes(2000, 1, 30)
    assert (
        agreement(ops.decode_offsets(ops.encode_offsets(boxes, references), references), boxes)
        > 0.9999
    )
    anchors = ops.envelope(references)
    assert (
        agreement(decode_midpoints(encode_midpoints(boxes, anchors), anchors), boxes) > 0.97
    )  # corners tie within 0.1 px


@pytest.mark.parametrize("rectangles", [False, True])
@pytest.mark.parametrize("variant", bbavectors.BOX_CHANNELS)
def test_bbavectors_targets_decode_to_their_labels(variant, rectangles):
    boxes = some_boxes(2000)
    boxes[::7, 3] = boxes[::7, 2]
    shape = bbavectors.encode_shape(boxes, variant)
    assert agreement(bbavectors.decode_shape(boxes[:, :2], shape, None, rectangles), boxes) > 0.999
    if variant != "wh_theta":  # t points up and left, r up and right
        assert (shape[:, :4] * shape.new_tensor([-1, -1, 1, -1]) > -1e-3).all()


def test_a_blend_of_both_readings_near_upright_still_decodes_to_the_box():
    box = torch.tensor([[0, 0, 40, 8, 0.0]])
    left, right = (
        bbavectors.encode_shape(box + torch.tensor([0, 0, 0, 0, turn]), "rh")
        for turn in (-1e-3, 1e-3)
    )
    blend = (left + right) / 2
    assert agreement(bbavectors.decode_shape(box[:, :2], blend, None, False), box) < 0.51
    assert agreement(bbavectors.decode_shape(box[:, :2], blend, None, True), box) > 0.99


def test_heatmap_has_the_published_radii_and_equals_a_plain_drawing():
    sides = torch.tensor(
        [[0, 0, 3, 3, 0], [0, 0, 10, 10, 0], [0, 0, 5, 20, 0], [0, 0, 40, 40, 0.0]]
    )
    assert bbavectors.peak_radius(sides).tolist() == [0, 2, 2, 10]
    boxes, expected = some_boxes(9, extent=30), np.zeros((32, 32))
    for (x, y, *_), radius in zip(
        boxes.tolist(), bbavectors.peak_radius(boxes).tolist(), strict=True
    ):
        for row, column in np.ndindex(32, 32):
            if max(abs(row - int(y)), abs(column - int(x))) <= radius:
                value = math.exp(
                    -((row - int(y)) ** 2 + (column - int(x)) ** 2)
                    / (2 * ((2 * radius + 1) / 6) ** 2)
                )
                expected[row, column] = max(expected[row, column], value)
    np.testing.assert_allclose(
        bbavectors.draw_heatmap(targets_of(boxes), torch.Size([1, 1, 32, 32]))[0, 0].cpu(),
        expected,
        atol=1e-6,
    )


@pytest.mark.parametrize("kernel", [1, 3])
def test_sparse_heads_equal_dense_ones_with_their_gradients_at_every_cell(kernel):
    head = Head(6, 5, 4, kernel).to(DEVICE)
    maps = [
        torch.randn(2, 6, *shape, device=DEVICE, requires_grad=True) for shape in ((6, 4), (3, 2))
    ]
    dense, cells = flatten([head(x) for x in maps]), torch.arange(30, device=DEVICE).expand(2, -1)
    sparse = head.at(*Cells(maps).patches(cells, 2)).view_as(dense)
    torch.testing.assert_close(sparse, dense)
    wrt = [*maps, *head.parameters()]
    torch.testing.assert_close(
        *(torch.autograd.grad(x.square().sum(), wrt) for x in (sparse, dense)), atol=1e-4, rtol=1e-4
    )


def test_roi_align_equals_grid_sample_with_its_gradient():
    maps = [
        torch.randn(2, 3, 32 >> k, 48 >> k, device=DEVICE, requires_grad=True) for k in range(3)
    ]
    rois, level = some_boxes(20).view(2, 10, 5), torch.randint(3, (2, 10), device=DEVICE)
    steps, expected = (torch.arange(14, device=DEVICE) + 0.5) / 14 - 0.5, []
    for image, k in np.ndindex(2, 10):
        x, y, w, h, angle = rois[image, k]
        z = torch.complex(x, y) + torch.complex(steps * w, steps[:, None] * h) * torch.exp(
            1j * angle
        )
        grid = torch.stack([z.real / 96 - 1, z.imag / 64 - 1], -1)
        expected.append(
            F.avg_pool2d(
                F.grid_sample(maps[level[image, k]][image][None], grid[None], align_corners=False),
                2,
            )[0]
        )
    expected, found = (
        torch.stack(expected).permute(0, 2, 3, 1),
        Cells(maps).roi_align(rois, level).flatten(0, 1),
    )
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(
        *(torch.autograd.grad(x.square().sum(), maps) for x in (found, expected)), atol=1e-3, rtol=0
    )


def test_matrix_nms_equals_greedy_nms():
    boxes, kept = ops.envelope(some_boxes(300, extent=60)), []
    for k, box in enumerate(boxes):
        if not kept or ops.upright_iou(box, boxes[kept]).max() <= 0.7:
            kept.append(k)
    assert survives_nms(boxes[None], 0.7)[0].nonzero()[:, 0].tolist() == kept


def test_assignment_in_chunks_equals_assignment_at_once():
    boxes, targets = some_boxes(400, 1).expand(2, -1, -1), targets_of(some_boxes(37), some_boxes(0))
    whole = match(boxes, targets, ops.rotated_iou, 0.1)
    torch.testing.assert_close(match(boxes, targets, ops.rotated_iou, 0.1, budget=4000), whole)
    assert (whole.claimed[0].sum() > 20, whole.iou[1].max()) == (True, 0)
    logits, points = torch.randn(2, 400, 2, device=DEVICE), F.pad(boxes[0, :, :2], (0, 1), value=8)
    whole = rtmdet.assign(logits, boxes, points, targets)
    torch.testing.assert_close(rtmdet.assign(logits, boxes, points, targets, budget=4000), whole)
    assert ((whole[1][0] > 0).sum() > 20, whole[1][1].max()) == (True, 0)


def test_sampling_caps_positives_and_never_takes_ignored_boxes():
    kind = torch.tensor([[1] * 30 + [0] * 30, [1] * 2 + [0] * 3 + [-1] * 55])
    index, positive, used = sample(kind == 1, kind == 0, 16, 4)
    assert (positive.sum(1).tolist(), used.sum(1).tolist()) == ([4, 2], [16, 5])
    assert torch.equal(kind.gather(1, index)[used], positive[used].long())


def test_folded_norms_leave_a_resnet_unchanged():
    import timm

    plain, folded = timm.create_model("resnet18", features_only=True), Backbone(Network("resnet18"))
    plain(torch.randn(4, 3, 32, 32))  # moves the statistics off their starting values
    for value, own in zip(
        plain.state_dict().values(), folded.body.state_dict().values(), strict=True
    ):
        own.copy_(value)
    assert sum(isinstance(layer, ConvNorm) for layer in folded.modules()) == 20
    x = torch.randn(1, 3, 64, 64)
    torch.testing.assert_close(folded.eval().maps(x), plain.eval()(x)[1:], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("model", "chosen", "count"),
    [
        ("bbavectors", {}, 72_424_028),
        ("bbavectors", {"variant": "r"}, 71_829_081),
        ("rtmdet", {}, pytest.approx(52.27e6, abs=5e3)),
    ],
)
def test_paper_sizes_have_the_published_parameter_counts(model, chosen, count):
    with torch.device("meta"):
        assert sum(p.numel() for p in detector(model, "paper", 15, **chosen).parameters()) == count


@pytest.mark.parametrize(
    ("model", "millions"), [("oriented_rcnn", 41.1), ("roi_transformer", 55.1)]
)
def test_two_stage_models_learn_as_many_parameters_as_published(model, millions):
    with torch.device("meta"):
        learned = (
            p.numel()
            for p in detector(model, "paper", 15, pretrained=True).parameters()
            if p.requires_grad
        )
        assert round(sum(learned) / 1e6, 1) == millions


def test_the_swin_member_is_swin_t_under_oriented_rcnns_head():
    """No count is published for the pairing, only for Swin-T as a classifier."""
    with torch.device("meta"):
        swin, resnet = (
            detector("oriented_rcnn", "paper", 15, **b) for b in ({"backbone": "swin"}, {})
        )

    def count(module):
        return sum(p.numel() for p in module.parameters())

    classifier = 2 * 768 + 769 * 1000  # with its norm
    assert count(swin.backbone.body) + classifier == 28_288_354
    assert (count(swin.proposer), count(swin.heads)) == (
        count(resnet.proposer),
        count(resnet.heads),
    )


def test_redet_has_its_published_size_of_121_megabytes():
    with torch.device("meta"):
        assert (
            round(sum(p.nbytes for p in detector("redet", "paper", 15).parameters()) / 2**20) == 121
        )


def test_reresnet50_has_its_derived_parameter_count():
    assert sum(p.numel() for p in ReResNet(ReDetNetwork()).parameters()) == 2_781_104


def quarter_turned(x):
    """Turn clockwise on screen, which moves each orientation on by two."""
    return torch.rot90(x, -1, (2, 3)).roll(2 * x.shape[1] // TURNS, 1)


@pytest.mark.parametrize("depth", [18, 50])
def test_redet_features_turn_with_the_input(depth):
    trunk, x = (
        ReResNet(ReDetNetwork(depth=depth)).to(DEVICE).double(),
        255 * torch.rand(2, 3, 65, 65, device=DEVICE).double(),
    )
    smooth = GroupConv(trunk.channels[0], 16, 3, padding=1).to(DEVICE).double()
    with torch.no_grad():
        plain, turned = (
            [*maps, smooth(maps[0])] for maps in (trunk(x), trunk(torch.rot90(x, -1, (2, 3))))
        )
    assert plain[-2].std() > 0.1
    torch.testing.assert_close(turned, [quarter_turned(each) for each in plain], atol=1e-5, rtol=0)


def test_riroi_align_ignores_a_quarter_turn_and_is_continuous():
    x, roi, level = (
        torch.randn(1, 16, 16, 16),
        torch.tensor([[[20, 30, 24, 10, 0.3]]]),
        torch.zeros(1, 1).long(),
    )

    def pooled(maps, box):
        return turn_fields(Cells([maps]).roi_align(box, level), box[..., 4])

    turned = torch.tensor([[[64 - 30, 20, 24, 10, 0.3 + math.pi / 2]]])
    torch.testing.assert_close(pooled(quarter_turned(x), turned), pooled(x, roi), atol=1e-4, rtol=0)
    below, above = (
        pooled(x, torch.tensor([[[20, 30, 24, 10, math.pi / 4 + e]]])) for e in (-1e-5, 1e-5)
    )
    torch.testing.assert_close(below, above, atol=1e-3, rtol=0)


VARIANTS = [(model, size, {}) for model in MODELS for size in ("small", "paper")]
VARIANTS += [("bbavectors", "small", {"variant": variant}) for variant in ("r", "wh_theta")]
VARIANTS += [("oriented_rcnn", size, {"backbone": "swin"}) for size in ("small", "paper")]


@pytest.mark.parametrize(("model", "size", "chosen"), VARIANTS, ids=str)
def test_no_shape_depends_on_the_data_and_nothing_waits_for_the_device(
    model, size, chosen, monkeypatch
):
    """Meta tensors have no values, so reading one, or indexing by a mask, raises."""
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())
    network, targets = (
        detector(model, size, **chosen).to("meta"),
        targets_of(some_boxes(5), some_boxes(0)),
    )
    images = torch.empty(2, 3, 96, 128, device="meta")
    sum(network(images, type(targets)(*(t.to("meta") for t in targets))).values()).backward()
    assert all(p.grad is not None for p in network.parameters() if p.requires_grad)
    found = network.eval().detect(images, 64, 0.01)
    assert found.corners.shape == (*found.scores.shape, 4, 2)


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("objects", [0, 300])
def test_empty_and_crowded_tiles_give_finite_gradients(model, objects):
    network, boxes = (
        detector(model).to(DEVICE),
        some_boxes(objects, extent=64) * torch.tensor([1, 1, 0.2, 0.2, 1], device=DEVICE),
    )
    loss = sum(
        network(
            255 * torch.rand(2, 3, 64, 64, device=DEVICE), targets_of(boxes, boxes[:0])
        ).values()
    )
    loss.backward()
    assert loss > 0
    assert all(p.grad.isfinite().all() for p in network.parameters())
