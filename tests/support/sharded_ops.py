"""Holds one op's rule to its kernel: on whole operands, and on operands that two ranks have cut in every way."""

from itertools import product

import numpy as np

from progdiff.analysis.assume.layout import Layout
from progdiff.analysis.domain import PARTIALS, REPLICATED, SPLIT, UNKNOWN, Placement, Tensor
from progdiff.analysis.ops.dispatch import execute
from progdiff.analysis.ranks import Ranks
from progdiff.analysis.state import State
from progdiff.ir.program import Block, Op, Program, Var
from tests.support.tiny import job

_COMBINE = {"sum": np.sum, "mean": np.mean, "max": np.max, "min": np.min}


def _placement(op_type, slots, attrs, shapes, cuts, result_shape):
    """What the analysis says of the result. None if it says that the op needs the whole."""
    ranks = Ranks(job("loss = c_allreduce_sum(x) ring_id=0"), None)
    inputs = {}
    for at, slot in enumerate(slots):
        inputs[slot] = (*inputs.get(slot, ()), f"x{at}")
    declared = {f"x{at}": Var(f"x{at}", "float32", shape) for at, shape in enumerate(shapes)}
    declared["y"] = Var("y", "float32", result_shape)
    program = Program([Block(0, -1, declared, [Op(op_type, inputs, {"Out": ("y",)}, attrs, 0)])], "text")
    state = State(ranks, ranks.groups[0], Layout(ranks, ranks.groups[0]), program)
    for at, cut in enumerate(cuts):
        place = REPLICATED if cut is None else Placement(SPLIT.kind, cut)
        state.write(f"x{at}", Tensor((place,), has_data=True, has_weights=True))
    result = execute(state, 0)["y"]
    return None if result.violation or result.overcount is not None else result.places[0]


def _put_together(place, parts):
    if how := next((how for how, partial in PARTIALS.items() if partial == place), None):
        return _COMBINE[how](parts, axis=0)
    blocks = [
        np.split(part, part.shape[place.dim] // (place.block or part.shape[place.dim]), place.dim) for part in parts
    ]
    return np.concatenate([block for pair in zip(*blocks) for block in pair], place.dim)


def _is_equal(first, second):
    return first.shape == second.shape and np.allclose(first, second, atol=1e-4)


def check_rule(op_type, slots, operands, attrs, kernel, rearranged=None):
    """`kernel` takes the operands, the attributes and the rank, which is None for the whole.

    Along the dimension `rearranged`, an op that cuts or joins gives the whole's elements in another order.
    """
    whole, followed = kernel(operands, attrs, None), 0
    choices = [[None, *(dim for dim, size in enumerate(operand.shape) if size % 2 == 0)] for operand in operands]
    for cuts in list(product(*choices))[1:]:
        by_rank = [
            [own if cut is None else np.split(own, 2, cut)[rank] for own, cut in zip(operands, cuts)] for rank in (0, 1)
        ]
        try:
            parts = [kernel(given, attrs, rank) for rank, given in enumerate(by_rank)]
        except (ValueError, RuntimeError, OSError, IndexError):  # the shapes do not fit
            continue
        place = _placement(op_type, slots, attrs, [own.shape for own in by_rank[0]], cuts, parts[0].shape)
        if place is None:
            everything = [*PARTIALS.values(), *(Placement(SPLIT.kind, dim) for dim in range(whole.ndim))]
            assert not any(_is_equal(_put_together(own, parts), whole) for own in everything), (op_type, cuts)
        elif place != UNKNOWN and not (rearranged in cuts and rearranged is not None):
            assert _is_equal(_put_together(place, parts), whole), (op_type, cuts, place)
            followed += 1
    assert followed, f"{op_type} follows no shard"
