"""A rank's state before its first step and the batches of each step, on disk, so that the steps can run again."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle

from progdiff.ir.flow import flow_of
from progdiff.worker.failures import own_work
from progdiff.worker.one_card.tape import Stored, Tape
from progdiff.worker.rank import Rank
from progdiff.worker.scopes import copy_of, tensor_in
from progdiff.worker.static.programs import ScriptProgram
from progdiff.worker.static.rewriting import Feed
from progdiff.worker.watch import Arrays

#: Of batches, for each rank. Later steps are not recorded.
MOST_BYTES = 2**30


def state_of(programs: list[ScriptProgram], scope: Any) -> Arrays:
    """Fused buffers are left out: their members hold the same memory."""
    flows = [flow_of(program.ir) for program in programs]
    tensors = {name: tensor_in(scope, name) for flow in flows for name in sorted(flow.persistent - flow.members.keys())}
    return {name: copy_of(tensor) for name, tensor in tensors.items() if tensor is not None}


def restore(state: Arrays, scope: Any, place: Any) -> None:
    for name, values in state.items():
        scope.var(name).get_tensor().set(values, place)


@dataclass
class RecordedStep:
    program: ScriptProgram
    rate: float | None
    #: For each micro-batch.
    feeds: list[dict[str, Stored]]
    random_state: Any


class Recording:
    def __init__(self, rank: Rank) -> None:
        self._tape = Tape(rank.task.folder, rank.number, rank.number - rank.local_number)
        self.steps: list[RecordedStep] = []
        self.programs: list[ScriptProgram] = []
        #: Each variable as it was before the first step of a program that has it.
        self.initial: dict[str, Stored] = {}
        #: Why the steps from here on are missing.
        self.ended: str | None = None
        self._bytes = 0
        self._random_state = None

    @own_work
    def before_step(self, program: ScriptProgram, scope: Any) -> None:
        if program not in self.programs:
            state = state_of([program], scope)
            self.initial |= {name: self._tape.store_array(state[name]) for name in state.keys() - self.initial.keys()}
            self.programs.append(program)
        self._random_state = paddle.get_rng_state()

    @own_work
    def after_step(self, program: ScriptProgram, feeds: list[Feed], rate: float | None) -> None:
        if any(hasattr(values, "lod") and values.lod() for feed in feeds for values in feed.values()):
            self.ended = self.ended or "its batches are LoD tensors"
        elif len(feeds) != program.micro_batches:
            self.ended = self.ended or "its batches come from a reader that progdiff cannot see"
        elif self._bytes > MOST_BYTES:
            self.ended = self.ended or f"only {MOST_BYTES // 2**30} GiB of batches are kept"
        if self.ended:
            return
        batches = [
            {name: _as_array(program, name, feed[name]) for name in feed.keys() & program.inputs} for feed in feeds
        ]
        self._bytes += sum(values.nbytes for batch in batches for values in batch.values())
        stored = [{name: self._tape.store_array(values) for name, values in batch.items()} for batch in batches]
        self.steps.append(RecordedStep(program, rate, stored, self._random_state))

    def initial_state(self) -> Arrays:
        return {name: self._tape.array(stored) for name, stored in self.initial.items()}

    def batches(self, step: RecordedStep) -> list[Feed]:
        return [{name: self._tape.array(stored) for name, stored in feed.items()} for feed in step.feeds]


def _as_array(program: ScriptProgram, name: str, values: Any) -> Any:
    """The executor gives plain Python numbers the variable's dtype."""
    is_plain = isinstance(values, (int, float, list, tuple))
    return np.array(values, flow_of(program.ir).var(name).dtype if is_plain else None)
