"""Static scripts on Paddle 3, which build PIR programs by themselves. A step is one run of a program that updates."""

from typing import Any

import numpy as np
import paddle

from progdiff.ir.catalogue import kind_of
from progdiff.ir.kinds import COMMUNICATION, Kind
from progdiff.recording.records import Key, Step
from progdiff.worker import patches
from progdiff.worker.failures import CannotRun
from progdiff.worker.scopes import copy_of, tensor_in, widened
from progdiff.worker.watch import Mode, Values, Watch, as_float, in_pieces

_ON_CPUS = (
    "this static script builds PIR programs, whose collectives have no stand-ins here",
    "Pass --mode static, or point --python at an environment with Paddle 2.6.2",
)


class PlainPirMode(Mode):
    name = "pir"

    def __init__(self, watch: Watch) -> None:
        super().__init__(watch)
        self._startup: Any = None
        self._names: list[str] = []

    def install(self) -> None:
        patches.wrap(paddle.static.Executor, "run", self._run)

    def _begin_training(self, program: Any, kinds: set[Kind]) -> None:
        self.rank.write("main_program.txt", str(program))
        self.rank.write("startup_program.txt", str(self._startup or paddle.static.default_startup_program()))
        self.rank.tell(not_comparable="a PIR program that a script builds by itself cannot be replayed")
        self.watch.built(self.name)
        if self.task.device == "cpu" and kinds & COMMUNICATION:
            self.rank.fail(CannotRun(*_ON_CPUS))
        self._names = [found.name for found in program.global_block().all_parameters() if not found.stop_gradient]

    def _run(self, run: Any, executor: Any, program: Any = None, *arguments: Any, **options: Any) -> Any:
        whole = getattr(program, "_program", program) or paddle.static.default_main_program()
        if self.watch.is_inside_step or not isinstance(whole, paddle.pir.Program):
            return run(executor, program, *arguments, **options)
        kinds = {kind_of(op.name()) for op in whole.global_block().ops}
        if Kind.UPDATE not in kinds:
            self._startup = self._startup or whole
            return run(executor, program, *arguments, **options)
        if self.watch.mode is None:
            self._begin_training(whole, kinds)
        self.watch.begin_step(self)
        started = self.watch.now()
        fetched = run(executor, program, *arguments, **options)
        seconds = self.watch.now() - started
        numbers = [as_float(values) for values in fetched or () if np.size(values) == 1]
        shapes = [
            np.shape(values) for values in dict(options.get("feed") or next(iter(arguments), None) or {}).values()
        ]
        self.watch.end_step(
            Step(next(iter(numbers), None), seconds, next((shape[0] for shape in shapes if shape), None))
        )
        return fetched

    def parameters(self) -> Values:
        tensors = {name: tensor_in(paddle.static.global_scope(), name) for name in self._names}
        return in_pieces(
            {Key(name): widened(copy_of(tensor)) for name, tensor in tensors.items() if tensor is not None}
        )
