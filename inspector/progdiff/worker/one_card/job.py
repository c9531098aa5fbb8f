"""A rank's side of an eager comparison: it chooses the steps, and notes what its peers must agree with."""

import sys
import zlib
from typing import Any

import paddle
from paddle.distributed import fleet

from progdiff.ir.catalogue import spec_of
from progdiff.ir.kinds import Kind
from progdiff.recording.compared import Compared, Row
from progdiff.worker.one_card import groups
from progdiff.worker.one_card.choice import Choice
from progdiff.worker.one_card.held import Held
from progdiff.worker.one_card.steps import Steps
from progdiff.worker.one_card.tape import EVALUATION_PAGE, Page
from progdiff.worker.one_card.taping import Taping
from progdiff.worker.ops import tensors
from progdiff.worker.ops.dispatch import Entry
from progdiff.worker.ops.tensors import has_values, tensors_in
from progdiff.worker.patches import wrap
from progdiff.worker.source_lines import line_of_frame

_TAKE_WHOLE_INPUTS = (fleet.meta_parallel.ColumnParallelLinear, fleet.meta_parallel.VocabParallelEmbedding)
#: Fewer values may well get the same mask by chance.
_SMALLEST_MASK = 64


class JobSteps(Steps):
    def install(self) -> None:
        self.taping, self._choice = Taping(self.rank), Choice()
        self._trained: set[int] = set()
        #: Of a pipeline that the script has made by itself: this rank's stage, and the rank of the first.
        self.own_stage: tuple[int, int] | None = None
        super().install()
        wrap(paddle.nn.functional, "dropout", self._drop)

    def _see_what_is_trained(self) -> None:
        trained = {id(parameter) for parameter in self.parameters if not parameter.stop_gradient}
        if not trained <= self._trained:
            self._choice.see_change()
        self._trained |= trained

    def takes(self, step: int) -> bool:
        had_data = self.wants_data
        self._see_what_is_trained()
        rate = max((optimizer.get_lr() for optimizer in self.holdings.optimizers), default=None)
        is_taken = had_data and self._choice.takes(rate) and step <= (self.rank.task.experiment.steps or step)
        if not is_taken:
            self.taping.drop(step)
        self.watch_data(self._choice.wants_more)
        return is_taken

    def start_from(self, step: int, state: list[Held]) -> None:
        self.taping.start_from(step, state)

    def start_evaluation_from(self, state: list[Held]) -> None:
        if self.rank.task.equivalence and self.rank.has_peers and not self.rank.task.experiment.steps:
            tape, page = self.taping.tape, Page(cuts=self.cuts.found(), stage=self.own_stage and self.own_stage[0])
            page.state = {held.key: tape.store(held.read, held.place) for held in state}
            tape.write(EVALUATION_PAGE, page)

    def see_gradient(self, step: int, gradient: Held) -> list[Row]:
        return self.taping.see_gradient(step, gradient)

    def exchange_data(self, step: int, kind: str, key: str, values: Any) -> None:
        if self.rank.task.equivalence:
            self.taping.page(step).data[key] = self.taping.tape.store_array(values)

    def exchange_numbers(self, place: str, call: int, numbers: list[float]) -> list[float]:
        self.taping.page(self.position.cycle).numbers.setdefault(place, []).append(numbers)
        return numbers

    def see_rate(self, optimizer: Any) -> None:
        super().see_rate(optimizer)
        if self.report:
            self.taping.page(self.report.step).rates.append(optimizer.get_lr())

    def finish(self, report: Compared, state: list[Held]) -> None:
        page = self.taping.page(report.step)
        page.cuts, page.stage = report.cuts, self.own_stage and self.own_stage[0]
        page.has_hybrid_groups = groups.hybrid_groups() is not None
        report.rows += self.taping.end_step(report.step, state)
        for row in report.rows if self.parameters.prefix else ():
            row.tensor = (
                row.tensor
                if row.tensor.name == "loss"
                else row.tensor._replace(name=self.parameters.prefix + row.tensor.name)
            )
        groups.add_standing(report)
        report.replica = [self.own_stage[1]] if self.own_stage and not report.replica else report.replica
        report.is_semi_automatic |= any(held.place.offsets is not None for held in state)
        report.has_amp |= report.precision == "tf32"
        self.rank.record(report)
        self._see_what_is_trained()
        has_moved = not report.is_skipped and (not page.rates or any(page.rates))
        self._choice.has_compared(has_moved, report.is_distributed, self.taping.taped, self.taping.kept)
        self.watch_data(self._choice.wants_more)

    def _report_for_peers(self) -> Compared | None:
        hybrid = groups.hybrid_groups()
        return self.report if hybrid is not None and hybrid.get_model_parallel_world_size() > 1 else None

    def see_layer(self, layer: Any, inputs: Any, line: str | None) -> None:
        given = tensors_in(inputs)
        if isinstance(layer, fleet.meta_parallel.ParallelCrossEntropy):
            given = given[1:]
        elif not isinstance(layer, _TAKE_WHOLE_INPUTS):
            return
        if (report := self._report_for_peers()) and given and self.data.is_data(given[0]) and paddle.is_grad_enabled():
            report.peer_inputs.append((line, 0, tensors.checksum(given[0])))

    def see_op(self, entry: Entry, given: list[Any]) -> None:
        report = self._report_for_peers()
        if not report or not self.probes.is_outside_models or spec_of(entry.op).kind is Kind.UPDATE:
            return
        given = [tensor for tensor in given if has_values(tensor) and tensor.ndim]
        if (
            len(given) == 2
            and not given[0].stop_gradient
            and given[0] not in self.parameters
            and self.data.is_data(given[1])
        ):
            with self.dispatch.hidden():
                report.peer_inputs.append(
                    (line_of_frame(sys._getframe()), tensors.checksum(given[0]), tensors.checksum(given[1]))
                )

    def _drop(self, drop: Any, x: Any, *arguments: Any, **options: Any) -> Any:
        result = drop(x, *arguments, **options)
        if (report := self._report_for_peers()) and self.is_watching and result is not x:
            with self.dispatch.hidden():
                given, mask = tensors.read(x), tensors.read(result) == 0
            # Zeros that were there before hide a part of the mask.
            if given.all() and mask.size >= _SMALLEST_MASK and mask.any():
                report.peer_masks.append((line_of_frame(sys._getframe()), zlib.crc32(given), zlib.crc32(mask)))
        return result
