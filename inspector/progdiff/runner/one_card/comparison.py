"""Sets a job's summaries beside one card's, and finds the first that departs by more than rounding explains.

One card is run twice, the second time with each weight off by one rounding error. How far a tensor moves between those
two is what rounding can do to it. Gradients and updates decide the verdict, as their layout is known. Outputs only say
where a departure began: a layer may hand on a partial sum that differs from one card's and is still right.
"""

from dataclasses import dataclass, field
from math import sqrt

from progdiff.ir.values import BACKWARD, BATCH, FORWARD, LOSS, PHASES, UPDATE, WEIGHTS, Gaps, Summary, added
from progdiff.ir.values import gaps_between as between
from progdiff.runner.one_card.steps import Held, Key, Step, as_mean, whole_of

#: One perturbed run is one sample of what rounding does, so a gap may be this many times as large.
SAFETY = 8
_SMALLEST_TOLERANCE = 1e-4
#: Of thousands of tensors one may just pass its tolerance by chance, so a fault is one that passes it this many times.
_MARGIN = 2
#: What one card is given is the same but for its precision.
_GIVEN = 4e-3
#: A gradient that moves by this share under rounding is only noise, as that of attention's key bias is.
_NOISE = 0.15
#: With a wider tolerance than this, a tensor that keeps within it shows nothing.
_WIDEST_USEFUL = 0.3
#: Rounding can tip one value over a ReLU's kink. That moves a gradient by less than the first of these, and Adam, which
#: makes a whole update of any gradient's sign, then moves the sum of an update by less than the second.
_KINK, _KINK_AFTER_ADAM = 1e-2, 0.25
#: A value whose gradient rounds to the other sign moves Adam's update by two whole steps. From a small part of that up
#: to two such values are put down to rounding, if the update's norm keeps within the last of these.
_FEWEST_TIPPED_STEPS, _MOST_TIPPED_STEPS, _TIPPED_NORM = 0.2, 4.5, 0.05


@dataclass
class Gap:
    step: int
    phase: str
    name: str
    gaps: Gaps
    tolerances: Gaps
    #: The rank that departs most, unless all do alike.
    rank: int | None = None
    line: str | None = None

    @property
    def worst(self) -> tuple[float, float]:
        """The gap that comes nearest to its tolerance, with that."""
        return max(zip(self.gaps, self.tolerances), key=lambda pair: pair[0] / pair[1])

    @property
    def departs(self) -> bool:
        return self.worst[0] > self.worst[1]


@dataclass
class Comparison:
    gaps: list[Gap] = field(default_factory=list)
    first: Gap | None = None
    #: Whether rounding cannot be the cause of that one.
    is_clear: bool = False
    #: Whether only that step's gradients depart, and its updates do not show it.
    is_passing: bool = False
    #: Why it shows nothing.
    obstacle: str | None = None
    updates: int = 0
    largest_loss_difference: float | None = None

    @property
    def is_equal(self) -> bool:
        return self.first is None and self.obstacle is None

    @property
    def reach(self) -> tuple[int, int, int]:
        """How far into the steps it found no departure."""
        assert self.first is not None
        own_phase = [gap for gap in self.gaps if (gap.step, gap.phase) == (self.first.step, self.first.phase)]
        return self.first.step, PHASES.index(self.first.phase), own_phase.index(self.first)


def _rounding_gaps(reference: list[Step], perturbed: list[Step]) -> list[dict[Key, Gaps]]:
    measured = []
    for plain, other in zip(reference, perturbed):
        shared = (key for key in plain.tensors if key in other.tensors)
        measured.append({key: between(plain.tensors[key][0].summary, other.tensors[key][0].summary) for key in shared})
    return measured


class _Tolerances:
    def __init__(self, reference: list[Step], perturbed: list[Step], rounding: float) -> None:
        self._measured, self._rounding, self._start = _rounding_gaps(reference, perturbed), rounding, reference[0]
        self._typical: dict[tuple[int, str], Gaps] = {}
        for at, gaps in enumerate(self._measured):
            for phase in PHASES:
                of_phase = [gap for key, gap in gaps.items() if key[0] == phase and not self.is_noise(at, key[1])]
                columns = zip(Gaps(0, 0), *of_phase)
                self._typical[at, phase] = Gaps(*(sorted(column)[len(column) * 3 // 4] for column in columns))

    def _own(self, at: int, key: Key) -> Gaps:
        """Neighbouring steps give more samples."""
        samples = [gaps[key] for gaps in self._measured[max(at - 2, 0) : at + 3] if key in gaps]
        return Gaps(*map(max, zip(Gaps(0, 0), *samples)))

    def is_noise(self, at: int, name: str) -> bool:
        return max(self._own(at, (BACKWARD, name))) > _NOISE

    def of(self, at: int, key: Key, expected: Summary) -> Gaps:
        least = self._rounding / 4
        if key[0] == UPDATE and expected.norm and (start := self._start.tensors.get((WEIGHTS, key[1]))):
            # One weight that rounds the other way is off by its own last digit, however small the update.
            least += self._rounding * sqrt(start[0].summary.squares / start[0].summary.elements) / expected.norm
        pairs = zip(self._own(at, key), self._typical[at, key[0]])
        return Gaps(*(max(SAFETY * max(own, typical, least), _SMALLEST_TOLERANCE) for own, typical in pairs))


def _views(phase: str, shares: dict[int, Held], expected: Summary) -> dict[int | None, Summary]:
    """The tensor as each rank has it, with any parts that the rank lacks taken from the others."""
    counts = {held.summary.elements for held in shares.values()}
    is_unmarked = not any(held.part or held.shard for held in shares.values()) and counts != {expected.elements}
    views: dict[int | None, Summary]
    if phase in (BATCH, FORWARD) or is_unmarked:
        views = {None: added(held.summary for held in shares.values())}
    else:
        views = {rank: whole_of(phase, shares, rank) for rank in shares}
    scaled = {rank: view.scaled_to(expected.elements) for rank, view in views.items()}
    return {rank: view for rank, view in scaled.items() if view is not None}


def _gap(step: Step, plain: Step, key: Key, tolerances: Gaps, groups: list[list[int]]) -> Gap | None:
    """With several `groups`, one card ran a copy for each."""
    phase, shares, copies = key[0], step.tensors[key], plain.tensors[key]
    gaps: dict[int | None, Gaps] = {}
    if key == (FORWARD, LOSS):
        gaps[None] = between(as_mean(whole_of(phase, shares)), as_mean(whole_of(phase, copies)))
    elif phase in (BATCH, FORWARD) and len(groups) > 1:
        for copy, ranks in enumerate(groups):
            own = {rank: shares[rank] for rank in ranks if rank in shares}
            for view in _views(phase, own, copies[copy].summary).values() if own and copy in copies else ():
                gaps[min(own)] = between(view, copies[copy].summary)
    else:
        gaps = {
            rank: between(view, copies[0].summary) for rank, view in _views(phase, shares, copies[0].summary).items()
        }
    each = [Gap(step.number, *key, gap, tolerances, rank, step.line_of(key)) for rank, gap in gaps.items()]
    worst = max(each, key=lambda gap: gap.worst[0] / gap.worst[1], default=None)
    if worst and len(shares) > 1 and all(gap.departs for gap in each):
        worst.rank = None
    elif worst and len(shares) == 1:
        (worst.rank,) = shares
    return worst


def _where_it_began(gaps: list[Gap]) -> Gap | None:
    """The first output that departs and takes most of the later ones with it."""
    outputs = [gap for gap in gaps if gap.phase == FORWARD and gap.name != LOSS]
    later, began = 0, None
    for count, gap in enumerate(reversed(outputs), 1):
        later += gap.departs
        if gap.departs and 2 * later >= count:
            began = gap
    return began


def _is_clear(departed: list[Gap], has_gradients: bool) -> bool:
    first = departed[0]
    if all(gap.worst[0] < _MARGIN * gap.worst[1] for gap in departed):
        return False
    if first.phase == UPDATE and has_gradients and first.step == 1:
        return True  # the gradients were equal, so no kink was crossed
    for gap in departed:
        bounds = Gaps(_KINK, _KINK_AFTER_ADAM if gap.phase == UPDATE else _KINK)
        if any(size > max(tolerance, bound) for size, tolerance, bound in zip(gap.gaps, gap.tolerances, bounds)):
            return True
    return False


def _loss_difference(step: Step, plain: Step) -> float | None:
    if (FORWARD, LOSS) not in step.tensors or (FORWARD, LOSS) not in plain.tensors:
        return None
    own, expected = (as_mean(whole_of(FORWARD, side.tensors[FORWARD, LOSS])) for side in (step, plain))
    return abs(own.total - expected.total)


@dataclass
class Sides:
    job: list[Step]
    reference: list[Step]
    perturbed: list[Step]
    #: The share of a value that one rounding error is.
    rounding: float
    #: The ranks whose batch each copy of the reference took.
    groups: list[list[int]]
    #: The parameters of the model that is trained together. A script may train others beside it.
    trained: set[str] | None = None
    #: Whether the losses of the job mean what one card's do. A script may scale its own by the number of ranks.
    trusts_loss: bool = False
    #: Whether the optimizer makes a whole step of a gradient's sign, however small it is, as Adam does.
    follows_signs: bool = False


def _gaps_of_step(sides: Sides, at: int, tolerances: _Tolerances) -> list[Gap]:
    step, plain, gaps = sides.job[at], sides.reference[at], []
    for key in plain.in_order():
        phase, name = key
        if key not in step.tensors or 0 not in plain.tensors[key]:
            continue
        if phase in (WEIGHTS, BACKWARD, UPDATE):
            is_other_models = sides.trained is not None and name not in sides.trained
            if is_other_models or tolerances.is_noise(at, name):
                continue
        is_given = phase in (WEIGHTS, BATCH)
        allowed = Gaps(_GIVEN, _GIVEN) if is_given else tolerances.of(at, key, plain.tensors[key][0].summary)
        if gap := _gap(step, plain, key, allowed, sides.groups):
            gaps.append(gap)
    return gaps


def _tolerances_if_tipped(gap: Gap, step: Step, plain: Step) -> Gaps | None:
    """For an update that departs only as one does in which a value or two have gone the other way."""
    expected = plain.tensors[gap.phase, gap.name][0].summary
    if gap.phase != UPDATE or not expected.norm:
        return None
    typical, size_of_sum = expected.norm / sqrt(expected.elements), max(expected.norm, abs(expected.total))
    rate = step.says("rate")
    whole_step = max(typical, rate) if isinstance(rate, float) else typical
    norm = max(gap.tolerances.norm, min(whole_step**2 / expected.squares, _TIPPED_NORM))
    views = _views(UPDATE, step.tensors[UPDATE, gap.name], expected).values()
    moved = max(abs(view.total - expected.total) for view in views)
    if gap.gaps.norm > norm or not _FEWEST_TIPPED_STEPS * typical <= moved <= _MOST_TIPPED_STEPS * whole_step:
        return None
    return Gaps(norm, _MOST_TIPPED_STEPS * whole_step / size_of_sum)


def _is_passing(first: Gap, gaps: list[Gap]) -> bool:
    """As with a factor in one step alone, which Adam's update is blind to."""
    departed = [(gap.step, gap.phase) for gap in gaps if gap.departs]
    has_lasted = any(phase == BACKWARD and step > first.step for step, phase in departed)
    return (
        first.phase == BACKWARD
        and not has_lasted
        and (first.step, UPDATE) not in departed
        and gaps[-1].step > first.step
    )


def compare(sides: Sides) -> Comparison:
    result, shown = Comparison(), set[str]()
    tolerances = _Tolerances(sides.reference, sides.perturbed, sides.rounding)
    for at, (step, plain, other) in enumerate(zip(sides.job, sides.reference, sides.perturbed)):
        skipped = {bool(side.says("skipped")) for side in (step, plain, other)}
        if len(skipped) > 1:
            break  # an overflow on one side alone is chance, and the weights part there
        gaps = _gaps_of_step(sides, at, tolerances)
        if unequal := next((gap for gap in gaps if gap.phase in (WEIGHTS, BATCH) and gap.departs), None):
            if not result.updates:
                result.obstacle = f"the ranks and one card could not be given the same {unequal.name}"
            break
        if True in skipped:
            continue
        result.gaps += [gap for gap in gaps if gap.phase not in (WEIGHTS, BATCH)]
        result.updates += 1
        if (difference := _loss_difference(step, plain)) is not None:
            result.largest_loss_difference = max(difference, result.largest_loss_difference or 0)
        deciding = [gap for gap in gaps if gap.phase in (BACKWARD, UPDATE) or (gap.name == LOSS and sides.trusts_loss)]
        shown.update(gap.name for gap in deciding if gap.tolerances.norm < _WIDEST_USEFUL)
        departed = [gap for gap in deciding if gap.departs]
        if departed and result.first is None and sides.follows_signs:
            widened = [_tolerances_if_tipped(gap, step, plain) for gap in departed]
            if None not in widened:
                for gap, allowed in zip(departed, filter(None, widened)):
                    gap.tolerances = allowed
                break  # the weights have parted by more than rounding, so later steps show nothing
        if departed and result.first is None:
            result.first = _where_it_began(gaps) or departed[0]
            is_in_first_outputs = result.first.phase == FORWARD and result.first.name != LOSS and result.updates == 1
            result.is_clear = is_in_first_outputs or _is_clear(departed, any(gap.phase == BACKWARD for gap in gaps))
        elif result.first:  # training magnifies a kink too, but not this far
            result.is_clear |= any(gap.name == LOSS and gap.worst[0] > _KINK for gap in departed)
    if result.first and result.updates > 1 and _is_passing(result.first, result.gaps):
        result.is_clear, result.is_passing = False, True
    if result.first is None and result.obstacle is None:
        result.obstacle = _lack_of_evidence(sides, result, shown)
    return result


def _lack_of_evidence(sides: Sides, result: Comparison, shown: set[str]) -> str | None:
    if not result.updates:
        return "AMP skipped an update on one side alone, or all of them. Lower the initial loss scale"
    trained = sides.trained or {name for phase, name in sides.job[0].tensors if phase == UPDATE}
    if 2 * len(trained & shown) <= len(trained):
        return f"only {len(trained & shown):,} of {len(trained):,} parameters could be told from rounding noise there"
    return None
