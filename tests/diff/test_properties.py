from collections import Counter
from random import Random

from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import progdiff
from tests.support.editing import anonymised, renumbered, reordered
from tests.support.truth import pairs_by_name, wrongly_paired

seeded = settings(derandomize=True, deadline=None, max_examples=40, database=None, phases=[Phase.generate])
seeds = st.integers(0, 2**32)


def pick(jobs, rng, name=None):
    return rng.choice([program for job in jobs.values() for program in job.programs if name in (None, program.name)])


def test_a_self_diff_is_empty(built, jobs):
    for name, folder in built.items():
        assert progdiff.diff(jobs[name], folder).same


@seeded
@given(seed=seeds, disguise=st.sampled_from([renumbered, anonymised, reordered]))
def test_names_and_idle_order_change_nothing(jobs, seed, disguise):
    rng = Random(seed)
    program = pick(jobs, rng)
    (found,) = progdiff.diff(program, disguise(program, rng)).programs
    assert [(entry.status, entry.op.type, entry.changes) for entry in found.entries if entry.status != "same"] == []
    assert found.same


@seeded
@given(seed=seeds)
def test_every_live_op_is_in_exactly_one_entry(jobs, seed):
    rng = Random(seed)
    a, b = pick(jobs, rng), pick(jobs, rng)
    (found,) = progdiff.diff(a, b).programs
    assert Counter(op for entry in found.entries for op in entry.a) == Counter(a.live_ops())
    assert Counter(op for entry in found.entries for op in entry.b) == Counter(b.live_ops())


@seeded
@given(seed=seeds)
def test_swapping_sides_mirrors_the_diff(jobs, seed):
    rng = Random(seed)
    a, b = pick(jobs, rng, "main"), pick(jobs, rng, "main")
    opposite = {"added": "removed", "removed": "added", "fused": "split", "split": "fused"}
    forth = {(opposite.get(entry.status), entry.b, entry.a) for entry in progdiff.diff(a, b).programs[0].entries}
    assert forth == {
        (entry.status if entry.status in opposite else None, entry.a, entry.b)
        for entry in progdiff.diff(b, a).programs[0].entries
    }


@settings(seeded, max_examples=10)
@given(seed=seeds, other=st.sampled_from(["gm+recompute", "sharding+amp"]))
def test_renumbering_one_side_keeps_the_pairs(jobs, seed, other):
    a, b = jobs["gpt-tiny/baseline"].programs[0], jobs[f"gpt-tiny/{other}"].programs[0]
    (plain,), (disguised,) = progdiff.diff(a, b).programs, progdiff.diff(a, renumbered(b, Random(seed))).programs
    assert disguised.counts == plain.counts
    assert not wrongly_paired(disguised, pairs_by_name(a, b))
