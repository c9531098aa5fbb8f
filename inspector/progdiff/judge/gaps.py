"""Sets a job's summaries beside one card's, with what rounding can do to each.

One card starts each step from the job's state, and updates from the job's gradients. So nothing compounds, and a
tolerance is that of one step. It is the largest of three: a floor for the precision; the last digit of the values; and,
once anything has departed, a multiple of how far the tensor moves when one card's weights are nudged.
"""

from math import dist, inf, sqrt

from progdiff.ir.values import (  # fmt: skip
    BACKWARD,
    FORWARD,
    LOSS,
    ROUNDING,
    SMALLEST_TOLERANCE,
    STATE,
    WEIGHTS,
    Gap,
    Summary,
    added,
    floor_for,
    gap_between,
    layer_of,
    size_of,
)
from progdiff.judge.steps import THE_LOSS, Groups, Step, as_number
from progdiff.recording.compared import Row, Tensor

#: A nudged run is one sample of what rounding does, so a gap may be this many times as large.
_SAFETY = 4
#: How far a tensor moved under a nudge, by step.
Spreads = dict[tuple[int, Tensor], float]


def nudge_for(precision: str) -> float:
    """Well above what the order of a sum does, so that a value on a kink lands on both sides in a pair of runs."""
    return 2 * ROUNDING[precision] if ROUNDING[precision] > ROUNDING["float32"] else 2**-17


def spreads_between(plain: list[Step], nudged: list[list[Step]]) -> Spreads:
    spreads: Spreads = {}
    by_number = {step.number: step for step in plain}
    for step in (step for run in nudged for step in run if step.number in by_number):
        for tensor, rows in step.rows.items():
            pairs = zip(rows, by_number[step.number].rows.get(tensor, ()))
            gaps = [gap_between(own.summary, expected.summary) for (_, own), (_, expected) in pairs]
            key = step.number, tensor
            if not step.first.is_skipped:  # an overflow says nothing of rounding
                spreads[key] = max([spreads.get(key, 0), *(gap for gap in gaps if gap < inf)])
    return spreads


def _output_gap(held: list[Row], expected: Row) -> float | None:
    total, wanted = added(row.summary for row in held), expected.summary
    if (own := total.scaled_to(wanted.elements)) is None:
        return None
    if any(row.width != expected.width for row in held):
        return gap_between(own._replace(sketch=()), wanted)
    # Ranks may hold partial sums. Their sketches then add up to the whole's, and their squares do not.
    as_partial_sums = dist(total.sketch, wanted.sketch) / size_of(wanted) if own != total and wanted.norm else inf
    return min(gap_between(own, wanted), as_partial_sums)


def _copies(held: list[tuple[int, Row]], elements: float) -> dict[int, Summary]:
    """As each rank has it, with the slices that sharding keeps elsewhere taken from the lowest rank that has them."""
    slices = {row.start: row.summary for _, row in reversed(held) if row.start is not None}
    copies = {
        rank: row.summary if row.start is None else added((slices | {row.start: row.summary}).values())
        for rank, row in held
    }
    return {rank: summary for rank, summary in copies.items() if summary.elements == elements}


def _loss_gap(job: Step, card: Step) -> float | None:
    """A script may divide each rank's loss by the number of ranks, and then add the gradients up."""
    if job.loss is None or card.loss is None:
        return None
    shares = (1, len(job.rows[THE_LOSS]))
    return min(gap_between(as_number(job.loss * share), as_number(card.loss)) for share in shares)


class _StepGaps:
    def __init__(self, job: Step, card: Step, groups: Groups, precision: str, spreads: Spreads) -> None:
        self._job, self._card, self._groups, self._precision, self._spreads = job, card, groups, precision, spreads
        gradients = added(row.summary for row in card.first.rows if row.tensor.phase == BACKWARD)
        self._buffers: dict[str, list[Summary]] = {}
        for row in (row for row in card.first.rows if row.tensor.phase == STATE and not row.tensor.slot):
            self._buffers.setdefault(layer_of(STATE, row.tensor.name), []).append(row.summary)
        #: A gradient whose terms cancel, as that of attention's key bias, is only the rounding of those terms.
        self._noise = (
            8 * ROUNDING[precision] * sqrt(gradients.squares / gradients.elements) if gradients.elements else 0
        )

    def _noise_of_buffer(self, tensor: Tensor) -> float:
        """Likewise the mean of values that are centred already, beside their variance."""
        siblings = added(self._buffers.get(layer_of(STATE, tensor.name), ()))
        return 8 * ROUNDING[self._precision] * sqrt(siblings.squares / siblings.elements) if siblings.elements else 0

    def _tolerance(self, expected: Row) -> float:
        tensor, summary = expected.tensor, expected.summary
        has_given_gradient = tensor.phase not in (FORWARD, BACKWARD) and Tensor(BACKWARD, tensor.name) in self._job.rows
        # A clip takes its norm in the gradients' precision, and over whatever buffers or shards they lie in.
        is_clipped = self._job.first.settings.get("clipping limit", "off") != "off"
        is_exact = tensor.phase == WEIGHTS or (has_given_gradient and not is_clipped)
        floor = SMALLEST_TOLERANCE if is_exact else floor_for(self._precision)
        least = self._noise * sqrt(summary.elements) if tensor.phase == BACKWARD else expected.last_digits
        if tensor.phase == STATE and not tensor.slot:
            least = max(least, self._noise_of_buffer(tensor) * sqrt(summary.elements))
        spread = self._spreads.get((self._job.number, tensor), 0) if tensor.phase != WEIGHTS else 0
        return max(floor, _SAFETY * spread, least / summary.norm if 0 < summary.norm < inf else 0)

    def _gaps(self, copy: int, expected: Row) -> dict[int | None, float]:
        """By rank."""
        tensor, has_copies = expected.tensor, len(self._card.reports) > 1
        held = [(rank, row) for rank, row in self._job.rows.get(tensor, ()) if rank in (expected.ranks or [rank])]
        if tensor.phase != FORWARD:
            summary, copies = expected.summary, _copies(held, expected.sums[0])
            # Against a gradient of exactly zero, the ranks' own may be that noise.
            quiet = self._noise * sqrt(summary.elements) if tensor.phase == BACKWARD and not summary.norm else -1
            return {rank: 0 if own.norm <= quiet else gap_between(own, summary) for rank, own in copies.items()}
        held = [(rank, row) for rank, row in held if not has_copies or rank in self._groups[copy]]
        gap = _output_gap([row for _, row in held], expected) if held else None
        return {} if gap is None else {held[0][0] if has_copies or len(held) == 1 else None: gap}

    def _is_each_ranks_own(self, tensor: Tensor) -> bool:
        """Statistics of a rank's own batches are no one card's. Nor are those that the script evens out a copy's."""
        if tensor.slot:
            return False
        on_ranks, on_card = ({row.sums for _, row in step.rows.get(tensor, ())} for step in (self._job, self._card))
        is_split = any(row.part for _, row in self._job.rows.get(tensor, ()))
        return not is_split and (len(on_ranks) > 1) != (len(on_card) > 1)

    def of(self, tensor: Tensor) -> Gap | None:
        number, line, rows = self._job.number, self._job.line_of(tensor), self._card.rows[tensor]
        if tensor == THE_LOSS:
            gap = _loss_gap(self._job, self._card)
            return None if gap is None else Gap(number, FORWARD, LOSS, line, gap, self._tolerance(rows[0][1]))
        if tensor.phase == STATE and self._is_each_ranks_own(tensor):
            return None
        each = [
            Gap(number, tensor.phase, tensor.label, line, gap, self._tolerance(expected), rank)
            for copy, expected in rows
            for rank, gap in self._gaps(copy, expected).items()
        ]
        worst = max(each, key=lambda gap: gap.ratio, default=None)
        if worst and len(each) > 1 and all(gap.departs for gap in each):
            worst.rank = None
        return worst


def gaps_between(
    pairs: list[tuple[Step, Step]], groups: Groups, precision: str, spreads: Spreads, others: set[str]
) -> list[Gap]:
    """Each pair is the job's step and one card's. `others` are the parameters of models that each rank trains alone."""
    gaps: list[Gap] = []
    for job, card in pairs:
        measure = _StepGaps(job, card, groups, precision, spreads)
        gaps += filter(None, (measure.of(tensor) for tensor in card.rows if tensor.name not in others))
    return gaps
