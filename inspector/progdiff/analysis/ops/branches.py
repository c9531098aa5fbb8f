"""Conditional blocks. After one, each variable that it wrote is the join of what it was and what the block made it."""

from msgspec.structs import replace

from progdiff.analysis.domain import REPLICATED, VARYING, Gradient, Tensor, Value, join, join_placements
from progdiff.analysis.state import State
from progdiff.ir.gradients import averaging_blocks
from progdiff.ir.lineage import lineage_of


class Branches:
    def __init__(self, state: State) -> None:
        self._state = state
        #: The blocks that the last op was in, outermost first.
        self._open: list[int] = []
        self._outer = {block: state.flow.ops[guards[-1]].block for block, guards in state.flow.guards.items() if guards}
        #: For each condition, the variables that its last block wrote: as they were joined, and as it left them.
        self._exact: dict[object, dict[str, tuple[Value, Value]]] = {}

    def _condition(self, block: int) -> object:
        """Equal for blocks that run on the same steps."""
        state, guard = self._state, self._state.flow.guards[block][-1]
        if not state.is_startup and (steps := state.group.schedules[block].steps) is not None:
            return steps
        roots = [lineage_of(state.program).root[value] for value in state.flow.reads[guard][:1]]
        return (*roots, "side", state.flow.ops[guard].sub_blocks.index(block))

    def _enter(self, block: int) -> None:
        self._open.append(block)
        self._state.replaced.append({})
        for name, (joined, exact) in self._exact.get(self._condition(block), {}).items():
            if self._state.values.get(name) is joined:
                self._state.write(name, exact)

    def _joined(self, block: int, before: Value | None, after: Value) -> Value:
        state = self._state
        condition = state.conditions.get(state.flow.guards[block][-1])
        if before is not None and isinstance(after, Gradient) and block in averaging_blocks(state.program):
            return before  # that ranks hold the mean is a case of their holding its terms
        if isinstance(before, Gradient) and isinstance(after, Tensor) and after.constant == 0 and condition is None:
            return before  # it is zeroed after an overflow, as in one process
        if isinstance(after, Gradient) and state.flow.ops[state.flow.guards[block][-1]].spec.forward:
            # The gradient of a branch adds nothing on the steps that skip it, as in one process.
            return Gradient(
                tuple(dict.fromkeys((*(before.terms if isinstance(before, Gradient) else ()), *after.terms)))
            )
        is_certain = before is None or (not state.is_startup and state.group.schedules[block].period == 1)
        value = after if before is None or is_certain else join(before, after)
        if isinstance(value, Tensor) and condition and not value.parameter:
            # Ranks that disagree about the condition disagree about what it wrote.
            agreed = (REPLICATED if place == REPLICATED else VARYING for place in condition.places)
            places = (
                join_placements(own, other) if own == REPLICATED else own for own, other in zip(value.places, agreed)
            )
            return replace(value, places=tuple(places), has_data=value.has_data or condition.has_data)
        return value

    def _leave(self) -> None:
        state, block = self._state, self._open.pop()
        exact = self._exact[self._condition(block)] = {}
        for name, before in state.replaced.pop().items():
            after = state.values[name]
            state.values[name] = joined = self._joined(block, before, after)
            exact[name] = joined, after
            for outer in state.replaced[-1:]:
                outer.setdefault(name, before)

    def go_to(self, block: int) -> None:
        """Call before each op, and with block 0 at the end."""
        if block == (self._open[-1] if self._open else 0):
            return
        wanted: list[int] = []
        while block:
            wanted, block = [block, *wanted], self._outer[block]
        while self._open != wanted[: len(self._open)]:
            self._leave()
        for inner in wanted[len(self._open) :]:
            self._enter(inner)
