"""The extra steps after training. They run recorded batches on copies, and leave the script's state as it was."""

from collections.abc import Sequence
from typing import Any

import paddle

from progdiff.ir.run import OpTime
from progdiff.protocol.layout import Layout
from progdiff.recording.records import Profiled
from progdiff.worker import exchange, workarounds
from progdiff.worker.gpu import transfers
from progdiff.worker.origins import Origins
from progdiff.worker.profiling import time_ops
from progdiff.worker.static import recording
from progdiff.worker.static.not_finite import FollowOrigins
from progdiff.worker.static.parameters import Parameters
from progdiff.worker.static.programs import ScriptProgram
from progdiff.worker.static.recording import RecordedStep, Recording
from progdiff.worker.static.repeating import Repeating
from progdiff.worker.static.rewriting import WITHOUT_FEEDS, Copy, Feed, Rewrite
from progdiff.worker.static.stopwatch import Stopwatch
from progdiff.worker.watch import Watch


class Examination:
    def __init__(self, watch: Watch, recorded: Recording, trained: dict[ScriptProgram, Parameters], layout: Layout):
        self.watch, self.rank, self.recorded, self.trained, self.layout = watch, watch.rank, recorded, trained, layout
        self.main = recorded.programs[0]
        self.scope, self.executor = trained[self.main].scope, paddle.static.Executor(watch.place)

    def run(self, not_finite_step: int | None) -> None:
        task, recorded = self.rank.task, self.recorded
        count = min(exchange.meet_all(self.rank, "waits for the others at the end of the run", len(recorded.steps)))
        steps = recorded.steps[:count]
        own = [step for step in steps if step.program is self.main]
        if not own:
            self.rank.tell(not_comparable=recorded.ended or "its batches were not recorded")
            return
        final, random_state = recording.state_of(recorded.programs, self.scope), paddle.get_rng_state()
        flags = paddle.get_flags("FLAGS_new_executor_sequential_run")
        paddle.set_flags(dict.fromkeys(flags, True))
        if not_finite_step and not_finite_step <= count:
            with self.watch.examining("looking for the first NaN or infinity"):
                self._find_origin(steps[:not_finite_step])
        if task.equivalence and not not_finite_step:
            with self.watch.examining("repeating steps for the comparison"):
                recording.restore(recorded.initial_state(), self.scope, self.watch.place)
                Repeating(self.rank, recorded, self.trained[self.main], self.layout, self._step).repeat(own)
        if task.profile and not self.rank.emulated:
            with self.watch.examining("profiling"):
                self._profile(own[-1])
        recording.restore(final, self.scope, self.watch.place)
        paddle.set_rng_state(random_state)
        paddle.set_flags(flags)

    def _step(self, copy: Copy, step: RecordedStep, fetch: Sequence[str] = (), seeds: Sequence[Feed] = ()) -> list[Any]:
        feeds = self.recorded.batches(step)
        step.program.set_learning_rate(self.scope, self.watch.place, step.rate)
        self.rank.report_progress()
        values = copy.run(self.executor, self.scope, [feed | own for feed, own in zip(feeds, seeds)] or feeds, fetch)
        transfers.synchronise(self.rank)
        return values

    def _find_origin(self, steps: list[RecordedStep]) -> None:
        """A gradient can wait in an accumulator, so the steps since the last update are followed too."""
        origins, followed = Origins(), len(steps) - steps[-1].program.merged_steps
        copies: dict[tuple[ScriptProgram, bool], Copy] = {}
        recording.restore(self.recorded.initial_state(), self.scope, self.watch.place)
        for origins.step, step in enumerate(steps, 1):
            program, is_followed = step.program, origins.step >= followed
            if (program, is_followed) not in copies:
                probes: list[Rewrite] = [FollowOrigins(origins, program.ir, program.name)] * is_followed
                copies[program, is_followed] = program.copy(*probes, first=(WITHOUT_FEEDS,))
            for feed in self.recorded.batches(step) if is_followed else ():
                origins.see_feed(feed, program.name)
            paddle.set_rng_state(step.random_state)
            self._step(copies[program, is_followed], step)
        program = steps[-1].program
        origins.report_first(self.rank, [program.loss or "", *program.update_of])

    def _profile(self, step: RecordedStep) -> None:
        main, on_gpu = self.main, self.rank.task.device == "gpu"
        stopwatch = Stopwatch() if paddle.is_compiled_with_cuda() and not on_gpu else None
        copy = main.copy(*filter(None, [stopwatch]), first=(WITHOUT_FEEDS,))

        def run_steps() -> None:
            for _ in range(main.merged_steps):
                self._step(copy, step)
                self.watch.now()

        run_steps()  # the executor spends a new program's first steps on planning
        times: list[OpTime] | str
        if stopwatch:
            workarounds.time_ops_with_a_clock(self.rank)
            stopwatch.readings.clear()
            run_steps()
            times = stopwatch.op_times(main.merged_steps)
        else:
            times = time_ops(
                run_steps, copy.expected(main.micro_batches) * main.merged_steps, main.merged_steps, on_gpu
            )
        if isinstance(times, str):
            self.rank.tell(notes=[f"ops were not timed, because Paddle's profiler cannot start: {times}"])
        else:
            self.rank.record(Profiled(times))
