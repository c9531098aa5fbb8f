"""How large a gradient ought to be. A dump does not say which constants on the loss are the model's own."""

from dataclasses import dataclass
from itertools import combinations
from math import isclose, prod

from progdiff.analysis.assume import Assumption
from progdiff.analysis.domain import PARTIAL, UNKNOWN, Tensor, Term
from progdiff.analysis.state import State, Update
from progdiff.ir import operands
from progdiff.ir.catalogue import Transfer
from progdiff.ir.flow import ENTRY
from progdiff.ir.kinds import CARRIERS, Kind

_MOST_CONSTANTS = 6


def is_close(value: float, wanted: float) -> bool:
    return isclose(value, wanted, rel_tol=1e-3)


def constants_on(state: State, loss: str) -> tuple[tuple[float, ...], bool]:
    """The constants between the last real op of the loss and the loss itself, and whether that op is a plain sum."""
    flow, factors = state.flow, list[float]()
    at = flow.writers.get(loss, [ENTRY])[0]
    while at != ENTRY:
        op, given = flow.ops[at], operands.data_inputs(flow.ops[at])
        other = state.read(second) if (second := operands.second_input(op)) else None
        if not state.corrections.keys().isdisjoint(op.output_names):
            break  # it completes a mean over the ranks, and its gradient carries it
        if op.kind is Kind.SCALE:
            factors.append(flow.scale_factor(at) or 1)
        elif op.kind in (Kind.MULTIPLY, Kind.DIVIDE) and isinstance(other, Tensor) and not other.has_data:
            if other.constant and second != (state.group.gradients.loss_scaling or (0, ""))[1]:
                factors.append(other.constant if op.kind is Kind.MULTIPLY else 1 / other.constant)
        elif op.spec.transfer is Transfer.SUM and given:
            shape = flow.var(given[0]).shape or (1,)
            counts = {count for count in (flow.var(given[0]).elements, shape[0]) if count and count > 1}
            return (*factors, *(counts if factors else ())), not factors or not counts
        elif op.kind not in CARRIERS and op.spec.transfer is not Transfer.RESHAPE:
            break
        at = flow.last_writer(given[0], at) if given else ENTRY
    return tuple(factors), False


@dataclass(frozen=True)
class Scale:
    """A gradient's size at its update, where 1 is the gradient of the mean loss."""

    #: For one of the passes that are accumulated, without the constants on the loss.
    factor: float
    #: How many passes that is; None if the dumps do not say.
    passes: int | None
    #: Whether the sizes of all rings are known.
    is_certain: bool
    #: What the factor may come to with those constants, of which each may be the model's own.
    readings: tuple[float, ...]

    @property
    def total(self) -> float:
        """The reading that is nearest to right."""
        totals = [reading * (self.passes or 1) for reading in self.readings]
        return min(totals, key=lambda total: max(abs(total), 1 / abs(total)) if total else float("inf"))

    @property
    def is_right(self) -> bool:
        if self.passes is not None:
            return is_close(self.total, 1)
        return any(0 < reading < 0.75 and is_close(round(1 / reading) * reading, 1) for reading in self.readings)

    def assumptions(self) -> set[Assumption]:
        holds = {Assumption.LOSS_WEIGHT: len(self.readings) > 1, Assumption.PASSES: self.passes is None}
        return {assumption for assumption, is_made in holds.items() if is_made}


def _passes(state: State, update: Update, term: Term) -> int | None:
    group, ranks = state.group, state.ranks
    if group.main.traits.is_recorded:
        return len({other.seed for other in update.terms if other.seed}) or 1
    if not term.accumulations:
        return 1
    block = state.flow.ops[update.position].block
    merged = group.schedules[block].period if block else 1
    if group.main.traits.is_partitioned and not group.is_stage:
        merged = given if isinstance(given := ranks.setting("gradient_merge", "k_steps"), int) else None
    micro_batches = ranks.setting("pipeline", "accumulate_steps") if group.is_stage else 1
    return merged * micro_batches if merged and isinstance(micro_batches, int) else None


def scale_of(state: State, update: Update, term: Term) -> Scale | None:
    """None if the factor was not followed."""
    if term.factor is None or term.seed is None or UNKNOWN in term.places:
        return None
    constants, factors = term.seed.constants[:_MOST_CONSTANTS], [term.factor]
    if term.seed.is_sum or (state.group.is_local_sgd and PARTIAL in term.places):
        factors.append(term.factor / term.seed.ranks)
    if term.seed.parts > 1 and constants:  # each part may have been divided by its own count
        factors.append(term.factor * term.seed.parts)
    passes = _passes(state, update, term)
    if state.group.main.traits.is_recorded and passes and passes > 1:
        # Passes may be micro-batches to be averaged, or the losses of different tasks.
        if share := next((at for at, constant in enumerate(constants, 1) if is_close(constant * passes, 1)), 0):
            factors, constants = [factor / passes for factor in factors], constants[: share - 1] + constants[share:]
        else:
            constants += (1 / passes,)
    chosen = [prod(some) for count in range(len(constants) + 1) for some in combinations(constants, count)]
    return Scale(
        term.factor, passes, state.mesh.is_certain, tuple(factor * some for factor in factors for some in chosen)
    )
