import json
from dataclasses import replace

import numpy as np
import pytest
from support import (
    corners,
    random_boxes,
    rows_of,
    same_shape,
    table,
    world,
)

import obbstack
from obbstack import InputError, jobs
from obbstack.ensemble import batching, folds
from obbstack.ensemble.alignment import aligned, measure_alignment
from obbstack.ensemble.analyses import analyse
from obbstack.ensemble.cutoffs import fit_cutoffs, for_map
from obbstack.ensemble.folds import thinned
from obbstack.ensemble.linear import logistic, sigmoid, solve
from obbstack.ensemble.model import Model
from obbstack.ensemble.pool import make_pool
from obbstack.ensemble.selection import METHODS, member_scores
from obbstack.ensemble.targets import verdicts
from obbstack.table import concatenate


def stacker(bias, **weights):
    return Model(
        "obbstacking", tuple(weights), ("ship",), {"iou": 0.5, "weights": weights, "bias": bias}
    )


def ap(labels, boxes, metric="ap50_95"):
    return jobs.evaluate(labels, boxes).mean[metric]["area"]


def test_obbstacking_gives_the_worked_example():
    members = {
        "a": table([[100, 50, 40, 10, 2]], 0.9),
        "b": table([[102, 51, 44, 12, 176]], 0.6),
        "c": table([], 0.5),
    }
    fused = jobs.fuse(members, stacker(0.5, a=0.57, b=0.34, c=0.24))
    assert same_shape(fused.corners, [100.8686, 50.4343, 41.7372, 10.8686, 179.3943])
    assert fused.score[0] == pytest.approx(0.687283, abs=1e-6)
    assert fused.columns["votes"].tolist() == ["a+b"]


def test_box_weights_keep_the_bias_inside_the_sigmoid():
    members = {"a": table([[100, 100, 60, 20, 0]], 0.95), "b": table([[110, 100, 60, 20, 0]], 0.3)}
    fused = jobs.fuse(members, stacker(1.2, a=0.5, b=0.5))
    assert (fused.corners[0, :, 0].mean(), fused.score[0]) == pytest.approx(
        (104.2271, 0.904527), abs=1e-4
    )


def test_only_a_members_best_box_joins_a_cluster():
    members = {
        "a": table([[100, 100, 60, 20, 0]], 0.9),
        "b": table([[102, 100, 60, 20, 0], [101, 100, 60, 20, 0]], [0.1, 0.8]),
    }
    fused = jobs.fuse(members, stacker(0, a=0.5, b=0.5))
    assert (len(fused), fused.score.max()) == (2, pytest.approx(6 / 7))


def test_wbf_scores_are_weighted_means_whatever_the_weights_scale():
    members = {"a": table([[50, 50, 40, 10, 0]] * 2, 0.9), "b": table([[200, 50, 40, 10, 0]], 0.6)}
    for weights in ({"a": 3, "b": 1}, {"a": 0.75, "b": 0.25}):
        assert jobs.fuse(members, "wbf", weights=weights).score.tolist() == pytest.approx(
            [0.675, 0.675, 0.15]
        )
    boxes, scores = obbstack.wbf(
        [corners([0, 0, 40, 10, 88]), corners([2, 0, 40, 10, -88])], [[0.5], [0.5]]
    )
    assert same_shape(boxes, [1, 0, 40, 10, 90])
    assert scores.tolist() == [0.5]


def test_solver_finds_the_likelihood_optimum_even_with_a_duplicated_column():
    rng = np.random.default_rng(0)
    x = np.vstack([rng.normal(0, 3, (2, 20_000)), np.ones(20_000)])
    y = (rng.random(20_000) < sigmoid(np.array([0.7, -0.2, 1.5]) @ x)).astype(float)
    weights = solve(x, y, logistic)
    np.testing.assert_allclose(x @ (sigmoid(weights @ x) - y), 0, atol=1e-4)
    np.testing.assert_allclose(
        solve(x[[0, 0, 1, 2]], y, logistic),
        [weights[0] / 2, weights[0] / 2, *weights[1:]],
        atol=1e-6,
    )


def test_obbstacking_leaves_difficult_objects_out_of_the_fit():
    labels, members = world(0)
    hard = [[2000 + 100 * k, 0, 40, 10, 0] for k in range(50)]
    more = {
        name: concatenate([boxes, table(hard, 0.3, scene="s000")])
        for name, boxes in members.items()
    }
    with_hard = jobs.fit(
        concatenate([labels, table(hard, scene="s000", difficult=1)]), more, "obbstacking"
    )
    assert with_hard.parameters["weights"] == pytest.approx(
        jobs.fit(labels, members, "obbstacking").parameters["weights"]
    )


def test_new_methods_are_taught_one_hit_for_each_object():
    _, hit, _ = verdicts(
        table([[100, 100, 60, 20, 0]]),
        table([[92, 100, 60, 20, 0], [108, 100, 60, 20, 0]], [0.9, 0.8]),
    )
    assert hit.tolist() == [1, 0]


@pytest.mark.parametrize("method", METHODS)
def test_a_model_survives_json_and_matches_members_by_name(method):
    (labels, val), (_, test) = world(0), world(1)
    model = jobs.fit(labels, val, method)
    again = Model.from_json(json.loads(json.dumps(model.to_json(), allow_nan=False)), "model")
    assert rows_of(jobs.fuse(dict(reversed(test.items())), again)) == rows_of(
        jobs.fuse(test, model)
    )
    with pytest.raises(InputError, match="needs the member 'a'"):
        jobs.fuse({"b": test["b"], "c": test["c"]}, again)
    assert len(jobs.fuse({name: table([], 0.5) for name in test}, again)) == 0


@pytest.mark.parametrize("method", ["nms", "wbf", "calibrated-nms", "obbstacking", "context"])
def test_fusion_ignores_corner_order_and_map_sized_offsets(method):
    (labels, val), (_, test) = world(0), world(1, scenes=4)
    model, offset = jobs.fit(labels, val, method), np.array([5e5, 5.4e6])
    moved = {
        name: replace(b, corners=np.roll(b.corners[:, ::-1], k, 1) + offset)
        for k, (name, b) in enumerate(test.items())
    }
    plain, other = jobs.fuse(test, model), jobs.fuse(moved, model)
    np.testing.assert_allclose(other.score, plain.score, atol=1e-5)
    np.testing.assert_allclose(
        np.sort(other.corners - offset, 1), np.sort(plain.corners, 1), atol=1e-3
    )


@pytest.mark.parametrize(
    ("method", "scenes"), [("obbstacking", 1), ("obbstacking", 30), ("context", 30)]
)
def test_fusing_in_batches_or_strips_changes_nothing(method, scenes, monkeypatch):
    labels, members = world(0, scenes, 600 // scenes)
    model = jobs.fit(labels, members, method)
    whole = rows_of(jobs.fuse(members, model))
    monkeypatch.setattr(batching, "BOXES_AT_ONCE", 500)
    assert rows_of(jobs.fuse(members, model)) == whole


@pytest.mark.parametrize("method", METHODS)
def test_a_scene_fuses_alike_whatever_scenes_come_with_it(method):
    (labels, val), (_, test) = world(0, a={}, b={}), world(1, a={}, b={})
    val["b"], b = val["b"].recode(classes=["ship"]), test["b"]
    test["b"] = b.take((b.scene > 0) | (b.label == b.classes.index("ship")))
    model = jobs.fit(labels, val, method)
    together = jobs.fuse(test, model)
    for scene in b.scenes[:2]:
        alone = jobs.fuse({name: boxes.recode([scene]) for name, boxes in test.items()}, model)
        assert rows_of(alone) == rows_of(together.recode([scene]))


def test_a_thinned_scene_keeps_boxes_and_labels_together():
    labels, members = world(0, scenes=1, per_scene=2000)
    pool, kept = thinned(make_pool(members), labels, 4000)
    assert 3000 < len(pool.boxes) < 6000
    assert member_scores(pool, kept)["a"][0] == pytest.approx(
        ap(labels, members["a"], "ap50"), abs=0.05
    )


def with_faint_flood(boxes, count, seed=0):
    rng = np.random.default_rng(seed)
    label, scene = (rng.choice(names, count) for names in (boxes.classes, boxes.scenes))
    faint = table(random_boxes(rng, count, 900), rng.uniform(0.001, 0.01, count), label, scene)
    return concatenate([boxes, faint])


@pytest.mark.parametrize("seed", range(3))
def test_thinning_keeps_each_members_surest_boxes_of_a_class(seed):
    labels, members = world(seed, scenes=10, per_scene=4)
    members["b"] = with_faint_flood(members["b"], 5000, seed)
    pool, kept = thinned(make_pool(members), labels, 3000)
    assert len(kept) == len(labels)
    for name, boxes in pool.by_member().items():
        for label in labels.classes:
            found, whole, truth = (
                x.recode(classes=[label]) for x in (boxes, members[name], labels)
            )
            assert sorted(found.score) == sorted(whole.score)[-folds.BOXES_A_LABEL * len(truth) :]


def test_a_flood_of_faint_boxes_leaves_the_labels_to_choose_and_fit_on(monkeypatch):
    labels, members = world(0, 20, 5, a={"grow": 1.3}, b={"grow": 1.3})
    members["b"] = with_faint_flood(members["b"], 60_000)
    whole = ap(labels, jobs.fuse(members, jobs.fit(labels, members, "context")))
    monkeypatch.setattr("obbstack.ensemble.selection.MOST_BOXES_TO_CHOOSE", 6000)
    monkeypatch.setattr("obbstack.ensemble.model.MOST_BOXES_TO_FIT", 6000)
    model = jobs.fit(labels, members)
    assert model.method == "context"
    assert ap(labels, jobs.fuse(members, model)) == pytest.approx(whole, abs=0.01)


def test_context_removes_systematic_box_errors_and_beats_obbstacking_on_new_scenes():
    biased = {"a": {"grow": 1.2, "shift": 1.5}, "b": {"grow": 1.1, "noise": 0.15}}
    (labels, val), (truth, test) = world(0, **biased), world(1, **biased)
    scores = {
        m: ap(truth, jobs.fuse(test, jobs.fit(labels, val, m)))
        for m in ("obbstacking", "context", "auto")
    }
    assert scores["auto"] == scores["context"] > scores["obbstacking"] + 0.15


def test_alignment_recovers_a_constant_shift_and_size_error():
    labels, members = world(0, a={"grow": 1.1, "shift": 0.75, "noise": 0.03})
    alignment = measure_alignment(members["a"], labels)
    assert alignment["shift"] == pytest.approx([-0.75, -0.75], abs=0.1)
    assert alignment["ratios"]["ship"] == pytest.approx([1 / 1.1] * 2, abs=0.01)
    assert ap(labels, aligned(members["a"], alignment)) > ap(labels, members["a"]) + 0.1
    assert measure_alignment(members["a"], labels.recode(["s000"])) is None


def test_context_copes_with_flat_boxes_and_extreme_scores():
    labels, members = world(0)
    odd = table(
        [[5, 5, 0, 0, 0], [50, 50, 30, 0, 20], [60, 60, 1e7, 1e7, 0], [9, 9, 9, 9, 9]],
        [0, 1, 1, 0],
        scene="s000",
    )
    members["a"] = concatenate([members["a"], odd])
    fused = jobs.fuse(members, jobs.fit(labels, members, "context"))
    assert np.isfinite(fused.corners).all()
    assert ((fused.score >= 0) & (fused.score <= 1)).all()


@pytest.mark.parametrize("method", ["context", "calibrated-nms"])
def test_a_member_that_could_not_vote_does_not_vote_against(method):
    equal = {"a": {}, "b": {}}
    (labels, val), (_, test) = world(0, **equal), world(1, **equal)
    model = jobs.fit(labels, val, method)
    silent = test["b"].recode(test["b"].scenes[1:])

    def confidence(b):
        fused = jobs.fuse({"a": test["a"], "b": b}, model).recode(["s000"])
        return np.sort(fused.score)[-6:].mean()

    assert confidence(replace(silent, listed=True)) > 0.85
    assert (
        method != "context" or confidence(silent) < confidence(replace(silent, listed=True)) - 0.01
    )
    val["b"], test["b"] = val["b"].recode(classes=["ship"]), test["b"].recode(classes=["ship"])
    planes = jobs.fuse(test, jobs.fit(labels, val, method)).recode(classes=["plane"])
    assert np.sort(planes.score)[-100:].mean() > 0.85


@pytest.mark.parametrize("trouble", ["little data", "copies", "junk", "one scene"])
@pytest.mark.parametrize("seed", range(3))
def test_the_default_is_no_worse_than_the_best_member(trouble, seed):
    size = {"little data": {"scenes": 3}, "one scene": {"scenes": 1, "per_scene": 300}}.get(
        trouble, {}
    )
    kinds = {
        "good": {"noise": 0.05},
        "other": {"noise": 1.5, "sharpness": 4} if trouble == "junk" else {},
    }
    (labels, val), (truth, test) = world(seed, **size, **kinds), world(seed + 50, **kinds)
    if trouble == "copies":
        val, test = (dict.fromkeys(("good", "x", "y"), members["good"]) for members in (val, test))
    assert ap(truth, jobs.fuse(test, jobs.fit(labels, val))) > ap(truth, test["good"]) - 0.015


def test_folds_side_by_side_give_the_same_model(monkeypatch):
    labels, members = world(0)
    alone = jobs.fit(labels, members)
    monkeypatch.setattr(folds, "_threads", lambda _: 5)
    assert jobs.fit(labels, members) == alone


def test_auto_says_when_one_member_alone_is_best_and_when_there_is_too_little():
    labels, members = world(0)
    members["exact"] = replace(labels, columns={"score": np.full(len(labels), 0.9)})
    model = jobs.fit(labels, members)
    assert (model.members, "alone" in model.selection["verdict"]) == (("exact",), True)
    few = jobs.fit(*world(0, scenes=1, per_scene=4))
    assert (few.method, "without a learned model" in few.selection["verdict"]) == ("wbf", True)


def test_leaks_are_refused_when_known_and_flagged_when_suspected(caplog):
    labels, members = world(0)
    with pytest.raises(InputError, match=r"a trained on 1 of these scenes \(s003\)"):
        jobs.fit(labels, members | {"a": replace(members["a"], trained_on=frozenset({"s003"}))})
    jobs.fit(labels, members, "obbstacking")
    assert "may have trained" not in caplog.text
    jobs.fit(
        labels,
        members | {"cheat": replace(labels, columns={"score": np.full(len(labels), 0.9)})},
        "obbstacking",
    )
    assert "cheat may have trained on these scenes" in caplog.text


def test_analyses_recover_temperatures_and_share_weight_among_copies():
    labels, members = world(0, scenes=150, calm={}, loud={"sharpness": 1.5})
    found = analyse(make_pool(members | {"twin": members["calm"]}), labels)
    calm, loud = found["members"]["calm"], found["members"]["loud"]
    assert loud["temperature"] / calm["temperature"] == pytest.approx(1.5, rel=0.15)
    assert calm["w"] == pytest.approx(calm["p"] * calm["g"])
    assert calm["log_loss"]["after"] < calm["log_loss"]["before"]
    (family,) = found["redundancy"]
    assert (family["members"], family["r"]) == (["calm", "twin"], pytest.approx(0.5, abs=0.01))


def test_map_output_has_one_box_an_object_above_the_threshold():
    labels, members = world(0)
    cutoffs = fit_cutoffs(labels, jobs.fuse(members, "wbf"))
    boxes = [
        [100, 100, 40, 14, 10],
        [100.5, 100, 40, 14, 10],
        [100, 100, 400, 300, 0],
        [900, 0, 40, 14, 0],
    ]
    kept = for_map(table(boxes, [0.8, 0.6, 0.9, 0.01], ["ship", "plane", "plane", "ship"]), cutoffs)
    assert same_shape(kept.corners, boxes[0], boxes[2])
