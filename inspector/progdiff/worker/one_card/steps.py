"""Follows the first steps of an eager script, in a job and on one card alike, and summarises what they compute."""

import sys
from collections.abc import Iterator
from functools import partial
from itertools import count
from typing import Any

import numpy as np
import paddle
from paddle.distributed import fleet

from progdiff.ir import values
from progdiff.ir.catalogue import spec_of
from progdiff.ir.kinds import Kind
from progdiff.protocol.task import COMPARED_UPDATES, work_folder
from progdiff.worker.eager.parameters import Parameters, stored
from progdiff.worker.eager.probes import Probes
from progdiff.worker.eager.tracing.collectives import with_subclasses
from progdiff.worker.failures import own_work
from progdiff.worker.one_card import groups
from progdiff.worker.one_card.batches import ENTRY, Batches
from progdiff.worker.one_card.sources import Sources, switch_dropout_off
from progdiff.worker.one_card.summaries import Row, StepSummaries, pieces_of_array, summarise
from progdiff.worker.ops import tensors
from progdiff.worker.ops.dispatch import Arguments, Dispatch, Entry, Options
from progdiff.worker.ops.tensors import has_values, mapped, tensors_in
from progdiff.worker.rank import Rank
from progdiff.worker.source_lines import line_of_frame
from progdiff.worker.workarounds import wrap

#: Under a loss scale that is still too high, this many steps may pass before enough updates have.
_MOST_STEPS = 16


def _is_summable(tensor: Any) -> bool:
    """The parts of a partial tensor add up value by value, and so their summaries do not."""
    return has_values(tensor) and not (tensor.is_dist() and any(place.is_partial() for place in tensor.placements))


def is_data(tensor: Any) -> bool:
    return bool(tensor.stop_gradient) and not tensor.persistable


class Steps:
    def __init__(self, rank: Rank, dispatch: Dispatch, parameters: Parameters, probes: Probes, batches: Batches):
        self.rank, self.dispatch, self.parameters, self.probes = rank, dispatch, parameters, probes
        self.batches, self.summaries = batches, StepSummaries()
        self.sources = Sources(self._take, lambda: self.is_in_forward)
        #: How many updates of another model, such as the script's own reference, are still to pass.
        self._to_pass = rank.task.extra.get("other_updates", 0)
        self.is_on, self._is_evaluating = not self._to_pass, False
        self._updates = 0
        self._first_optimizer: Any = None
        #: The names under which they were met. One that an op reads before its layer is called is met twice.
        self._started: tensors.ByTensor[str] = tensors.ByTensor()
        self._not_summarised: list[Any] = []
        self._of_layers: tensors.ByTensor[bool] = tensors.ByTensor()
        self._lines: dict[str, str | None] = {}
        self._before = work_folder(rank.task.folder) / f"before.{rank.number}"
        #: Where each parameter's values before the update lie in that file, and how many there are.
        self._kept: list[tuple[Any, int, int]] = []
        self._details: dict[str, Any] = {}
        #: Of the step's entries.
        self.checksum: int | None = None

    def install(self) -> None:
        self.sources.install()
        if self.rank.task.extra.get("without_dropout"):
            switch_dropout_off()
        self.dispatch.inspect = self._inspect
        wrap(paddle.nn.Layer, "__call__", self._call_layer)
        for pipeline in with_subclasses(fleet.meta_parallel.pipeline_parallel.MetaParallelBase):
            for name in {"train_batch", "forward_backward_pipeline"} & vars(pipeline).keys():
                wrap(pipeline, name, self.run_pipeline)
        wrap(paddle.nn.Layer, "create_parameter", self._create_parameter)
        wrap(paddle.optimizer.Optimizer, "_apply_optimize", self._apply)

    def _create_parameter(self, create: Any, *arguments: Any, **options: Any) -> Any:
        """It is met when its layer is first called, and not when the script loads or converts it."""
        if (parameter := create(*arguments, **options)) is not None:
            self._of_layers[parameter] = True
        return parameter

    @property
    def is_in_forward(self) -> bool:
        return self.is_on and self.dispatch.is_visible and not self.probes.is_in_backward and not self._is_evaluating

    def ends_backward(self) -> None:
        """All gradients of one pass are there."""

    def at_script_error(self) -> None:
        """The script has raised."""

    def note(self, **details: Any) -> None:
        self._details |= details

    def start_from(self, parameters: list[Any]) -> None:
        """These are about to be used for the first time."""
        raise NotImplementedError

    def see_layer(self, layer: Any, inputs: Any, line: str | None) -> None:
        """It has been called."""

    def see_op(self, entry: Entry, arguments: Arguments, options: Options) -> None:
        """It is about to be called."""

    def _take(self, kind: str, place: str, tensor: Any) -> Any:
        with self.dispatch.hidden():
            return self.batches.take(kind, place, tensor)

    def _summary(self, tensor: Any) -> values.Summary:
        return summarise(tensors.pieces(tensor))

    def _row(self, phase: str, parameter: Any, holder: Any, summary: values.Summary) -> Row:
        """`holder` is the parameter, or sharding's slice of it."""
        known = self.parameters.known(parameter)
        line, part = self._lines.get(values.layer_of(phase, known.name)), self.parameters.part(parameter) or ""
        if holder is parameter:
            return Row(phase, known.name, summary, part, line=line)
        summary = summary._replace(elements=known.elements or 0)
        return Row(phase, known.name, summary, part, groups.shard_of(self.rank.number), line)

    @own_work
    def _meet_new_parameters(self) -> None:
        known = self.parameters.known
        new = [parameter for parameter in self.parameters if self._started.get(parameter) != known(parameter).name]
        with self.dispatch.hidden():
            self.start_from(new)
        self._not_summarised += [parameter for parameter in new if not self._started.get(parameter)]
        for parameter in new:
            self._started[parameter] = known(parameter).name

    def _summarise_weights(self) -> None:
        """Just before their first update, so that whatever the script has done to them since they were met shows."""
        for parameter in self.parameters:
            if not self._started.get(parameter) and has_values(tensors.gradient_of(parameter)):
                name = self.parameters.known(parameter).name
                self.rank.tell(not_comparable=f"{name} is used without its layer being called, and was seen too late")
        for parameter in self._not_summarised:
            if has_values(held := stored(parameter)):
                self.summaries.add(self._row(values.WEIGHTS, parameter, held, self._summary(held)))
        self._not_summarised = []

    def enter(self, place: str, name: str, tensor: Any, is_replayed: bool = True) -> Any:
        if not is_data(tensor) or not _is_summable(tensor):
            return tensor
        tensor = self._take(ENTRY, place, tensor) if is_replayed else tensor
        with self.dispatch.hidden():
            if tensor.ndim:
                self.summaries.add(Row(values.BATCH, name, self._summary(tensor)))
                self.checksum = tensors.checksum(tensor, self.checksum or 0)
        return tensor

    def _enter_model(self, line: str | None, batch: Any) -> Any:
        self._meet_new_parameters()
        numbers = count(1)

        def enter(tensor: Any) -> Any:
            name = f"input {next(numbers)}" + (f" at {line}" if line else "")
            return self.enter(name, name, tensor)

        return mapped(enter, batch)

    def run_pipeline(self, run: Any, pipeline: Any, data: Any = None, *arguments: Any, **options: Any) -> Any:
        if self.is_on and self.probes.is_at_top and self.parameters.add_layer(pipeline):
            self._meet_new_parameters()
            if isinstance(data, (list, tuple)) and len(data) == 2:
                stage, stages = getattr(pipeline, "stage_id", 0), getattr(pipeline, "num_stages", 1)
                inputs, labels = data  # only the first stage reads the one, and only the last the other
                inputs = self._enter_model("the pipeline's start", inputs) if stage == 0 else inputs
                labels = self._enter_model("the pipeline's end", labels) if stage == stages - 1 else labels
                data = [inputs, labels] if isinstance(data, list) else (inputs, labels)
        return run(pipeline, data, *arguments, **options)

    def _call_layer(self, call: Any, layer: Any, /, *inputs: Any, **options: Any) -> Any:
        if not self.is_in_forward or self.sources.is_open:
            return call(layer, *inputs, **options)
        is_model = self.parameters.add_layer(layer) and self.probes.is_at_top
        if is_model and not paddle.is_grad_enabled() and not layer.training:
            self._meet_new_parameters()
            self._is_evaluating = True  # that is no part of the step, and one rank may do it alone
            try:
                return call(layer, *inputs, **options)
            finally:
                self._is_evaluating = False
        path = self.parameters.paths.of(layer) or ""
        if is_model or path not in self._lines:
            self._lines[path] = line_of_frame(sys._getframe())
        if is_model:
            self.note(model_calls=self._details.get("model_calls", 0) + 1)
            inputs, options = self._enter_model(self._lines[path], (inputs, options))
        result = call(layer, *inputs, **options)
        self._see_output(layer, path, inputs, result)
        return result

    @own_work
    def _see_output(self, layer: Any, path: str, inputs: Any, result: Any) -> None:
        with self.dispatch.hidden():
            self.see_layer(layer, inputs, self._lines[path])
            if isinstance(layer, paddle.nn.SyncBatchNorm):
                self.note(has_shared_statistics=layer.training)
            elif isinstance(layer, paddle.nn.layer.norm._BatchNormBase) and layer.training:
                self.note(has_batch_statistics=True)
            for output in tensors_in(result)[:1]:
                if path and _is_summable(output) and output.ndim:
                    self.summaries.add(Row(values.FORWARD, path, self._summary(output), line=self._lines[path]))

    def _inspect(self, entry: Entry, arguments: Arguments, options: Options) -> tuple[Arguments, Options]:
        if not self.is_in_forward or self.sources.is_open:
            return arguments, options
        self.see_op(entry, arguments, options)
        spec = spec_of(entry.op)
        if not self.probes.is_outside_models:
            if spec.kind in (Kind.RANDOM, Kind.DROPOUT) or "flash" in entry.op:
                self._see_draw(entry, arguments, options)
            return arguments, options
        given = tensors_in([arguments, options])
        if not paddle.is_grad_enabled() or all(tensor.stop_gradient for tensor in given) or entry.op.endswith("_"):
            return arguments, options
        self.parameters.add_loose([tensor for tensor in given if not self._of_layers.get(tensor)])
        if any(tensor in self.parameters and not self._started.get(tensor) for tensor in given):
            self._meet_new_parameters()
        name = f"data for {entry.op} at {line_of_frame(sys._getframe())}"
        sizes = self._details.setdefault("sizes", {})
        sizes[name] = sizes.get(name, 0) + max(int(np.prod(tensor.shape)) for tensor in given)
        entered: tuple[Arguments, Options] = mapped(partial(self.enter, name, name), (arguments, options))
        return entered

    def _see_draw(self, entry: Entry, arguments: Arguments, options: Options) -> None:
        attrs = entry.describe(entry.op, arguments, options).attrs
        if spec_of(entry.op).kind is Kind.RANDOM:
            self.note(draws_at=line_of_frame(sys._getframe()) or "?")
        elif not attrs.get("is_test") and (attrs.get("p") or attrs.get("dropout") or attrs.get("dropout_prob")):
            self.note(has_dropout=line_of_frame(sys._getframe()) or entry.op)

    def _apply(self, apply: Any, optimizer: Any, *arguments: Any, **options: Any) -> Any:
        self._see_gradients(options["params_grads"] if "params_grads" in options else arguments[2])
        return apply(optimizer, *arguments, **options)

    def _clip(self, clip: Any, pairs: Any) -> Any:
        self._see_gradients(pairs)
        return clip(pairs)

    @own_work
    def _see_gradients(self, pairs: Any) -> None:
        """As the optimizer first gets them: synchronised, and not yet clipped, which would spread a fault to all."""
        if not self.is_on:
            return
        with self.dispatch.hidden():
            for holder, gradient in pairs["params"] if isinstance(pairs, dict) else pairs:
                parameter = self.parameters.whole_of(holder)
                is_new = parameter in self.parameters and not self.summaries.has(
                    values.BACKWARD, self.parameters.known(parameter).name
                )
                if not is_new or not _is_summable(gradient) or gradient.is_selected_rows():
                    continue
                if not gradient.is_dist() or gradient.placements == parameter.placements:
                    self.summaries.add(self._row(values.BACKWARD, parameter, holder, self._summary(gradient)))

    def _watch_clipping(self, optimizer: Any) -> None:
        """Sharding calls the clip by itself, before it hands the gradients on."""
        clip = getattr(optimizer, "_grad_clip", None)
        if clip is not None and hasattr(clip, "_dygraph_clip") and "_dygraph_clip" not in vars(clip):
            clip._dygraph_clip = partial(self._clip, clip._dygraph_clip)

    @own_work
    def begins_update(self, optimizer: Any) -> None:
        if not self.is_on:
            return
        self._first_optimizer = self._first_optimizer or optimizer
        self._summarise_weights()
        self._watch_clipping(optimizer)
        if optimizer is self._first_optimizer:
            self.note(rate=optimizer.get_lr())
        self._kept = []
        with self._before.open("wb") as file:  # on disk, since a copy of the model may not fit in memory
            for parameter in self.parameters:
                if not parameter.stop_gradient and has_values(held := stored(parameter)):
                    start = file.tell()
                    size = sum(file.write(piece.astype("float32", copy=False)) for piece in tensors.pieces(held))
                    self._kept.append((parameter, start, size // 4))

    def _changes(self, held: Any, start: int) -> Iterator[Any]:
        with self._before.open("rb") as file:
            file.seek(start)
            for piece in tensors.pieces(held):
                yield piece - np.frombuffer(file.read(4 * piece.size), "float32")

    @own_work
    def ends_update(self, optimizer: Any, is_skipped: bool, loss: float | None) -> None:
        if self._to_pass:
            self._to_pass -= 1
            self.is_on = not self._to_pass
            for parameter in self.parameters:
                if self.is_on and has_values(tensors.gradient_of(parameter)):  # it is the other model's
                    self._started[parameter] = self.parameters.known(parameter).name
                    self._not_summarised.append(parameter)
            return
        if not self.is_on:
            return
        for parameter, start, size in self._kept:
            if has_values(held := stored(parameter)) and tensors.local(held)._numel() == size:
                self.summaries.add(self._row(values.UPDATE, parameter, held, summarise(self._changes(held, start))))
        self._before.unlink()
        if optimizer is self._first_optimizer:
            self.end_step(is_skipped, loss)

    def end_step(self, is_skipped: bool, loss: float | None) -> None:
        if loss is not None:
            self.summaries.add(Row(values.FORWARD, values.LOSS, summarise(pieces_of_array(np.array([loss])))))
        details = self._details | groups.standing() | {"checksum": self.checksum, "skipped": is_skipped}
        self.summaries.report(self.rank, self.batches.step, **details)
        self.batches.end_step()
        self._details, self.checksum = {}, None
        self._updates += not is_skipped
        if self._updates >= COMPARED_UPDATES or self.batches.step > _MOST_STEPS:
            self.is_on, self.dispatch.inspect = False, None
