"""Eager scripts. A step is a cycle that the main optimizer ends."""

import inspect
from typing import Any

import numpy as np
import paddle

from progdiff.ir.job import REFERENCE
from progdiff.ir.program import FORWARD, OPTIMIZE
from progdiff.recording.experiments import ORIGIN
from progdiff.recording.records import Ending, Key, TrainedAlone
from progdiff.worker import hints, patches
from progdiff.worker.compat import core
from progdiff.worker.eager import alone
from progdiff.worker.eager.branches import Branches
from progdiff.worker.eager.cycles import Cycle, Pass
from progdiff.worker.eager.evaluation import Evaluation
from progdiff.worker.eager.growth import Growth, live_bytes
from progdiff.worker.eager.history import History
from progdiff.worker.eager.learners import Learners
from progdiff.worker.eager.listener import Listener
from progdiff.worker.eager.modes import Modes
from progdiff.worker.eager.not_finite import OriginSearch
from progdiff.worker.eager.overrides import Overrides, wrap_unsplit
from progdiff.worker.eager.parameters import Parameters, Progress, values_of
from progdiff.worker.eager.probes import Probes
from progdiff.worker.eager.reads import watch_reads
from progdiff.worker.eager.restored import Restored
from progdiff.worker.eager.samplers import Samplers
from progdiff.worker.eager.stages import OwnStages
from progdiff.worker.eager.state import StateProbes
from progdiff.worker.eager.traces import Traces, mixed_ranks, normalisers, split_in
from progdiff.worker.eager.tracing.collectives import Collectives
from progdiff.worker.eager.tracing.tracer import StepTrace, Tracer
from progdiff.worker.failures import own_work
from progdiff.worker.gpu.process_group import ProcessGroup
from progdiff.worker.one_card.job import JobSteps
from progdiff.worker.one_card.reference import ReferenceSteps
from progdiff.worker.one_card.steps import Steps
from progdiff.worker.ops import tensors
from progdiff.worker.ops.dispatch import Dispatch
from progdiff.worker.ops.group_calls import Exchange
from progdiff.worker.ops.meshes import replicated_data
from progdiff.worker.source_lines import line_of_frame
from progdiff.worker.steps import Learner, Pace, Position
from progdiff.worker.watch import (
    Mode,
    Values,
    Watch,
    as_float,
    checksums_in_pieces,
    current_rate,
    samples_in,
)

#: A model that a rank trains for itself may be a reference. One that needs the others may follow this many steps.
_PATIENCE = 200
#: Under a loss scale that is still too high, this many skipped cycles may come before one that can be recorded.
_MOST_SKIPPED = 20


class EagerMode(Mode):
    name, concludes_late = "eager", True

    def __init__(self, watch: Watch, dispatch: Dispatch) -> None:
        super().__init__(watch)
        self._dispatch, self._parameters = dispatch, Parameters(self.rank.number)
        self._tracer = Tracer(self._dispatch, self._parameters)
        self._probes = Probes(self._tracer, self)
        self._collectives = Collectives(self._tracer, self._on_exchange)
        self._progress, self._traces = Progress(self._parameters), Traces(self.rank)
        self._overrides, self._stages = Overrides(self.rank, self._parameters), OwnStages(self.rank)
        self._state = StateProbes(watch, self._parameters)
        #: None where nothing is trained.
        self.compared: Steps | None = None
        self._search = OriginSearch(self.rank) if self.task.experiment.kind == ORIGIN else None
        self._cycle: Cycle | None = None
        self._evaluation: StepTrace | None = None
        self._position, self._pace = Position(), Pace(self.task.steps)
        self._learners = Learners(self._parameters, self._pace, self.rank.has_peers)
        self._last_loss: float | None = None
        self._tracked: dict[Key, Any] = {}
        self._has_used_training_mode = False
        self._listeners: list[Listener] = []
        self._restored, self._modes = Restored(watch, dispatch, self._parameters), Modes(self._parameters)
        self._samplers, self._trained_count = Samplers(), 0

    def install(self) -> None:
        if self.task.is_alone and self.task.mode == "auto":
            self._alone = alone.AskForPeers(self.rank)
            return
        self._overrides.install()
        self._collectives.install(ProcessGroup if self.task.device == "cpu" else core.ProcessGroup)
        self._tracer.install()
        if self.task.trains and not self._search:
            side = ReferenceSteps if self.task.is_one_card else JobSteps
            self.compared = side(self.rank, self._dispatch, self._parameters, self._probes, self._position)
            self.compared.install()
            if self.task.is_one_card:
                wrap_unsplit(self.compared.run_pipeline)
        self._probes.install()
        self._stages.install()
        for kind in (paddle.optimizer.Optimizer, paddle.optimizer.AdamW):  # AdamW does not call its parent's
            patches.wrap(kind, "__init__", self._make_optimizer)
        self._listen()
        self._tracer.on_trained_op, self.rank.on_standstill = self._on_trained_op, self.at_standstill

    def _listen(self) -> None:
        rank, position, listeners = self.rank, self._position, self._listeners
        if self.compared is None:
            return
        if not self.task.is_one_card or self.task.experiment.evaluates_within:
            listeners.append(Evaluation(rank, self._dispatch, position, self.compared.hand_over_for_evaluation))
        if not self.task.is_one_card:
            listeners += [self._restored, Branches(rank, self._tracer, position), History(rank, self._probes, position)]
            listeners.append(Growth(self.watch, self._dispatch, position))
            self._samplers.install()
        watch_reads(self._dispatch, listeners)

    def steps_done(self) -> int:
        """A step is closed only when the next begins."""
        return self.watch.steps + bool(self._cycle and self._cycle.updated)

    def see_save(self, content: Any) -> None:
        if self.compared:
            if self.watch.mode is self and self.task.equivalence:
                self._restored.see_save(self.steps_done())
            self._state.report_save(content, self.steps_done())

    def _on_trained_op(self) -> None:
        """A model need not be a layer that is called."""
        if self._cycle and self._cycle.updated and self._probes.is_outside_models:
            self.begins_training(None, ())

    def _on_exchange(self, found: Exchange, peer: int | None) -> None:
        if peer is not None and self._probes.is_at_top:
            if self._stages.opens_a_step(self._cycle):
                self._probes.begin_training()
            if not found.given:
                self._stages.see_receive(peer, self._cycle)
        if peer is not None and found.given:
            self._stages.see_send(self._position.passes > 0 and not self._position.is_between_cycles)
        self.watch.collectives += 1
        for listener in self._listeners:
            listener.exchanges(found)
        if self._cycle:
            self._cycle.bytes_exchanged += sum(map(tensors.size_in_bytes, found.given or found.result)) // found.parts
        if self._cycle and self._cycle.updated and found.reduction is not None and found.root is None:
            self._cycle.reduces_afterwards |= any(part._numel() > 1 for part in found.given)
        self.communicates([])

    @property
    def _is_in_charge(self) -> bool:
        return self.watch.mode in (None, self) and not self.watch.is_inside_step

    def _new_trace(self) -> StepTrace | None:
        if self._search:
            return self._search.trace_for(
                self.watch.steps + 1, lambda see: StepTrace(self._dispatch, self._parameters, see)
            )
        is_wanted = not self._learners.all or any(
            found.recorded < 2 and found.cycles < _MOST_SKIPPED for found in self._learners.all
        )
        # Another optimizer's turn shows only at its end, so a model that is new is recorded.
        is_wanted |= self._parameters.has_news()
        trained, self._trained_count = (
            self._trained_count,
            sum(not own.stop_gradient for own in self._tracked_or_frozen()),
        )
        if self._position.cycle > 3 and trained < self._trained_count and len(self._learners.all) == 1:
            is_wanted, self._traces.changed_in = True, self._position.cycle
        return StepTrace(self._dispatch, self._parameters) if is_wanted and self.task.action != "reference" else None

    def _tracked_or_frozen(self) -> list[Any]:
        return self._pace.main.parameters if self._pace.main else []

    def _go_on(self, uses_earlier_result: bool) -> None:
        """A compared step ends only here, as an evaluation may have lent the model other weights."""
        if self._position.is_between_cycles and not uses_earlier_result and self.compared:
            self.compared.end_step(self._last_loss)
        if self._position.trains(uses_earlier_result) and self.compared:
            for listener in self._listeners:
                listener.begins_cycle()
            self.compared.begin_step()

    def begins_training(self, layer: Any, batch: Any) -> None:
        if not self._is_in_charge:
            return
        self._end_evaluation()
        goes_on = bool(self._cycle and self._cycle.updated and self._cycle.goes_on_with(batch))
        if self._cycle and self._cycle.updated:
            self._close()
            if self.task.hollow_kernels and len(self._learners.all) == 1 and self._learners.all[0].is_distributed:
                self._stop_if_enough(self._learners.all[0])  # no peer waits for this rank's third step
        has_run_backward = self._position.passes > 0
        self._go_on(goes_on)
        if (cycle := self._cycle) is None:
            cycle = self._cycle = Cycle(self.watch.now(), self._new_trace(), sampled=self._samplers.take())
            cycle.is_summarised = self.compared is not None and self.compared.report is not None
            self.rank.progress = f"in step {self.watch.steps + 1}"
        elif cycle.step_trace and cycle.optimizer is not None:
            cycle.step_trace.recording.set_phase(FORWARD)
        elif layer is not None and cycle.step_trace and has_run_backward and not cycle.step_trace.end_of_first_pass:
            cycle.step_trace.end_of_first_pass = len(cycle.step_trace.tape.ops)
        self._tracer.switch_to(cycle.step_trace)
        self.rank.report_progress()
        if layer is not None:
            self._has_used_training_mode |= layer.training
            if cycle.step_trace:
                cycle.step_trace.recording.see_batch(batch)
            if not cycle.layers or layer is cycle.layers[0]:
                cycle.samples = (cycle.samples or 0) + (samples_in(tensors.tensors_in(batch)) or 0)
                self._restored.see_batch(batch if self._restored in self._listeners else ())
                cycle.open_passes.append(Pass(line_of_frame(inspect.currentframe())))
            if all(called is not layer for called in cycle.layers):
                cycle.layers.append(layer)
                cycle.in_evaluation_mode += self._modes.in_evaluation_mode(layer)
            for tensor in tensors.tensors_in(batch):
                if tensor.stop_gradient and tensors.has_values(tensor) and tensor.is_dense():
                    cycle.batch = tensors.checksum(tensor, cycle.batch)
            cycle.replicated_data += replicated_data(batch, self.rank.number)

    def begins_evaluation(self, layer: Any, batch: Any) -> None:
        """A teacher or a frozen part is called in the same way, and belongs to the step."""
        if paddle.is_grad_enabled() and not self._has_used_training_mode:
            return self.begins_training(layer, batch)  # `eval()` also serves to train without dropout
        is_trained = any(found is own for own in self._tracked.values() for found in layer.parameters()[:1])
        if not self._is_in_charge or not is_trained or (self._cycle and not self._cycle.updated):
            return None
        self._end_evaluation()
        if self._cycle:
            self._close()
        self.rank.report_progress()
        if not self._traces.has_evaluation and not self._search:
            self._evaluation = StepTrace(self._dispatch, self._parameters)
        self._tracer.switch_to(self._evaluation)
        for listener in self._listeners:
            listener.evaluates(batch)
        return None

    def _end_evaluation(self) -> None:
        if self._evaluation:
            self._traces.write_evaluation(self._evaluation)
        self._evaluation = None

    def has_output(self, output: Any) -> None:
        for listener in self._listeners:
            listener.has_output(output)
        if self._cycle and not self._cycle.updated:
            self._cycle.add_output(output)

    def has_loss(self, loss: float, is_whole: bool) -> None:
        if self._cycle:
            self._cycle.losses = [loss] if is_whole else [*self._cycle.losses, loss]

    def begins_backward(self, losses: Any, divisor: float | None) -> None:
        if self._cycle:
            self._cycle.divisors.append(divisor)
            self._cycle.see_backward(losses)
        if self.compared:
            self.compared.begins_backward()

    def ends_backward(self, is_from_gradient: bool) -> None:
        if is_from_gradient:
            self._stages.see_backward_from_gradient()
        if self.compared:
            self.compared.ends_backward()
        if self._cycle:
            self._position.has_run_backward()
            self._progress.see_gradients(list(self._parameters))

    def communicates(self, parameters: list[Any]) -> None:
        self._learners.see_synchronised(parameters)
        if self._cycle and not self._cycle.updated:
            self._cycle.communicates = True

    def _choose_main(self, learner: Learner) -> None:
        if self._pace.main is not None:
            self._traces.write(self._pace.main, REFERENCE)
            self.watch.restart()
            self._progress = Progress(self._parameters)
        self._tracked = self._parameters.by_key(learner.parameters)
        self.rank.tell(mode=self.name, optimizer=type(learner.optimizer).__name__)
        if self.task.trains:
            self.rank.report_built()

    def _find_own_parallelism(self, first: Cycle) -> None:
        """Paddle marks the parameters of its own stages and split layers, but not those that a script makes."""
        if (stage := self._stages.conclude()) is not None:
            self._parameters.prefix = self._traces.prefix = f"stage{stage}."
            if isinstance(self.compared, JobSteps):
                self.compared.own_stage = stage, self._stages.first_rank
        if first.step_trace:
            self._parameters.split_by_script = split_in(first.step_trace.tape)

    def begins_update(self, optimizer: Any) -> None:
        if not self._is_in_charge:
            return
        if self._cycle is None:
            self._go_on(False)
        cycle = self._cycle = self._cycle or Cycle(self.watch.now(), None)
        if not self._learners.all:
            self._find_own_parallelism(cycle)
            self._parameters.are_names_final = True
        learner, watch = self._learners.of(optimizer, cycle), self.watch
        if self._pace.would_be_main(learner):
            self._choose_main(learner)
        elif learner is self._pace.main or learner.is_distributed:
            tracked = set(map(id, self._tracked.values()))
            late = self._parameters.by_key([own for own in learner.parameters if id(own) not in tracked])
            self._tracked |= late
            if passed_over := self._learners.passed_over(learner, late):
                self.rank.tell(unfrozen_late=passed_over)
        self._pace.updates(learner, watch.steps, cycle.optimizer is None)
        if learner is self._pace.pacing and cycle.optimizer is None:
            if learner.is_distributed or learner.cycles >= self.task.steps + _PATIENCE:
                self._stop_if_enough(learner)
            watch.begin_step(self)
        if cycle.optimizer is None or learner is self._pace.pacing:
            cycle.optimizer, cycle.rate = optimizer, optimizer.get_lr()
            cycle.metrics |= current_rate(optimizer) | {name: as_float(found) for name, found in hints.metrics.items()}
        if self.compared:
            paused = watch.now()
            self._state.before_update(optimizer)
            self.compared.begins_update(optimizer)
            for listener in self._listeners:
                listener.begins_update(optimizer)
            cycle.started += watch.now() - paused

    def _make_optimizer(self, make: Any, optimizer: Any, *arguments: Any, **options: Any) -> None:
        self._learners.see_new_optimizer(optimizer, self.steps_done())
        make(optimizer, *arguments, **options)

    def _stop_if_enough(self, learner: Learner) -> None:
        if self.task.action in ("build", "survey"):
            has_enough = learner.recorded >= 2 or learner.cycles >= _MOST_SKIPPED
        else:
            self.watch.conclude_if_due()
            has_enough = self.watch.is_concluded
        if has_enough:
            self._finish()
            self.watch.stop()

    def ends_update(self, optimizer: Any, scaler: Any) -> None:
        if (cycle := self._cycle) is None or not self._is_in_charge:
            return
        paused = self.watch.now()
        cycle.as_updated = checksums_in_pieces(self.parameters()) if self.task.action == "train" else {}
        learner = self._learners.of(optimizer, cycle)
        self._progress.see_optimizer(optimizer)
        if scaler is not None:
            found = next(vars(scaler)[name] for name in vars(scaler) if name.startswith("_cache_foun"))
            cycle.is_skipped = bool(tensors.read(found).any() if isinstance(found, tensors.Tensor) else found)
            cycle.metrics["loss_scale"] = float(tensors.read(scaler._scale).item())
        if self.compared:
            if report := self.compared.report:
                report.is_distributed |= learner.is_distributed
                report.has_amp = "amp" in self._overrides.seen
            self.compared.ends_update(optimizer, bool(cycle.is_skipped))
        self._position.has_updated()
        for listener in self._listeners:
            listener.ends_update()
        cycle.live_bytes = live_bytes(self.watch)
        cycle.updated = self.watch.now()
        cycle.started += cycle.updated - paused  # a second optimizer may follow, and our work is no part of the step
        if cycle.step_trace:
            cycle.step_trace.recording.set_phase(OPTIMIZE)

    @own_work
    def _close(self) -> None:
        cycle, self._cycle = self._cycle, None
        assert cycle is not None and cycle.updated is not None
        self._tracer.switch_to(None)
        learner = self._learners.of(cycle.optimizer, cycle)
        is_step, self._last_loss = self._pace.ends_cycle(learner), cycle.loss
        if cycle.step_trace and not self._search:
            self.rank.tell(results_used=list(self._collectives.results_used(cycle.step_trace).items()))
            self._traces.write_if_changed(cycle.step_trace, self._position.cycle)
            self.rank.tell(
                mixed_ranks=mixed_ranks(cycle.step_trace.tape), normalisers=normalisers(cycle.step_trace.tape)
            )
            is_next_main = learner.is_distributed and self._pace.would_be_main(learner)
            if self._traces.keep(learner, cycle) and (learner is self._pace.main or not is_next_main):
                self._traces.write(learner, self._learners.name_of(learner))
        if is_step and (self.watch.steps < self.watch.wanted_steps or self.task.action != "train"):
            self._report(cycle)

    def _report(self, cycle: Cycle) -> None:
        self._progress.updates += not cycle.is_skipped
        self._progress.largest_rate = max(self._progress.largest_rate, cycle.rate or 0)
        seconds = None if self.rank.emulated else (cycle.updated or 0) - cycle.started
        if self.task.action == "train":
            step, self.watch.turns_per_step = cycle.as_step(seconds), max(len(cycle.divisors), 1)
            step.live_bytes = cycle.live_bytes
            self.watch.end_step(step)
        if self._search and cycle.step_trace and self.watch.steps == self.task.steps:
            self._search.report(cycle.step_trace, list(self._tracked.values()))

    def _finish(self) -> None:
        self._tracer.switch_to(None)
        if self._pace.main:  # a long wait may have put a partial trace in its place
            self._traces.write(self._pace.main, "")
        self._overrides.report()
        if self.task.action == "build":
            self.rank.record(Ending(self.watch.peak_memory()))
        for learner in filter(self._pace.is_reference, self._learners.all):
            checksums = [tensors.checksum(found) for found in learner.parameters if not found.stop_gradient]
            self.rank.record(TrainedAlone(learner.line, checksums))
        self.watch.built(self.name)

    def parameters(self) -> Values:
        return {} if self.task.hollow_kernels else values_of(self._tracked)

    def parts_drawn_at_random(self, values: Values) -> list[Key]:
        split = {key: read for key, read in values.items() if self._parameters.known(self._tracked[key]).distributed}
        return [key for key, read in split.items() if any(piece.size and np.ptp(piece) for piece in read())]

    def why_unmoved(self, key: Key) -> tuple[int, str] | None:
        return self._progress.why_unmoved(self._tracked[key], "sharding" in self._overrides.seen)

    def _close_last(self) -> None:
        with self._dispatch.hidden():
            self._end_evaluation()
            if self._cycle and self._cycle.updated:
                self._close()
            if self.compared and self._position.is_between_cycles:
                self.compared.end_step(self._last_loss, is_last=True)
            for listener in self._listeners:
                listener.ends()

    def at_standstill(self) -> None:
        cycle, main = self._cycle, self._pace.main
        for listener in self._listeners:
            listener.stands_still()
        if cycle is None or cycle.step_trace is None:
            return
        if main and not main.is_distributed and cycle.layers:
            trained = {id(found) for found in main.parameters}
            if not any(id(found) in trained for layer in cycle.layers for found in layer.parameters()):
                self._traces.write(main, REFERENCE)  # this is the first step of the model that matters
                main = None
        if not (main and main.traces):
            self._traces.write_partial(cycle.step_trace)

    def at_script_error(self) -> None:
        if self.task.is_alone and self.task.mode == "auto":
            self._alone.at_script_error()
            return
        self._overrides.report()
        self._close_last()
        self.at_standstill()

    def at_script_end(self) -> None:
        self._close_last()
        if self._pace.main is not None:
            with self._dispatch.hidden():
                self._finish()
        else:
            self.at_standstill()
