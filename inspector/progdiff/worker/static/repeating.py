"""A static job's side of the comparison: it trains from the start again, with masks that one card can draw too."""

from collections.abc import Callable, Sequence
from typing import Any

import paddle

from progdiff.ir import operands
from progdiff.ir.flow import flow_of
from progdiff.ir.kinds import Kind
from progdiff.ir.program import HALF_DTYPES
from progdiff.protocol.layout import Layout
from progdiff.recording.compared import Compared, Rates
from progdiff.worker.one_card import settings
from progdiff.worker.one_card.choice import Choice
from progdiff.worker.one_card.held import Held, held_array, loss_row
from progdiff.worker.one_card.taping import Taping
from progdiff.worker.rank import Rank
from progdiff.worker.source_lines import line_of_op
from progdiff.worker.static.comparing import OTHER_STATE, TapGradients, add_feed, batch_label
from progdiff.worker.static.dropout import NoDropout, PinDropout, seed_for
from progdiff.worker.static.loss_scale import LossScale
from progdiff.worker.static.parameters import Parameters
from progdiff.worker.static.recording import RecordedStep, Recording
from progdiff.worker.static.rewriting import WITHOUT_FEEDS, Copy, Feed
from progdiff.worker.watch import as_float

#: It runs a copy on a step's batches, with more feeds for each micro-batch, and fetches some variables.
RunStep = Callable[[Copy, RecordedStep, Sequence[str], Sequence[Feed]], list[Any]]


class Repeating:
    def __init__(self, rank: Rank, recorded: Recording, parameters: Parameters, layout: Layout, run: RunStep) -> None:
        self._rank, self._recorded, self._parameters, self._layout, self._run = rank, recorded, parameters, layout, run
        self._main, self._flow, self._taping = parameters.program, flow_of(parameters.program.ir), Taping(rank)
        self._batch = layout.batch_of(rank.number)
        self._dropout = (PinDropout if layout.split == 1 else NoDropout)(self._main.ir)
        self._copy = self._main.copy(first=(WITHOUT_FEEDS, self._dropout, TapGradients(self._main, self._see_gradient)))
        self._parts = {key.name: key.part for key in parameters.sources}

    def _see_gradient(self, gradient: Held) -> None:
        gradient.place.part = self._parts.get(gradient.name, "")
        self._report.rows += self._taping.see_gradient(self._report.step, gradient)

    def _state(self) -> list[Held]:
        return [held_array(key.name, values, key.part) for key, values in self._parameters.values().items()]

    def _new_report(self, step: int) -> Compared:
        flow, layout = self._flow, self._layout
        report = Compared(step, is_distributed=True, replica=[self._batch], stages=layout.stages)
        halves = (
            var.dtype for block in self._main.ir.blocks for var in block.vars.values() if var.dtype in HALF_DTYPES
        )
        report.precision = next(halves, None) or settings.precision_of_float32(self._rank)
        report.has_amp = bool(self._main.strategies & {"amp", "fp16_allreduce"}) or report.precision == "tf32"
        draws = any(operands.draws_random_numbers(flow.ops[at]) for at in flow.of_kind(Kind.RANDOM))
        if draws and (layout.split > 1 or self._main.is_pipeline):
            self._rank.tell(not_comparable="a divided model draws other random numbers than a whole one")
        if self._dropout.has_dropout or draws:
            report.dropout = "pinned" if layout.split == 1 else "off"
        for op in (flow.ops[at] for at in flow.of_kind(Kind.BATCH_STATISTICS)):
            if not (op.attrs.get("is_test") or op.attrs.get("use_global_stats")):
                fact = "shared_statistics_at" if op.type.startswith("sync") else "own_statistics_at"
                setattr(report, fact, line_of_op(op) or op.type)
        return report

    def _update(self, steps: list[RecordedStep], last: int) -> Compared:
        main, page, losses = self._main, self._taping.page(last), list[float]()
        self._report = report = self._new_report(last)
        # A loss that the program goes on to change in place, say by reducing it, is not one card's.
        fetch = [main.loss] if main.loss and len(self._flow.writers[main.loss]) == 1 else []
        self._taping.start_from(last, self._state())
        for number, step in enumerate(steps, last + 1 - len(steps)):
            scale = LossScale(main, self._parameters.scope) if main.loss_scaling else None
            paddle.seed(seed_for(batch_label(number, self._batch)))
            labels = [batch_label(number, self._batch, at) for at in range(main.micro_batches)]
            losses += map(
                as_float, self._run(self._copy, step, fetch, [self._dropout.seeds(label) for label in labels])
            )
            for label, stored, feed in zip(labels, step.feeds, self._recorded.batches(step)):
                add_feed(report, feed)
                page.data |= {f"{label}/{name}": values for name, values in stored.items()}
            page.rates.append(step.rate)
        page.is_skipped = report.is_skipped = bool(scale and scale.was_skipped())
        page.has_dropout = report.dropout != "off"
        report.rows += [loss_row(as_float(losses))] if losses else []
        report.rows += self._taping.end_step(last, self._state())
        return report

    def repeat(self, steps: list[RecordedStep]) -> None:
        merged, choice = self._main.merged_steps, Choice()
        self._taping.page(merged).data = {OTHER_STATE + name: stored for name, stored in self._recorded.initial.items()}
        for number, step in enumerate(steps, 1):
            self._rank.record(Rates(number, [step.rate]))
        for last in range(merged, len(steps) + 1, merged):
            report = self._update(steps[last - merged : last], last)
            self._rank.record(report)
            choice.has_compared(
                not report.is_skipped and steps[last - 1].rate != 0, True, self._taping.taped, self._taping.kept
            )
            if not choice.wants_more or last == self._rank.task.experiment.steps:
                return
