"""Follows the compared steps of an eager script, in a job and on one card alike, and summarises what they compute."""

import sys
import zlib
from functools import partial
from typing import Any

import paddle
from paddle.distributed import fleet

from progdiff.ir.values import FORWARD, LOSS, added
from progdiff.recording.compared import (  # fmt: skip
    AFTER_BACKWARD,
    DRAWN,
    INPUT,
    MADE,
    TARGET,
    Compared,
    Rates,
    Row,
    Tensor,
)
from progdiff.recording.records import AVERAGE
from progdiff.worker.eager.parameters import Parameters
from progdiff.worker.eager.probes import Probes
from progdiff.worker.failures import own_work
from progdiff.worker.one_card import settings
from progdiff.worker.one_card.cuts import Cuts
from progdiff.worker.one_card.data import DataFlow, is_summable
from progdiff.worker.one_card.generators import Generators
from progdiff.worker.one_card.held import Held, loss_row
from progdiff.worker.one_card.holdings import Holdings
from progdiff.worker.one_card.numbers import OpsSeen
from progdiff.worker.one_card.op_watch import OpWatch
from progdiff.worker.one_card.sources import Sources, switch_dropout_off
from progdiff.worker.one_card.summaries import summarise_output
from progdiff.worker.one_card.tape import digest_of
from progdiff.worker.one_card.writes import Writes
from progdiff.worker.ops import tensors
from progdiff.worker.ops.dispatch import Dispatch, Entry
from progdiff.worker.ops.tensors import tensors_in
from progdiff.worker.patches import with_subclasses, wrap
from progdiff.worker.rank import Rank
from progdiff.worker.source_lines import line_of_frame
from progdiff.worker.steps import Position, Stage


class Steps:
    def __init__(self, rank: Rank, dispatch: Dispatch, parameters: Parameters, probes: Probes, position: Position):
        self.rank, self.dispatch, self.parameters, self.probes, self.position = (
            rank,
            dispatch,
            parameters,
            probes,
            position,
        )
        self.holdings, self.data, self.cuts = Holdings(parameters, rank.number), DataFlow(self), Cuts()
        self.sources = Sources(self._take, lambda: self.is_watching, position)
        #: None unless the step that is under way is compared.
        self.report: Compared | None = None
        #: Whether the coming step may be, so that its data is needed.
        self.wants_data = True
        self.ops, self._outputs = OpsSeen(self.exchange_numbers), dict[str, Row]()
        self._rates = Rates(0, [])
        self.is_evaluating, self._op_watch = False, OpWatch(self)
        #: The names under which they were met. One that an op reads before its layer is called is met twice.
        self._met: tensors.ByTensor[str] = tensors.ByTensor()
        self._of_layers: tensors.ByTensor[bool] = tensors.ByTensor()
        self._as_updated: dict[str, str] = {}
        self._gradients_seen: set[str] = set()

    # What a job and one card do differently

    def takes(self, step: int) -> bool:
        """Whether this step is compared."""
        raise NotImplementedError

    def start_from(self, step: int, state: list[Held]) -> None:
        raise NotImplementedError

    def see_gradient(self, step: int, gradient: Held) -> list[Row]:
        raise NotImplementedError

    def exchange_data(self, step: int, kind: str, key: str, values: Any) -> Any:
        raise NotImplementedError

    def are_samples(self, step: int, key: str) -> bool:
        return False

    def makes_its_own(self, step: int, role: str) -> bool:
        return False

    def exchange_numbers(self, place: str, call: int, numbers: list[float]) -> list[float]:
        raise NotImplementedError

    def finish(self, report: Compared, state: list[Held]) -> None:
        """Add the rows of the state, and record the step."""
        raise NotImplementedError

    def hand_over_for_evaluation(self) -> int:
        """It returns a checksum of the buffers."""
        state = self.holdings.weights(list(self.parameters)) + self.holdings.buffers()
        self.start_evaluation_from(state)
        kept = (held for held in state if not held.is_trained and held.is_saved and not held.place.part)
        return zlib.crc32("".join(digest_of(held.read) for held in kept).encode())

    def start_evaluation_from(self, state: list[Held]) -> None:
        raise NotImplementedError

    def see_layer(self, layer: Any, inputs: Any, line: str | None) -> None:
        """It has been called."""

    def see_op(self, entry: Entry, given: list[Any]) -> None:
        """It is about to be called."""

    # The turns of a step

    def install(self) -> None:
        self.sources.install()
        self.generators = Generators()
        if self.rank.task.experiment.without_dropout:
            switch_dropout_off()
        if self.rank.task.experiment.full_precision:
            settings.switch_tf32_off()
        self.watch_data(True)
        wrap(paddle.nn.Layer, "__call__", self._call_layer)
        for pipeline in with_subclasses(fleet.meta_parallel.pipeline_parallel.MetaParallelBase):
            for name in {"train_batch", "forward_backward_pipeline"} & vars(pipeline).keys():
                wrap(pipeline, name, self.run_pipeline)
        wrap(paddle.nn.Layer, "create_parameter", self._create_parameter)
        wrap(paddle.optimizer.Optimizer, "_apply_optimize", self._apply)
        self._op_watch.install()

    def watch_data(self, is_wanted: bool) -> None:
        self.wants_data = is_wanted
        self._op_watch.switch(is_wanted or self.report is not None)

    @property
    def is_watching(self) -> bool:
        is_wanted = self.wants_data if self.position.is_between_cycles else self.report is not None
        return is_wanted and self.dispatch.is_visible and not self.probes.is_in_backward and not self.is_evaluating

    @own_work
    def begin_step(self, has_own_state: bool = False) -> None:
        """A program keeps its state in a scope, and hands that over by itself."""
        step = self.position.cycle
        self._rates = Rates(step, [])
        if self.takes(step):
            self.report = Compared(step, precision=settings.precision_of_float32(self.rank))
            self.ops, self._outputs, self._gradients_seen = OpsSeen(self.exchange_numbers), {}, set()
            self.writes = Writes(self.parameters, self.report)
            for parameter in self.parameters:
                self._met[parameter] = self.parameters.known(parameter).name
            self.start_from(step, [] if has_own_state else self.holdings.state())
        else:
            self.data.end_step(step)

    def ends_backward(self) -> None:
        """All gradients of one pass are there."""
        if self.report:
            self.writes.ends_backward()

    def begins_backward(self) -> None:
        self.ops.lead_to(LOSS)
        self.cuts.end_pass()
        if self.report:
            with self.dispatch.hidden():
                self.writes.begins_backward()

    def see_rate(self, optimizer: Any) -> None:
        self._rates.rates.append(settings.scheduled_rate(optimizer))

    @own_work
    def begins_update(self, optimizer: Any) -> None:
        if all(known is not optimizer for known in self.holdings.optimizers):
            self.holdings.optimizers.append(optimizer)
        self.see_rate(optimizer)
        if report := self.report:
            self.ops.lead_to(AFTER_BACKWARD)
            self._watch_clipping(optimizer)
            report.settings |= settings.settings_of(optimizer, self.parameters)
            report.generators = report.generators or self.generators.states()

    @own_work
    def ends_update(self, optimizer: Any, is_skipped: bool) -> None:
        self._rates.is_skipped |= is_skipped
        if self.report:
            self.report.is_skipped |= is_skipped
            self.report.passes = self.position.passes
            self._as_updated = {
                held.name: digest_of(held.read) for held in self.holdings.weights(list(self.parameters))
            }

    @own_work
    def end_step(self, loss: float | None, is_last: bool = False, state: list[Held] | None = None) -> None:
        """Just before the next begins. What the script has written after its last step is no part of that."""
        if self._rates.rates:
            self.rank.record(self._rates)
        report, self.report, self._rates = self.report, None, Rates(0, [])
        if report is None:
            return
        state = self.holdings.state() if state is None else state
        if is_last:
            unchanged = {
                own.name for own in state if not own.slot and self._as_updated.get(own.name) == digest_of(own.read)
            }
            state = [held for held in state if held.name in unchanged]
        written = self.writes.lines()
        for held in state:
            held.line = written.get(held.name, held.line)
        for weight, tensor, line in self.writes.origins.averages.values():
            if average := self.holdings.of(weight, tensor, False, AVERAGE):
                average.line = line
                state.append(average)
        report.read_state = {
            name: line
            for name, line in report.read_state.items()
            if any(held.name == name and held.is_saved for held in state)
        }
        data = self.data.end_step(report.step)
        report.data, report.ops, report.cuts = list(data.rows.values()), list(self.ops.ops.values()), self.cuts.found()
        report.entry_checksum, report.source_checksum = data.entry_checksum, data.source_checksum
        report.rows[:0] = [*self._outputs.values(), *([] if loss is None else [loss_row(loss)])]
        self.finish(report, state)

    # Parameters and gradients

    def _create_parameter(self, create: Any, *arguments: Any, **options: Any) -> Any:
        """It is met when its layer is first called, and not when the script loads or converts it."""
        if (parameter := create(*arguments, **options)) is not None:
            self._of_layers[parameter] = True
        return parameter

    @own_work
    def _meet_new_parameters(self) -> None:
        new = [own for own in self.parameters if self._met.get(own) != self.parameters.known(own).name]
        for parameter in new:
            self._met[parameter] = self.parameters.known(parameter).name
        with self.dispatch.hidden():
            if new:
                if self.report:
                    self.writes.meet()
                self.start_from(self.position.cycle_of_data, self.holdings.weights(new) + self.holdings.buffers())

    def _apply(self, apply: Any, optimizer: Any, *arguments: Any, **options: Any) -> Any:
        self._see_gradients(options["params_grads"] if "params_grads" in options else arguments[2])
        return apply(optimizer, *arguments, **options)

    def _clip(self, clip: Any, pairs: Any) -> Any:
        self._see_gradients(pairs)
        return clip(pairs)

    @own_work
    def _see_gradients(self, pairs: Any) -> None:
        """As the optimizer first gets them: synchronised, and not yet clipped, which would spread a fault to all."""
        with self.dispatch.hidden():
            for gradient in filter(None, self.holdings.gradients(pairs) if self.report else ()):
                if self.report and gradient.name not in self._gradients_seen:
                    self._gradients_seen.add(gradient.name)
                    self.report.rows += self.see_gradient(self.report.step, gradient)

    def _watch_clipping(self, optimizer: Any) -> None:
        """Sharding calls the clip by itself, before it hands the gradients on."""
        clip = getattr(optimizer, "_grad_clip", None)
        if clip is not None and hasattr(clip, "_dygraph_clip") and "_dygraph_clip" not in vars(clip):
            clip._dygraph_clip = partial(self._clip, clip._dygraph_clip)

    # Layers

    def _enter(self, place: str | None, role: str, batch: Any) -> Any:
        self.ops.lead_to(AFTER_BACKWARD if role == INPUT and self.position.passes else LOSS)
        with self.dispatch.hidden():
            return self.data.enter(self.position.cycle, place, role, batch)

    def run_pipeline(self, run: Any, pipeline: Any, data: Any = None, *arguments: Any, **options: Any) -> Any:
        if self.probes.is_at_top and self.parameters.add_layer(pipeline):  # on one card, no probe has seen it
            self.probes.begin_training()
        if self.report and self.is_watching and (self.probes.is_in_outermost_call or self.probes.is_at_top):
            self._meet_new_parameters()
            if isinstance(data, (list, tuple)) and len(data) == 2:
                stage, stages = getattr(pipeline, "stage_id", 0), getattr(pipeline, "num_stages", 1)
                inputs, labels = data  # only the first stage reads the one, and only the last the other
                inputs = self._enter("the pipeline's start", INPUT, inputs) if stage == 0 else inputs
                labels = self._enter("the pipeline's end", TARGET, labels) if stage == stages - 1 else labels
                data = [inputs, labels] if isinstance(data, list) else (inputs, labels)
        return run(pipeline, data, *arguments, **options)

    def _evaluate(self, call: Any, layer: Any, /, *inputs: Any, **options: Any) -> Any:
        """That is no part of the step, and one rank may do it alone. What a teacher gives is then data."""
        self._meet_new_parameters()
        self.is_evaluating = True
        try:
            return call(layer, *inputs, **options)
        finally:
            self.is_evaluating = False

    def _call_layer(self, call: Any, layer: Any, /, *inputs: Any, **options: Any) -> Any:
        if not self.is_watching or self.sources.is_open:
            return call(layer, *inputs, **options)
        is_outermost = self.probes.is_in_outermost_call
        is_model = self.parameters.add_layer(layer) and is_outermost
        if is_model and (self.position.is_between_cycles or not (paddle.is_grad_enabled() or layer.training)):
            return self._evaluate(call, layer, *inputs, **options)
        if not self.report or self.position.is_between_cycles:
            return call(layer, *inputs, **options)
        path, lines = self.parameters.paths.of(layer) or "", self.holdings.lines
        if is_outermost or path not in lines:
            lines[path] = line_of_frame(sys._getframe())
        if is_model or (self.parameters.add_layer(layer) and path not in self._outputs and not layer._sub_layers):
            self._meet_if_new(layer)
        if is_model:
            self.report.model_calls += 1
            inputs, options = self._enter(lines[path], INPUT, (inputs, options))
        elif is_outermost and not all(map(self.data.is_data, tensors_in([inputs, options]))):
            inputs, options = self._enter(lines[path], TARGET, (inputs, options))
        result = call(layer, *inputs, **options)
        if is_model:
            self.data.see_results([result])
        self._see_output(self.report, layer, path, inputs, result)
        return result

    def _meet_if_new(self, layer: Any) -> None:
        own = layer.parameters()
        if any(self._met.get(found) != self.parameters.known(found).name for found in own if found in self.parameters):
            self._meet_new_parameters()

    @own_work
    def _see_output(self, report: Compared, layer: Any, path: str, inputs: Any, result: Any) -> None:
        line = self.holdings.lines[path]
        with self.dispatch.hidden():
            self.see_layer(layer, inputs, line)
            if isinstance(layer, paddle.nn.SyncBatchNorm) and layer.training:
                report.shared_statistics_at = report.shared_statistics_at or line or path
            for output in tensors_in([result])[:1]:
                if path and is_summable(output) and output.ndim and not output.is_complex():
                    self.ops.lead_to(path)
                    self.cuts.see_output(path, layer, output) if not output.is_dist() else None
                    values = tensors.peek(output)
                    earlier = [self._outputs[path].summary] if path in self._outputs else []
                    row = self._outputs[path] = Row.of(
                        Tensor(FORWARD, path), added([*earlier, summarise_output(values)])
                    )
                    row.line, row.width = line, values.shape[-1]

    # Data and parameters that ops meet

    def _take(self, kind: str, place: str, is_drawn: bool, tensor: Any) -> Any:
        with self.dispatch.hidden():
            return self.data.take(self.position.cycle_of_data, kind, place, DRAWN if is_drawn else MADE, tensor)

    def see_loose(self, given: list[Any]) -> None:
        """A model need not be a layer that is called."""
        self.parameters.add_loose([tensor for tensor in given if not self._of_layers.get(tensor)])
        if trained := [tensor for tensor in given if tensor in self.parameters]:
            if self.position.stage is Stage.UPDATED:
                self.probes.begin_training()
            if not all(map(self._met.get, trained)):
                self._meet_new_parameters()
