"""Running one step. On GPUs, Paddle runs its own program; on CPUs, the lowered copy."""

from collections.abc import Callable, Iterator
from queue import SimpleQueue
from typing import Any

import numpy as np
import paddle

from progdiff.ir.program import Op
from progdiff.runner.worker import workarounds
from progdiff.runner.worker.models.context import Batch
from progdiff.runner.worker.profiling import time_ops
from progdiff.runner.worker.rank import Rank
from progdiff.runner.worker.static.lowering import Lowered, Lowering, as_expected, as_ir
from progdiff.runner.worker.static.programs import own_programs
from progdiff.runner.worker.static.stopwatch import Stopwatch
from progdiff.runner.worker.trainer import OpTime, micro_batches

#: A pipeline's phases: once before the micro-batches, for each of them, and once after.
_SECTIONS = (("lr",), ("forward", "backward"), ("optimize",))


class PlainExecutor:
    """Paddle's own program, executor and NCCL."""

    def __init__(self, place: Any, main: Any, startup: Any, micro_batch_count: int, loader: Any) -> None:
        self.executor, self.main, self.startup = paddle.static.Executor(place), main, startup
        self.own_main, self.own_startup = own_programs(main, startup)
        self.is_pipeline = self.own_main is not main
        self.micro_batch_count, self.loader = micro_batch_count, loader
        self._pending: SimpleQueue[Batch] = SimpleQueue()

    def start(self) -> None:
        self.executor.run(self.startup)
        if self.loader is not None:
            self.loader.set_batch_generator(self._queued)
            self.loader.start()

    def _queued(self) -> Iterator[list[Any]]:
        while True:
            batch = self._pending.get()
            yield [batch[var.name] for var in self.loader._feed_list]

    def run(self, batch: Batch, fetch: list[str]) -> list[Any]:
        if self.loader is None:
            return list(self.executor.run(self.main, feed=batch, fetch_list=fetch))
        for part in micro_batches(batch, self.micro_batch_count):
            self._pending.put(part)
        # Without the cache, a pipeline would get another fetch op on every step.
        return list(self.executor.run(self.main, fetch_list=fetch, use_program_cache=True) or ())

    def profile(self, run_steps: Callable[[], None], steps: int) -> list[OpTime]:
        if self.is_pipeline:
            return []  # Paddle interleaves the micro-batches, so events do not follow the program's order
        paddle.set_flags({"FLAGS_new_executor_sequential_run": True})
        self.executor = paddle.static.Executor(self.executor.place)
        run_steps()  # a new executor spends its first steps on planning
        return time_ops(run_steps, as_expected(as_ir(self.main)) * steps, steps, on_gpu=True)


class LoweredExecutor(PlainExecutor):
    """Gloo on CPUs. A pipeline's micro-batches run one after another, not in Paddle's 1F1B schedule."""

    def __init__(self, rank: Rank, *arguments: Any) -> None:
        workarounds.run_ops_in_program_order(rank)
        workarounds.lower_to_gloo(rank)
        super().__init__(*arguments)
        self.lowering = Lowering(self.own_startup)
        self.rank, self.sections = rank, self._lower()
        self._inputs = {name for op in self._looped.program.global_block().ops for name in op.input_arg_names}

    @property
    def _looped(self) -> Lowered:
        return self.sections[len(self.sections) // 2]

    def _lower(self, stopwatch: Stopwatch | None = None) -> list[Lowered]:
        if not self.is_pipeline:
            return [self.lowering.lower(self.main, stopwatch=stopwatch)]

        def phases(names: tuple[str, ...]) -> Callable[[list[Op]], list[Op]]:
            return lambda ops: [op for name in names for op in ops if op.phase == name]

        ops = as_ir(self.own_main).blocks[0].ops
        written: set[str] = set()
        handed_on: set[str] = set()
        for names in _SECTIONS:
            handed_on.update(name for op in phases(names)(ops) for name in op.input_names if name in written)
            written.update(name for op in phases(names)(ops) if op.type != "read" for name in op.output_names)
        return [
            self.lowering.lower(self.own_main, phases(names), frozenset(handed_on), stopwatch) for names in _SECTIONS
        ]

    def start(self) -> None:
        self.lowering.rings.connect()
        self.executor.run(self.lowering.lower(self.own_startup).program)

    def _run(self, section: Lowered, feed: Batch, fetch: list[str]) -> list[Any]:
        if not section.expected:
            return []
        used = {name: values for name, values in feed.items() if name in self._inputs}
        return list(self.executor.run(section.program, feed=used, fetch_list=fetch))

    def run(self, batch: Batch, fetch: list[str]) -> list[Any]:
        if schedule := getattr(self.main, "lr_scheduler", None):
            # The executor does this for the original program, but a parsed copy has no scheduler.
            rate = paddle.static.global_scope().var(schedule._var_name).get_tensor()
            rate.set(np.array([schedule()], "float32"), paddle.CPUPlace())
        if not self.is_pipeline:
            return self._run(self._looped, batch, fetch)
        self._run(self.sections[0], {}, [])
        results = [self._run(self._looped, part, fetch) for part in micro_batches(batch, self.micro_batch_count)]
        self._run(self.sections[2], {}, [])
        return [np.mean(values, axis=0) for values in zip(*results)]

    def profile(self, run_steps: Callable[[], None], steps: int) -> list[OpTime]:
        if not paddle.is_compiled_with_cuda():
            looped = self._looped.expected * self.micro_batch_count
            expected = self.sections[0].expected + looped + self.sections[2].expected if self.is_pipeline else looped
            return time_ops(run_steps, expected * steps, steps, on_gpu=False)
        workarounds.time_ops_with_a_clock(self.rank)
        stopwatch = Stopwatch()
        self.sections = self._lower(stopwatch)
        run_steps()  # the executor spends a new program's first steps on planning
        stopwatch.readings.clear()
        run_steps()
        return stopwatch.op_times(steps)
