import json

import numpy as np
import pytest
from support import corners, random_boxes, shapely_iou, simulated_labels, simulated_member, table

from obbstack.evaluation.diagnosis import KINDS, best_threshold, diagnose
from obbstack.evaluation.matching import match
from obbstack.evaluation.precision import average_precision, evaluate
from obbstack.evaluation.ties import devkit_iou
from obbstack.formats.writing import write
from obbstack.table import concatenate


def row(*places):
    return [[30 + 60 * place, 50, 40, 10, 0] for place in places]


def plain_ap(labels, found, label, threshold):
    """The protocol, one detection at a time."""
    taken, hits = set(), []
    for i in sorted(
        np.flatnonzero(found.label == label), key=lambda i: (-found.score[i], found.scene[i], i)
    ):
        rows = np.flatnonzero((labels.label == label) & (labels.scene == found.scene[i]))
        ious = shapely_iou(labels.corners[rows], found.corners[i][None])
        best = rows[ious.argmax()] if len(rows) and ious.max() > threshold else None
        if best is None or not labels.difficult[best]:
            hits.append(best is not None and best not in taken)
            taken.add(best)
    recall = np.cumsum(hits) / ((labels.label == label) & ~labels.difficult).sum()
    precision = np.cumsum(hits) / np.arange(1, len(hits) + 1)
    eleven = np.mean([precision[recall >= level].max(initial=0) for level in np.arange(11) * 0.1])
    return eleven, sum(
        step * precision[k:].max() for k, step in enumerate(np.diff(recall, prepend=0))
    )


@pytest.mark.parametrize("seed", range(4))
def test_ap_equals_the_plain_protocol_on_crowded_scenes_with_ties(seed):
    rng = np.random.default_rng(seed)
    boxes, scene, label = (
        random_boxes(rng, 60, 60),
        rng.choice(["a", "b", "c"], 60),
        rng.choice(["x", "y"], 60),
    )
    labels, source = (
        table(boxes, None, label, scene, rng.random(60) < 0.2),
        rng.integers(60, size=150),
    )
    found = table(
        boxes[source] + rng.normal(0, 1.5, (150, 5)),
        rng.integers(1, 9, 150) / 10,
        label[source],
        scene[source],
    )
    ap = average_precision(labels, match(labels, found))
    for k in range(2):
        for t in (0, 3, 5, 9):
            np.testing.assert_allclose(
                ap[k, t], plain_ap(labels, found, k, 0.5 + t / 20), atol=1e-12
            )


@pytest.mark.parametrize(
    ("labels", "found", "eleven", "area"),
    [
        (table(row(0, 1, 2, 3)), table(row(0, 9, 1, 2), [0.9, 0.8, 0.7, 0.6]), 0.613636, 0.625),
        (table(row(*range(10))), table(row(0, 1, 2), [0.9, 0.8, 0.7]), 3 / 11, 0.3),
        (table(row(0, 1, 2), difficult=[0, 1, 1]), table(row(1, 0), [0.9, 0.8]), 1, 1),
        (table([[20, 5, 40, 10, 0]]), table([[10, 5, 20, 10, 0]], 0.9), 0, 0),
        (
            table(row(0), scenes=["empty"]),
            table(row(0, 0), [0.9, 0.8], scene=["empty", "s"]),
            0.5,
            0.5,
        ),
        (table(row(*range(3000))), table(row(*range(3000)), 0.5), 1, 1),
        (table(row(0)), table([], 0.5), 0, 0),
    ],
    ids=[
        "plain",
        "three tenths",
        "difficult",
        "iou of a half",
        "empty scene",
        "no cap",
        "nothing found",
    ],
)
def test_known_average_precisions(labels, found, eleven, area):
    assert evaluate(labels, found).mean["ap50"] == pytest.approx(
        {"voc07": eleven, "area": area}, abs=1e-6
    )


def test_the_tie_breaking_iou_differs_from_the_exact_one_only_by_rounding():
    rng = np.random.default_rng(0)
    first, second = (corners(*random_boxes(rng, 500, 40))[:, ::step].copy() for step in (1, -1))
    np.testing.assert_allclose(devkit_iou(first, second), shapely_iou(first, second), atol=1e-9)


def test_a_missed_class_scores_zero_and_an_unlabelled_one_is_named():
    result = evaluate(
        table(row(0, 1), label=["ship", "plane"]), table(row(0, 5), 0.9, ["ship", "harbor"])
    )
    assert (result.mean["ap50"]["area"], result.classes_without_labels) == (0.5, ["harbor"])


def test_counting_a_scene_twice_equals_copying_it():
    boxes, labels = simulated_labels(scenes=2)
    found = simulated_member(boxes, labels, 0)

    def with_copy(x):
        return concatenate([x, x.recode(["s000"]).rename(scenes=["s002"])])

    weighted = average_precision(labels, match(labels, found), np.array([2.0, 1.0]))
    np.testing.assert_allclose(
        weighted, average_precision(with_copy(labels), match(with_copy(labels), with_copy(found)))
    )


def test_each_kind_of_error_is_told_apart_and_costed():
    labels = table(row(0, 1, 2, 3, 4), label=["ship", "ship", "ship", "plane", "ship"])
    boxes = [*row(9, 0, 0), [112, 50, 40, 10, 0], [150, 50, 40, 10, 40], *row(3)]
    found = diagnose(labels, table(boxes, [0.95, 0.9, 0.8, 0.7, 0.6, 0.5]))
    kinds = ["hit" if k < 0 else KINDS[k] for k in found.kind]
    assert kinds == ["background", "hit", "duplicate", "poor box", "wrong angle", "wrong class"]
    costs = {kind: cost["all"] for kind, cost in found.costs().items()}
    # Ship AP is 1/8 and plane AP 0, and a cost is what their mean would gain.
    expected = {
        "background": 1 / 16,
        "duplicate": 0,
        "poor box": 1 / 16,
        "wrong angle": 0.05,
        "wrong class": 0.5,
        "missed": 1 / 48,
    }
    assert costs == pytest.approx(expected)


@pytest.mark.parametrize(
    ("target", "cut"), [({}, 0.55), ({"precision": 1}, 0.75), ({"recall": 1}, 0.15)]
)
def test_thresholds_meet_their_target(target, cut):
    score, hit = (
        np.array([0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.35, 0.3]),
        np.array([1, 1, 0, 1, 0, 0, 0, 1.0]),
    )
    assert best_threshold(score, hit, 4, **target)[0] == pytest.approx(cut)


def test_command_narrows_scenes_and_classes_and_prints_the_promised_json(cli, tmp_path):
    write(
        table(row(0, 1, 2), None, ["ship", "ship", "plane"], ["a", "b", "a"]), tmp_path / "labels"
    )
    write(table(row(0, 7), 0.9, "Ship", ["a", "elsewhere"]), tmp_path / "found.parquet")
    (tmp_path / "list.txt").write_text("\ufeffa.png\r\n\r\n")
    files = ["--labels", tmp_path / "labels", "--detections", tmp_path / "found.parquet", "--json"]
    assert json.loads(cli("evaluate", *files))["mean"]["ap50"]["area"] == 0.25
    narrow = json.loads(
        cli("evaluate", *files, "--scenes", tmp_path / "list.txt", "--classes", "ship")
    )
    perfect = pytest.approx({"voc07": 1, "area": 1})
    assert narrow["classes"] == {"ship": {"ap50": perfect, "ap75": perfect, "ap50_95": perfect}}
    assert "Did you mean 'ship'?" in cli("evaluate", *files, "--classes", "shp", fails=True)
