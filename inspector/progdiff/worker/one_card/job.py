"""A rank's side of the comparison: it saves what it starts from, and notes what its peers must agree with."""

import sys
import zlib
from typing import Any

import paddle
from paddle.distributed import fleet

from progdiff.ir.catalogue import spec_of
from progdiff.ir.kinds import Kind
from progdiff.worker.eager.parameters import Parameters, stored
from progdiff.worker.eager.probes import Probes
from progdiff.worker.one_card import groups, weights
from progdiff.worker.one_card.batches import Recorded
from progdiff.worker.one_card.steps import Steps, is_data
from progdiff.worker.ops import tensors
from progdiff.worker.ops.dispatch import Arguments, Dispatch, Entry, Options
from progdiff.worker.ops.meshes import offsets_on_mesh
from progdiff.worker.ops.tensors import has_values, tensors_in
from progdiff.worker.rank import Rank
from progdiff.worker.source_lines import line_of_frame
from progdiff.worker.workarounds import wrap

_TAKE_WHOLE_INPUTS = (fleet.meta_parallel.ColumnParallelLinear, fleet.meta_parallel.VocabParallelEmbedding)
#: Fewer values may well get the same mask by chance.
_SMALLEST_MASK = 64


class JobSteps(Steps):
    def __init__(self, rank: Rank, dispatch: Dispatch, parameters: Parameters, probes: Probes) -> None:
        self._recorded = Recorded(rank)
        super().__init__(rank, dispatch, parameters, probes, self._recorded)
        #: Each is a line and two checksums. Where peers have the same first one, they should have the same second.
        self._inputs: list[tuple[str | None, int, int]] = []
        #: Likewise, of each dropout's input and mask.
        self._masks: list[tuple[str | None, int, int]] = []

    def install(self) -> None:
        super().install()
        wrap(paddle.nn.functional, "dropout", self._drop)

    @property
    def _has_peers(self) -> bool:
        hybrid = groups.hybrid_groups()
        return self.is_on and hybrid is not None and hybrid.get_model_parallel_world_size() > 1

    def start_from(self, parameters: list[Any]) -> None:
        saved = {}
        for parameter in parameters if self.rank.task.equivalence else ():
            known, held, part = self.parameters.known(parameter), stored(parameter), self.parameters.part(parameter)
            if has_values(held) and part is not None:
                own = tensors.read(held)
                entry = saved[known.name] = weights.Saved(weights.save(self.rank, own), list(own.shape), part)
                if held is not parameter:
                    entry.shape, entry.shard = list(known.shape or ()), groups.shard_of(self.rank.number)
                elif parameter.is_dist():
                    entry.offsets = offsets_on_mesh(parameter, self.rank.number)
                    self.note(is_semi_automatic=True)
        if saved:
            weights.report_saved(self.rank, saved)

    def see_layer(self, layer: Any, inputs: Any, line: str | None) -> None:
        given = tensors_in(inputs)
        if isinstance(layer, fleet.meta_parallel.ParallelCrossEntropy):
            given = given[1:]
        elif not isinstance(layer, _TAKE_WHOLE_INPUTS):
            return
        if self._has_peers and given and is_data(given[0]) and paddle.is_grad_enabled():
            self._inputs.append((line, 0, tensors.checksum(given[0])))

    def see_op(self, entry: Entry, arguments: Arguments, options: Options) -> None:
        if not self._has_peers or not self.probes.is_outside_models or spec_of(entry.op).kind is Kind.UPDATE:
            return
        given = [tensor for tensor in tensors_in([arguments, options]) if has_values(tensor) and tensor.ndim]
        if len(given) == 2 and not given[0].stop_gradient and given[0] not in self.parameters and is_data(given[1]):
            with self.dispatch.hidden():
                self._inputs.append((line_of_frame(sys._getframe()), *map(tensors.checksum, given)))  # type: ignore[arg-type]

    def _drop(self, drop: Any, x: Any, *arguments: Any, **options: Any) -> Any:
        result = drop(x, *arguments, **options)
        if self._has_peers and self.is_in_forward and result is not x:
            with self.dispatch.hidden():
                given, mask = tensors.read(x), tensors.read(result) == 0
            # Zeros that were there before hide a part of the mask.
            if given.all() and mask.size >= _SMALLEST_MASK and mask.any():
                self._masks.append((line_of_frame(sys._getframe()), zlib.crc32(given), zlib.crc32(mask)))
        return result

    def end_step(self, is_skipped: bool, loss: float | None) -> None:
        self.note(inputs=self._inputs, masks=self._masks, sources=self._recorded.checksum_of_sources())
        self.note(draws_batches=self.sources.has_drawn)
        self._inputs, self._masks = [], []
        super().end_step(is_skipped, loss)
