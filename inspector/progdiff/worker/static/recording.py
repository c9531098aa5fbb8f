"""A rank's state before its first step and the batches of each step, on disk, so that the steps can run again."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import paddle

from progdiff.ir.flow import flow_of
from progdiff.protocol.task import work_folder
from progdiff.worker.failures import own_work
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


class Files:
    """Any rank's recording. An array's key is its name behind a prefix, since numpy reserves some names."""

    def __init__(self, folder: str, rank: int) -> None:
        self._stem = work_folder(folder) / f"recording.{rank}"

    def _path(self, part: object) -> Path:
        return Path(f"{self._stem}.{part}.npz")

    def save(self, part: object, groups: list[Arrays]) -> None:
        np.savez(
            self._path(part), **{f"{at}/{name}": v for at, group in enumerate(groups) for name, v in group.items()}
        )

    def load(self, part: object) -> list[Arrays]:
        groups: dict[int, Arrays] = {}
        with np.load(self._path(part)) as arrays:
            for key in arrays:
                groups.setdefault(int(key.partition("/")[0]), {})[key.partition("/")[2]] = arrays[key]
        return [groups.get(at, {}) for at in range(max(groups, default=0) + 1)]


@dataclass
class RecordedStep:
    program: ScriptProgram
    #: Its file.
    part: str
    random_state: Any


class Recording:
    def __init__(self, folder: str, rank: int) -> None:
        self._files = Files(folder, rank)
        self.steps: list[RecordedStep] = []
        self.programs: list[ScriptProgram] = []
        #: Why the steps from here on are missing.
        self.ended: str | None = None
        self._bytes = 0
        self._random_state = None

    @own_work
    def before_step(self, program: ScriptProgram, scope: Any, place: dict[str, int]) -> None:
        """`place` says which batch, and which part of split layers, this rank has."""
        if program not in self.programs:
            self._files.save(f"state{len(self.programs)}", [place, state_of([program], scope)])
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
        part = f"{self.programs.index(program)}.{program.steps}"
        self._files.save(part, [{"rate": np.nan if rate is None else rate, "parts": len(batches)}, *batches])
        self.steps.append(RecordedStep(program, part, self._random_state))

    def initial_state(self) -> Arrays:
        states = (self._files.load(f"state{index}")[1] for index in reversed(range(len(self.programs))))
        return {name: values for state in states for name, values in state.items()}

    def batches(self, step: RecordedStep) -> tuple[float | None, list[Feed]]:
        return load_step(self._files, step.part)


def load_step(files: Files, part: str) -> tuple[float | None, list[Feed]]:
    """The learning rate and the micro-batches. `part` is the program's number and its own step's, as in `0.3`."""
    header, *feeds = files.load(part)
    return None if np.isnan(header["rate"]) else float(header["rate"]), feeds + [{}] * (header["parts"] - len(feeds))


def _as_array(program: ScriptProgram, name: str, values: Any) -> Any:
    """The executor gives plain Python numbers the variable's dtype."""
    is_plain = isinstance(values, (int, float, list, tuple))
    return np.array(values, flow_of(program.ir).var(name).dtype if is_plain else None)
