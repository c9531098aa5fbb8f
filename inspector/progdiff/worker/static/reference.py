"""Trains the script's plain program in one process, on its own batches or on those of a variant's ranks.

Each batch runs by itself, and each update applies the mean of the gradients. So with the ranks' batches, statistics
and a loss that is no plain mean come out as they do there.
"""

from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import paddle

from progdiff.ir import operands
from progdiff.ir.flow import flow_of
from progdiff.ir.kinds import COMMUNICATION, MARKERS, Kind
from progdiff.ir.names import (
    is_gradient,
)
from progdiff.ir.program import Op
from progdiff.recording.compared import Compared, Rates
from progdiff.worker.one_card import layouts
from progdiff.worker.one_card.giving import Giving
from progdiff.worker.one_card.held import Held, held_array, loss_row
from progdiff.worker.one_card.summaries import NotComparable
from progdiff.worker.scopes import tensor_in, widened
from progdiff.worker.static import recording
from progdiff.worker.static.comparing import OTHER_STATE, TapGradients, add_feed, batch_label
from progdiff.worker.static.dropout import NoDropout, PinDropout, seed_for
from progdiff.worker.static.programs import ScriptProgram
from progdiff.worker.static.recording import Recording
from progdiff.worker.static.rewriting import Copy, Feed, Rewrite
from progdiff.worker.watch import Arrays, Watch, as_float


class _DenseGradients(Rewrite):
    """Rows that are picked out cannot be averaged as arrays."""

    def begin(self, desc: Any) -> None:
        for var in (var for block in desc.blocks for var in block.vars if var.type.HasField("selected_rows")):
            dense = getattr(var.type, "lod_tensor" if hasattr(var.type, "lod_tensor") else "dense_tensor")
            dense.tensor.CopyFrom(var.type.selected_rows)
            var.type.ClearField("selected_rows")
            var.type.type = 7

    def op(self, op: Op, descs: list[Any], block: Any) -> list[Any]:
        if op.attrs.get("lazy_mode"):
            raise NotComparable("lazy updates depend on how the batch is divided")
        for attr in descs[0].attrs:
            attr.b &= attr.name != "is_sparse"
        return descs


def _sections(program: ScriptProgram) -> list[list[Op]]:
    """The schedule, the gradients and the update. What only serves to reduce a metric over ranks is left out."""
    kept, reduced = [], set[str]()
    for op in flow_of(program.ir).ops:
        if op.kind in COMMUNICATION or (op.kind not in MARKERS and not reduced.isdisjoint(op.input_names)):
            if op.block or op.phase != "forward":
                raise NotComparable("the model itself communicates, so one process cannot train it")
            reduced.update(op.output_names)
        elif not op.block and op.kind not in MARKERS | {Kind.FEED}:
            kept.append(op)
    last = max(op.index for op in kept if op.phase == "backward")
    others = [op for op in kept if op.phase != "lr"]
    return [
        [op for op in kept if op.phase == "lr"],
        [op for op in others if op.index <= last],
        [op for op in others if op.index > last],
    ]


class Reference:
    def __init__(self, watch: Watch, program: ScriptProgram, scope: Any, own: Recording | None) -> None:
        """`own` has the steps that the script has made here, if one card is to take its own batches."""
        self._rank, self._place, self._program, self._scope, self._own = watch.rank, watch.place, program, scope, own
        self._executor, self._giving = paddle.static.Executor(watch.place), Giving(watch.rank)
        self._steps = [step for step in range(1, watch.task.experiment.steps + 1) if self._giving.pages(step)]
        has_dropout = self._giving.page(self._steps[0]).has_dropout
        self._dropout = (PinDropout if has_dropout else NoDropout)(program.ir)
        rewrites = [
            self._dropout,
            _DenseGradients(),
            TapGradients(program, self._see_gradient, True),
            *program.stand_ins,
        ]
        self._copy = Copy(program.own, program.ir, rewrites, _sections(program))

    def _see_gradient(self, gradient: Held) -> None:
        self._report.rows += self._giving.see_gradient(self._report.step, gradient)

    def _write(self, name: str, values: Any) -> None:
        tensor = tensor_in(self._scope, name)
        dtype = np.array(tensor).dtype
        tensor.set((values if values.dtype == dtype else widened(values)).astype(dtype), self._place)

    def _state(self) -> list[Held]:
        arrays = {name: widened(np.array(tensor_in(self._scope, name))) for name in self._program.update_of}
        return [held_array(name, values, write=partial(self._write, name)) for name, values in arrays.items()]

    def _load_other_state(self) -> None:
        """Once: with the job's gradients, it stays the job's."""
        pages = self._giving.pages(self._steps[0])
        for name, own in recording.state_of([self._program], self._scope).items():
            held = {
                rank: page.data[OTHER_STATE + name] for rank, page in pages.items() if OTHER_STATE + name in page.data
            }
            with suppress(NotComparable):  # only the parameters must match
                if (
                    held
                    and (values := layouts.in_rank_order(name, held, own.shape).whole(self._giving.tape, held))
                    is not None
                ):
                    self._write(name, values)

    def _batches(self, last: int, number: int) -> dict[str, Feed]:
        """By label. A pipeline's stages have each recorded what they read."""
        if self._own:
            own = [step for step in self._own.steps if step.program is self._program]
            return {batch_label(number, 0): self._own.batches(own[number - 1])[0]} if number <= len(own) else {}
        batches: dict[str, Feed] = {}
        for key, stored in (item for page in self._giving.pages(last).values() for item in page.data.items()):
            label, _, name = key.partition("/")
            if label.startswith(f"{number} "):
                batches.setdefault(label, {}).setdefault(name, self._giving.tape.array(stored))
        return batches

    def _update(self, last: int) -> bool:
        """False if the script has run out of batches."""
        copy, scope, page = self._copy, self._scope, self._giving.page(last)
        self._report = report = Compared(last, is_skipped=page.is_skipped)
        self._giving.start_from(last, self._state())
        totals: Arrays = {}
        losses: list[float] = []
        for number, rate in enumerate(page.rates, last + 1 - len(page.rates)):
            if not (batches := self._batches(last, number)):
                return False
            self._program.set_learning_rate(scope, self._place, rate)
            copy.run_section(0, self._executor, scope, next(iter(batches.values())))
            for label, feed in batches.items():
                paddle.seed(seed_for(label))
                add_feed(report, feed)
                fed = feed | self._dropout.seeds(label)
                losses += map(as_float, copy.run_section(1, self._executor, scope, fed, [self._program.loss or ""]))
                for name in filter(is_gradient, copy.handed_on):
                    totals[name] = totals.get(name, 0) + np.array(tensor_in(scope, name)).astype("float64")
                self._rank.report_progress()
        for name, total in totals.items():
            self._write(name, total / len(losses) * (not page.is_skipped))
        self._giving.undo_nudge(self._program.update_of)
        # After an overflow Adam skips its update, and the other optimizers apply a gradient of zero.
        if not (page.is_skipped and all(operands.operand(op, "step count") for op in self._program.update_of.values())):
            copy.run_section(2, self._executor, scope, feed)
        report.rows += [loss_row(as_float(losses)), *self._giving.end_step(last, self._state())]
        report.given = ["the initial weights"] * self._giving.has_taken_weights + ["each replica's batch"] * (
            not self._own
        )
        self._rank.record(report)
        return True

    def train(self) -> None:
        paddle.set_flags({"FLAGS_new_executor_sequential_run": True})
        if self._own:
            recording.restore(self._own.initial_state(), self._scope, self._place)
            for number, step in enumerate((step for step in self._own.steps if step.program is self._program), 1):
                self._rank.record(Rates(number, [step.rate]))
        self._load_other_state()
        all(map(self._update, self._steps))
