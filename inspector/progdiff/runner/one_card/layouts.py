"""Guesses how the parts of a randomly drawn weight make up the whole, which no measurement shows."""

import re

from progdiff.ir.values import FORWARD
from progdiff.runner.one_card.comparison import Comparison

#: For each split weight, in the model's order: the axis that it is split on, and its whole shape.
Guessed = dict[str, tuple[int, list[int]]]


def _without_numbers(layer: str) -> str:
    return re.sub(r"\d+", "", layer)


def departed_outputs(comparison: Comparison, first_step: int, is_half_precision: bool) -> list[str]:
    """The outputs of the first step at which the departure may have begun, as one from a wrong layout would.

    Half precision's tolerances are wide, so most outputs after such a layer may keep within them, up to the loss.
    """
    first = comparison.first
    departed = [gap for gap in comparison.gaps if (gap.step, gap.phase) == (first_step, FORWARD) and gap.departs]
    if first is None:
        return []
    if first in departed:
        departed = departed[: departed.index(first) + 1] if is_half_precision else [first]
    return [gap.name for gap in departed]


def possibly_fused(guessed: Guessed, called: list[str], departure: str) -> dict[str, int]:
    """The layers whose guessed layout could explain an output that departs, each with the weights that it may fuse.

    A wrong guess only reorders the features that a column-split layer makes. That shows before the next row-split layer
    is through, and only if the features are cut apart on the way, so that the second takes fewer than the first made.
    The same layer of every other block is taken to be laid out alike.
    """
    split = {name.rpartition(".")[0]: (axis, shape) for name, (axis, shape) in guessed.items() if len(shape) == 2}
    at = called.index(departure) if departure in called else len(called)
    earlier = [layer for layer in called[:at] if layer in split]
    if not earlier or split[earlier[-1]][0] != 1:
        return {}
    made = split[earlier[-1]][1][1]
    taken = next((split[layer][1][0] for layer in called[at:] if layer in split and split[layer][0] == 0), None)
    if taken == made:
        return {}
    fused = made // taken if taken and made % taken == 0 else 2
    return {layer: fused for layer in split if _without_numbers(layer) == _without_numbers(earlier[-1])}
