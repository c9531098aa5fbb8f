"""The judgement of summaries, with no Paddle."""

import pytest
from progdiff.runner.one_card.comparison import Comparison, Gap, Sides, compare
from progdiff.runner.one_card.layouts import departed_outputs, possibly_fused
from progdiff.runner.one_card.steps import steps_in
from progdiff.runner.restart import not_restored

from progdiff.ir.values import Gaps, Summary, gaps_between

WHOLE = [1.0, -2.0, 3.0, 0.5]


def row(phase, name, values, **more):
    return {"phase": phase, "name": name, "summary": [len(values), sum(values), sum(v * v for v in values)], **more}


def side(*rows_by_rank, **facts):
    return steps_in([{"step": 1, "rank": rank, "rows": rows, **facts} for rank, rows in enumerate(rows_by_rank)])


def one_card(factor=1.0):
    phases = (("batch", "x"), ("forward", "a"), ("forward", "b"), ("backward", "a.w"), ("backward", "b.w"))
    rows = [row(*key, [value * factor for value in WHOLE]) for key in (*phases, ("update", "a.w"), ("update", "b.w"))]
    return side(rows)


def judged(changes, perturbation=1 + 1e-7, **facts):
    """Two ranks that each hold half of every tensor."""
    ranks = []
    for rank, half in enumerate((WHOLE[:2], WHOLE[2:])):
        keys = one_card()[0].tensors
        ranks.append([row(*key, [v * changes.get(key, 1) for v in half], part=str(rank)) for key in keys])
    return compare(Sides(side(*ranks, **facts), one_card(), one_card(perturbation), 1e-7, [[]]))


def test_parts_add_up_to_the_whole():
    assert judged({}).is_equal


def test_gradients_are_searched_from_the_last_layer():
    first = judged({("backward", "a.w"): 2, ("backward", "b.w"): 2}).first
    assert (first.phase, first.name) == ("backward", "b.w")


def test_a_partial_output_that_no_gradient_feels_is_no_fault():
    assert judged({("forward", "a"): 0.5}).is_equal


def test_an_output_is_named_if_the_later_ones_follow_it():
    assert judged({("forward", "a"): 2, ("forward", "b"): 2, ("backward", "b.w"): 2}).first.name == "a"


def test_the_tolerance_is_what_the_perturbed_run_shows():
    assert judged({("backward", "a.w"): 1.05}).is_clear
    assert judged({("backward", "a.w"): 1.05}, perturbation=1.01).is_equal


def test_a_gap_that_one_kink_could_make_is_not_clear():
    comparison = judged({("backward", "a.w"): 1.002})
    assert comparison.first and not comparison.is_clear


@pytest.mark.parametrize(
    ("changed", "follows_signs", "is_equal"),
    [
        ({0: -1}, True, True),
        ({0: -1}, False, False),
        ({0: 3}, True, False),
        (dict.fromkeys((0, 2, 4), -1), True, False),
    ],
)
def test_one_gradient_of_the_other_sign_is_rounding_under_adam(changed, follows_signs, is_equal):
    def with_update(factors):
        return side([row("update", "b", [(-1) ** at * 0.01 * factors.get(at, 1) for at in range(16)])], rate=0.01)

    sides = Sides(with_update(changed), with_update({}), with_update({}), 1e-3, [[]], follows_signs=follows_signs)
    assert compare(sides).is_equal is is_equal


def test_other_batches_are_no_divergence():
    comparison = judged({("batch", "x"): 2, ("backward", "a.w"): 2})
    assert comparison.first is None and "the same x" in comparison.obstacle


def test_noise_and_skipped_updates_are_no_evidence():
    assert "rounding noise" in judged({}, perturbation=2).obstacle
    assert "skipped" in judged({}, skipped=True).obstacle


def test_a_tensor_that_is_not_finite_departs():
    assert gaps_between(Summary(1, float("nan"), 1), Summary(1, 1, 1)).norm == float("inf")


@pytest.mark.parametrize(("made", "suspects"), [(16, {}), (32, {"0.up": 2, "1.up": 2})])
def test_only_a_layer_that_is_cut_apart_has_a_doubtful_layout(made, suspects):
    guessed = {}
    for block in "01":
        guessed |= {f"{block}.up.weight": (1, [8, made]), f"{block}.down.weight": (0, [16, 8])}
    assert possibly_fused(guessed, ["0.up", "0.down", "1.up", "1.down"], "0.down") == suspects


def test_a_layout_is_in_doubt_though_the_departure_is_first_named_in_a_gradient():
    tolerances = Gaps(0.2, 0.2)
    outputs = [Gap(1, "forward", name, Gaps(gap, gap), tolerances) for name, gap in (("down", 0.9), ("head", 0.1))]
    gradient = Gap(1, "backward", "down.weight", Gaps(0.9, 0.9), tolerances)
    assert departed_outputs(Comparison([*outputs, gradient], gradient), 1, is_half_precision=True) == ["down"]
    assert departed_outputs(Comparison(outputs), 1, is_half_precision=True) == []


def test_a_lost_loss_scale_is_named():
    def steps(scale):
        return [{0: {"checksums": {}}}, {0: {"checksums": {}, "loss": 1.0, "metrics": {"loss_scale": scale}}}]

    assert not_restored(steps(8), steps(1024), "cpu", False) == ["loss scale"]
