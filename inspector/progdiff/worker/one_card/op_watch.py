"""Looks at each op of a compared step: for data that enters there, state that it writes, and what it draws."""

import sys
from typing import TYPE_CHECKING, Any

import numpy as np
import paddle

from progdiff.ir.catalogue import spec_of
from progdiff.ir.kinds import Kind
from progdiff.recording.compared import ATTRIBUTE, TARGET, Compared
from progdiff.worker.failures import own_work
from progdiff.worker.one_card.batches import ENTRY
from progdiff.worker.ops import tensors
from progdiff.worker.ops.dispatch import Arguments, Entry, Options
from progdiff.worker.ops.tensors import mapped, tensors_in
from progdiff.worker.patches import wrap
from progdiff.worker.source_lines import line_of_frame
from progdiff.worker.steps import Stage

if TYPE_CHECKING:
    from progdiff.worker.one_card.steps import Steps


class OpWatch:
    def __init__(self, steps: "Steps") -> None:
        self._steps, self._dispatch, self._probes = steps, steps.dispatch, steps.probes
        #: Of the op that is under way.
        self._line = "?"

    def install(self) -> None:
        wrap(tensors.Tensor, "detach", self._detach)
        wrap(tensors.Tensor, "set_value", self._set_value)

    def switch(self, is_on: bool) -> None:
        self._dispatch.inspect = self._inspect if is_on else None
        if is_on:
            self._dispatch.observers[self] = self._observe
        else:
            self._dispatch.observers.pop(self, None)

    def _detach(self, detach: Any, tensor: Any) -> Any:
        result = detach(tensor)
        if self._dispatch.inspect and self._dispatch.is_visible and not self._steps.data.is_data(tensor):
            self._steps.data.see_results(result)
        return result

    def _set_value(self, assign: Any, tensor: Any, *arguments: Any, **options: Any) -> Any:
        if self._steps.report and self._dispatch.is_visible:
            self._steps.writes.origins.see_assignment(tensor, line_of_frame(sys._getframe()) or "?")
        return assign(tensor, *arguments, **options)

    def _inspect(self, entry: Entry, arguments: Arguments, options: Options) -> tuple[Arguments, Options]:
        steps, probes = self._steps, self._probes
        may_write = steps.report and not (probes.is_in_backward or probes.is_updating or steps.is_evaluating)
        may_take_data = steps.is_watching and not (steps.sources.is_open or probes.is_updating)
        if not (may_write or may_take_data):
            return arguments, options
        given, is_outside = tensors_in([arguments, options]), probes.is_outside_models
        is_differentiated = paddle.is_grad_enabled() and not all(tensor.stop_gradient for tensor in given)
        if may_write:
            self._line = line_of_frame(sys._getframe()) or "?"
            with self._dispatch.hidden():
                steps.writes.before_op(entry.op, given, self._line, is_differentiated)
        if not may_take_data:
            return arguments, options
        if is_differentiated and is_outside and not entry.op.endswith("_"):
            steps.see_loose(given)
        if not (report := steps.report) or steps.position.is_between_cycles:
            return arguments, options
        steps.see_op(entry, given)
        line = self._line if may_write else line_of_frame(sys._getframe()) or "?"
        arguments = steps.ops.see(entry.op, line, arguments, is_differentiated)
        if not is_outside:
            self._see_draws_and_statistics(report, entry, arguments, options, line)
        elif not is_differentiated or entry.op.endswith("_") or steps.position.stage is not Stage.FORWARD:
            return arguments, options
        name = f"data for {entry.op} at {line}"
        if is_outside:
            report.sizes[name] = report.sizes.get(name, 0) + max(int(np.prod(tensor.shape)) for tensor in given)
        is_entry = steps.data.is_data if is_outside else steps.data.is_from_outside
        if not any(map(is_entry, given)) or entry.op.endswith("_"):
            return arguments, options

        def enter(tensor: Any) -> Any:
            role = TARGET if is_outside else ATTRIBUTE
            return steps.data.take(report.step, ENTRY, name, role, tensor) if is_entry(tensor) else tensor

        with self._dispatch.hidden():
            entered: tuple[Arguments, Options] = mapped(enter, (arguments, options))
        return entered

    def _see_draws_and_statistics(
        self, report: Compared, entry: Entry, arguments: Arguments, options: Options, line: str
    ) -> None:
        kind = spec_of(entry.op).kind
        if kind is Kind.RANDOM:
            report.draws_at = line
        elif kind is Kind.DROPOUT or "flash" in entry.op:
            attrs = entry.describe(entry.op, arguments, options).attrs
            if not attrs.get("is_test") and (attrs.get("p") or attrs.get("dropout") or attrs.get("dropout_prob")):
                report.dropout_at = line
        elif kind is Kind.BATCH_STATISTICS and not entry.op.startswith("sync"):
            attrs = entry.describe(entry.op, arguments, options).attrs
            if not (attrs.get("is_test") or attrs.get("use_global_stats")):
                report.own_statistics_at = report.own_statistics_at or line

    @own_work
    def _observe(self, entry: Entry, arguments: Arguments, options: Options, result: Any) -> None:
        if (
            self._steps.is_evaluating
            or self._steps.sources.is_open
            or self._probes.is_in_backward
            or self._probes.is_updating
        ):
            return
        if self._probes.is_outside_models:
            self._steps.data.see_derived(tensors_in([arguments, options]), result)
        if self._steps.report:
            given, has_updated = tensors_in([arguments, options]), self._steps.position.stage is Stage.UPDATED
            self._steps.writes.origins.see_op(entry.op, given, result, self._line, has_updated)
        if self._steps.report and not self._steps.position.is_between_cycles:
            self._steps.cuts.see_op(entry, arguments, options, result)
            for half in filter(tensors.is_half, tensors_in([result])[:1]):
                self._steps.report.precision = tensors.dtype_name(half.dtype)
