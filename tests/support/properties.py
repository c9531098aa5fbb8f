"""The two properties that hold the analysis to numbers: verified implies equal, and an error implies not equal."""

import random
from dataclasses import dataclass

import numpy as np

import progdiff
from tests.support import mutations
from tests.support.generated import MERGED, TOKENS, WIDTH, WORDS, Case
from tests.support.oracle import Hang, Process, run_alone, run_on_ranks

STEPS = 2 * MERGED


@dataclass
class Trial:
    edit: str | None
    parameters: int
    verified: int
    has_error: bool
    is_equal: bool
    #: The property that does not hold, if any.
    broken: str | None


def _batch(step, replica):
    numbers = np.random.default_rng([step, replica])
    batch = {name: numbers.standard_normal((TOKENS, WIDTH)) for name in "xy"}
    return batch | {"ids": numbers.integers(WORDS, size=TOKENS), "one_sign": np.array([(step + replica) % 2 - 0.5])}


def _unequal(case, ranks, alone):
    """The parameters of which some rank's part is not that of the one process."""

    def is_equal(name, rank):
        whole, dim = alone.values[name], case.split_dims.get(name)
        part = whole if dim is None else np.split(whole, case.splits, dim)[rank % case.splits]
        return np.abs(ranks[rank].values[name] - part).max() < 1e-10

    return {name for name in case.shapes if not all(is_equal(name, rank) for rank in case.ranks)}


def _train(case, job):
    """The unequal parameters after the first update, and after any. It also fills in the programs' shapes."""
    ranks = [Process(rank, case.shapes_of(case.splits)) for rank in case.ranks]
    run_on_ranks(ranks, job.named("startup").values(), case.rings)
    alone, serial, after_steps = Process(len(ranks), case.shapes_of(1)), case.serial(), []
    for name, value in ranks[0].values.items():
        dim = case.split_dims.get(name.removeprefix("s_"))
        alone.set(
            name, value if dim is None else np.concatenate([own.values[name] for own in ranks[: case.splits]], dim)
        )
    for step in range(STEPS):
        batches = [_batch(step, replica) for replica in range(case.replicas)]
        for rank, process in enumerate(ranks):
            for name, value in batches[rank // case.splits].items():
                process.set(name, value)
        run_on_ranks(ranks, job.named("main").values(), case.rings)
        run_alone(alone, serial, batches)
        after_steps.append(_unequal(case, ranks, alone))
    for process, main in zip(ranks, job.named("main").values()):
        for name, var in main.blocks[0].vars.items():
            var.shape = process.shapes.get(name, var.shape)
    return after_steps[MERGED - 1 if case.merges else 0], set().union(*after_steps)


def trial(seed):
    """None if the edit has no place, or gives a job that cannot run."""
    chooser = random.Random(seed)
    edit = chooser.choice([None] * 12 + ["split features"] * 4 + mutations.NAMES)
    case = Case(chooser, is_wrong_inside=edit == "split features", may_clip=edit is None)  # clipping can hide a factor
    job = case.job()
    if edit == "updated by its own data" and case.replicas == 1:
        return None  # ranks that share a batch decide alike, as one process with that condition would
    if edit in mutations.NAMES and not mutations.mutate(job, edit, chooser):
        return None
    try:
        at_first, ever = _train(case, job)
    except (ValueError, Hang):
        assert edit in mutations.NAMES
        return None
    assert edit or not ever, f"the sound job of seed {seed} is not"
    result = progdiff.check(job)
    verified, broken = case.shapes.keys() - result.coverage.unverified.keys(), None
    # A parameter that starts unequal, or is spoilt by an update, spoils the others' gradients in turn.
    if (verified & at_first and edit != "no broadcast at the start") or (ever and verified == case.shapes.keys()):
        broken = f"verified, but not equal: {sorted(verified & ever)}"
    elif result.errors and not ever:
        broken = f"equal, but has an error: {result.errors[0].what}"
    return Trial(edit, len(case.shapes), len(verified), bool(result.errors), not ever, broken)
