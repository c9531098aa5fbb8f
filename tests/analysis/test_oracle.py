"""The analysis against numbers, with no Paddle. `python -m tests.benchmarks.oracle` does the same on far more jobs."""

from itertools import product

import numpy as np
import pytest

from progdiff.analysis import domain
from progdiff.analysis.domain import Placement, join_placements
from progdiff.analysis.ops import backward, collectives, forward, gradients
from progdiff.ir import dimensions
from tests.support.kernels import KERNELS
from tests.support.properties import trial
from tests.support.sharded_ops import check_rule

SEEDS = range(240)
CUBE, HEADS = (4, 6, 8), (2, 4, 6, 8)
#: One op of each family.
OPS = [
    ("elementwise_mul", {"X": CUBE, "Y": (6, 1)}, {}),
    ("matmul_v2", {"X": CUBE, "Y": (10, 8)}, {"trans_y": True}),
    ("mul", {"X": CUBE, "Y": (8, 10)}, {}),
    ("lookup_table_v2", {"Ids": (4, 6), "W": (3, 8)}, {}),
    ("reduce_mean", {"X": CUBE}, {"dim": [1], "keep_dim": False}),
    ("softmax", {"X": CUBE}, {"axis": 1}),
    ("flash_attn", {"X": HEADS, "Y": HEADS, "Z": HEADS}, {}),
    ("transpose2", {"X": CUBE}, {"axis": [2, 0, 1]}),
    ("reshape2", {"X": CUBE}, {"shape": [0, -1]}),
    ("unsqueeze2", {"X": CUBE}, {"axes": [1]}),
    ("slice", {"X": (4, 5, 8)}, {"axes": [1], "starts": [0], "ends": [2]}),
    ("stack", {"X": CUBE}, {"axis": 1}),
]


def check_families():
    random = np.random.default_rng(0)
    for op_type, shapes, attrs in OPS:
        operands = [
            random.integers(3, size=shape) if slot == "Ids" else random.random(shape) for slot, shape in shapes.items()
        ]
        check_rule(
            op_type,
            list(shapes),
            operands,
            attrs,
            lambda given, attrs, rank, op=op_type: KERNELS[op](*given, **attrs)[0],
        )


def check_properties():
    sound = []
    for seed in SEEDS:
        made = trial(seed)
        assert not (made and made.broken), (seed, made)
        assert not (made and made.edit is None and made.verified < made.parameters), (seed, made)
        sound.append(made and made.is_equal)
    assert sound.count(True) > 50 and sound.count(False) > 50


def test_each_family_agrees_with_numpy():
    check_families()


def test_verified_implies_equal_and_an_error_implies_not_equal():
    check_properties()


RARE_FAULTS = {
    "an updated parameter broadcast on another ring": 1_000_048,
    "a second sum behind one that a scale makes up for": 1_010_099,
    "a parameter's gradient gathered on another ring": 1_003_454,
    "an activation's gradient gathered on another ring": 1_003_803,
    "a scattered gradient never gathered": 1_005_530,
}


@pytest.mark.parametrize("fault", RARE_FAULTS)
def test_a_fault_that_few_seeds_make_is_not_verified(fault):
    made = trial(RARE_FAULTS[fault])
    assert not made.is_equal and made.broken is None


@pytest.mark.parametrize("family", dimensions.EQUATIONS)
def test_a_bug_in_a_familys_equation_is_noticed(monkeypatch, family):
    right = dimensions.EQUATIONS[family]

    def wrong(given):
        equation = right(given)
        equation.result = equation.result[::-1]
        return equation

    monkeypatch.setitem(dimensions.EQUATIONS, family, wrong)
    with pytest.raises((AssertionError, ValueError)):
        check_families()


@pytest.mark.parametrize(
    ("module", "name", "wrong"),
    [
        (dimensions, "after_reshape", lambda before, after, dim, block: (len(after) - 1, None)),
        (forward, "_on_partial", lambda state, op, held: domain.REPLICATED),
        (backward, "_dual", lambda given, held, target: target or given),
        (gradients, "_collected", lambda terms, position: tuple(terms)),
        (collectives, "_after_reduction", lambda state, op, axis: domain.PARTIAL),
    ],
)
def test_a_bug_in_another_rule_is_noticed(monkeypatch, module, name, wrong):
    monkeypatch.setattr(module, name, wrong)
    with pytest.raises((AssertionError, ValueError)):
        check_properties()


def test_the_laws_of_the_join():
    places = [*domain.DIFFERING, *domain.PARTIALS.values(), domain.REPLICATED, domain.OWNED, Placement("split", 1)]
    for a, b, c in product([*places, domain.UNKNOWN], repeat=3):
        assert join_placements(a, a) == a and join_placements(a, b) == join_placements(b, a)
        assert join_placements(a, join_placements(b, c)) == join_placements(join_placements(a, b), c)
