"""How large a gradient is when it reaches its update, where 1 is the gradient of the mean loss."""

from dataclasses import dataclass
from itertools import combinations
from math import isclose, prod

from progdiff.checks.placement.frame import Arrival, Frame
from progdiff.checks.placement.values import PARTIAL, Term
from progdiff.strategies.localsgd import averaging_blocks

_LONGEST_TAIL = 6


def is_close(value: float, wanted: float) -> bool:
    return isclose(value, wanted, rel_tol=1e-3)


@dataclass(frozen=True)
class Net:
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
        # The number of passes is then whatever the program divides by.
        return any(0 < reading < 0.75 and is_close(round(1 / reading) * reading, 1) for reading in self.readings)


def _passes(frame: Frame, arrival: Arrival, term: Term) -> int | None:
    group, context = frame.group, frame.context
    if group.main.dialect == "eager":
        return len({found.seed for found in arrival.terms if found.seed}) or 1
    if not term.accumulations:
        return 1
    block = frame.flow.ops[arrival.update].block
    merged = group.schedules[block].period if block else 1
    if group.main.dialect == "pir" and not group.is_stage:
        merged = given if isinstance(given := context.setting("gradient_merge", "k_steps"), int) else None
    micro_batches = context.setting("pipeline", "accumulate_steps") if group.is_stage else 1
    return merged * micro_batches if merged and isinstance(micro_batches, int) else None


def net_of(frame: Frame, arrival: Arrival, term: Term) -> Net | None:
    """None if the factor was not followed."""
    if term.factor is None or term.seed is None or (term.doubt and term.doubt.is_total):
        return None
    tail, factors = term.seed.tail[:_LONGEST_TAIL], [term.factor]
    if term.seed.is_sum or (averaging_blocks(frame.group.main) and PARTIAL in term.places):
        factors.append(term.factor / term.seed.ranks)
    passes = _passes(frame, arrival, term)
    if frame.group.main.dialect == "eager" and passes and passes > 1:
        # Passes may be micro-batches to be averaged, or the losses of different tasks.
        if share := next((at for at, constant in enumerate(tail, 1) if is_close(constant * passes, 1)), 0):
            factors, tail = [factor / passes for factor in factors], tail[: share - 1] + tail[share:]
        else:
            tail += (1 / passes,)
    chosen = [prod(some) for count in range(len(tail) + 1) for some in combinations(tail, count)]
    readings = tuple(factor * constant for factor in factors for constant in chosen)
    return Net(term.factor, passes, frame.mesh.is_certain, readings)
