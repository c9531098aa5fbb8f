"""Keeps one trace of each kind of step, and writes them into the job folder."""

import json

from progdiff.analysis.assume.splits import split_by_use
from progdiff.ir.kinds import COLLECTIVES, Kind
from progdiff.ir.program import Op
from progdiff.readers import trace
from progdiff.worker.eager.cycles import Cycle
from progdiff.worker.eager.tracing.tape import Tape
from progdiff.worker.eager.tracing.tracer import MOST_OPS, StepTrace
from progdiff.worker.rank import Rank
from progdiff.worker.source_lines import line_of_op
from progdiff.worker.steps import Learner


def split_in(tape: Tape) -> set[str]:
    """The parameters that the forward pass uses as parts of a larger one, if none is marked so."""
    sums = (op.kind in (Kind.ALL_REDUCE, Kind.ALL_TO_ALL) and op.phase == "forward" for op in tape.ops)
    if not any(sums) or any(var.distributed for var in tape.vars.values()):
        return set()
    return split_by_use(trace.parse(json.loads(tape.as_text(""))))


def mixed_ranks(tape: Tape) -> list[list[int]]:
    """The ranks of each exchange of computed values whose result the backward pass depends on."""
    groups: dict[str, set[tuple[int, ...]]] = {}
    mixed: set[tuple[int, ...]] = set()
    for op in tape.ops:
        reached = set[tuple[int, ...]]().union(*(groups.get(name, ()) for name in op.input_names))
        is_state = any(tape.vars[name].persistable for name in op.input_names if name in tape.vars)
        if op.phase == "backward":
            mixed |= reached
        elif op.phase == "forward":
            if op.kind in COLLECTIVES and "ranks" in op.attrs and not is_state:
                reached.add(tuple(op.attrs["ranks"]))
            groups |= dict.fromkeys(op.output_names, reached)
    return sorted(map(list, mixed))


def normalisers(tape: Tape) -> list[str]:
    """What the forward pass is divided by after a sum over the ranks, in words."""
    ways: dict[str, list[Op]] = {}
    told = []
    for op in (op for op in tape.ops if op.phase == "forward"):
        way = next((ways[name] for name in op.input_names if name in ways), [])
        is_number = all(tape.vars[name].elements == 1 for name in op.output_names if name in tape.vars)
        if op.kind is Kind.DIVIDE and (divisor := ways.get(next(iter(op.inputs.get("1", ())), ""))):
            limits = (f", and then limited at {line_of_op(own)}" for own in divisor if own.kind is Kind.CLIP)
            told.append(f"summed over the ranks at {line_of_op(divisor[0])}{next(limits, '')}")
        elif is_number and (way or op.kind is Kind.ALL_REDUCE):
            ways |= {name: [*way, op] for name in op.output_names}
    return told


class Traces:
    def __init__(self, rank: Rank) -> None:
        self._rank, self.has_evaluation = rank, False
        #: For the names of this rank's state.
        self.prefix = ""
        #: The first step in which more parameters are trained than before.
        self.changed_in: int | None = None
        self._has_changed = False

    def _write(self, name: str, text: str) -> None:
        self._rank.write(f"{name}_main_program.trace".lstrip("_"), text)
        if name:
            self._rank.tell(other_programs=[name])

    def keep(self, learner: Learner, cycle: Cycle) -> bool:
        """Whether this cycle is a better example of the learner's than it has."""
        step_trace = cycle.step_trace
        if step_trace is None or learner.recorded >= 2 or (cycle.is_skipped and learner.traces):
            return False
        learner.recorded += not cycle.is_skipped
        is_cut = len(step_trace.tape.ops) >= MOST_OPS
        step_trace.tape.drop_idle_tail()
        learner.traces[""] = step_trace.tape.as_text(
            self.prefix, partial=f"it has more than {MOST_OPS:,} ops" if is_cut else None
        )
        if step_trace.end_of_first_pass:
            learner.traces["accumulate"] = step_trace.tape.as_text(self.prefix, step_trace.end_of_first_pass)
        return True

    def write(self, learner: Learner, name: str) -> None:
        """Only the main optimizer's go without a name, and have their accumulating steps written too."""
        for kind, text in learner.traces.items():
            if not (name and kind):
                self._write(name or kind, text)

    def write_if_changed(self, step_trace: StepTrace, step: int) -> None:
        if step == self.changed_in and not self._has_changed:
            self._has_changed = True
            step_trace.tape.drop_idle_tail()
            self._write(f"step{step}", step_trace.tape.as_text(self.prefix))

    def write_evaluation(self, step_trace: StepTrace) -> None:
        self.has_evaluation = True
        self._write("eval", step_trace.tape.as_text(self.prefix))

    def write_partial(self, step_trace: StepTrace) -> None:
        self._rank.tell(mode="eager")
        self._write(
            "", step_trace.tape.as_text(self.prefix, partial="the rank did not get to the end of its first step")
        )
