"""The extra steps after training. They run recorded batches on copies, and leave the script's state as it was."""

from collections.abc import Sequence
from typing import Any

import paddle

from progdiff.ir import operands
from progdiff.ir.flow import flow_of
from progdiff.ir.kinds import Kind
from progdiff.ir.run import OpTime
from progdiff.protocol.layout import Layout
from progdiff.protocol.task import COMPARED_STATIC_UPDATES
from progdiff.worker import exchange, workarounds
from progdiff.worker.gpu import transfers
from progdiff.worker.one_card.arrays import ArraySteps
from progdiff.worker.origins import Origins
from progdiff.worker.profiling import time_ops
from progdiff.worker.static import recording
from progdiff.worker.static.dropout import NoDropout, PinDropout, seed_for
from progdiff.worker.static.loss_scale import LossScale
from progdiff.worker.static.not_finite import FollowOrigins
from progdiff.worker.static.parameters import Parameters
from progdiff.worker.static.programs import ScriptProgram
from progdiff.worker.static.recording import RecordedStep, Recording
from progdiff.worker.static.rewriting import Copy, Feed, Rewrite, Without
from progdiff.worker.static.stopwatch import Stopwatch
from progdiff.worker.watch import Watch, as_float

_FED = Without(Kind.FEED)


def batch_label(step: int, batch: int, micro_batch: int = 0) -> str:
    return f"{step} {batch} {micro_batch}"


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
                self._repeat(
                    own[: min(len(own) // self.main.merged_steps, COMPARED_STATIC_UPDATES) * self.main.merged_steps]
                )
        if task.profile and not self.rank.emulated:
            with self.watch.examining("profiling"):
                self._profile(own[-1])
        recording.restore(final, self.scope, self.watch.place)
        paddle.set_rng_state(random_state)
        paddle.set_flags(flags)

    def _step(self, copy: Copy, step: RecordedStep, fetch: Sequence[str] = (), seeds: Sequence[Feed] = ()) -> list[Any]:
        rate, feeds = self.recorded.batches(step)
        step.program.set_learning_rate(self.scope, self.watch.place, rate)
        self.rank.report_progress()
        values = copy.run(self.executor, self.scope, [feed | own for feed, own in zip(feeds, seeds)] or feeds, fetch)
        transfers.synchronise(self.rank)
        return values

    def _repeat(self, steps: list[RecordedStep]) -> None:
        """Train from the start again, with dropout masks that the reference can draw too."""
        main, layout, flow = self.main, self.layout, flow_of(self.main.ir)
        dropout = (PinDropout if layout.split == 1 else NoDropout)(main.ir)
        is_divided = layout.split > 1 or main.is_pipeline
        if is_divided and any(operands.draws_random_numbers(flow.ops[at]) for at in flow.of_kind(Kind.RANDOM)):
            self.rank.tell(not_comparable="a divided model draws other random numbers than a whole one")
        if dropout.has_dropout:
            self.rank.tell(dropout="pinned" if layout.split == 1 else "off")
        copy, batch = main.copy(first=(_FED, dropout)), layout.batch_of(self.rank.number)
        # A loss that the program goes on to change in place, say by reducing it, is not the reference's.
        fetch = [main.loss] if main.loss and len(flow.writers[main.loss]) == 1 else []
        recording.restore(self.recorded.initial_state(), self.scope, self.watch.place)
        compared = ArraySteps(self.rank, self.trained[main].values(), main.merged_steps)
        for number, step in enumerate(steps, 1):
            scale = LossScale(main, self.scope) if main.loss_scaling else None
            paddle.seed(seed_for(batch_label(number, batch)))
            seeds = [dropout.seeds(batch_label(number, batch, at)) for at in range(main.micro_batches)]
            values = self._step(copy, step, fetch, seeds)
            for feed in self.recorded.batches(step)[1]:
                compared.see_batch(feed)
            if fetch:
                compared.see_loss(as_float(values[0]))
            if number % main.merged_steps == 0:
                compared.see_update(
                    self.trained[main].values(),
                    bool(scale and scale.was_skipped()),
                    replica=[batch],
                    is_distributed=True,
                )

    def _find_origin(self, steps: list[RecordedStep]) -> None:
        """A gradient can wait in an accumulator, so the steps since the last update are followed too."""
        origins, followed = Origins(), len(steps) - steps[-1].program.merged_steps
        copies: dict[tuple[ScriptProgram, bool], Copy] = {}
        recording.restore(self.recorded.initial_state(), self.scope, self.watch.place)
        for origins.step, step in enumerate(steps, 1):
            program, is_followed = step.program, origins.step >= followed
            if (program, is_followed) not in copies:
                probes: list[Rewrite] = [FollowOrigins(origins, program.ir, program.name)] * is_followed
                copies[program, is_followed] = program.copy(*probes, first=(_FED,))
            for feed in self.recorded.batches(step)[1] if is_followed else ():
                origins.see_feed(feed, program.name)
            paddle.set_rng_state(step.random_state)
            self._step(copies[program, is_followed], step)
        program = steps[-1].program
        origins.report_first(self.rank, [program.loss or "", *program.update_of])

    def _profile(self, step: RecordedStep) -> None:
        main, on_gpu = self.main, self.rank.task.device == "gpu"
        stopwatch = Stopwatch() if paddle.is_compiled_with_cuda() and not on_gpu else None
        copy = main.copy(*filter(None, [stopwatch]), first=(_FED,))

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
            self.rank.report("profiled", op_seconds=times)
