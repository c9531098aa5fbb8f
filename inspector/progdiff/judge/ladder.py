"""Compares one start of the job with one card, which is given as little as is fair."""

from dataclasses import dataclass, field, replace
from itertools import takewhile
from math import isclose

from progdiff.ir.values import BACKWARD, LOSS, PHASES, ROUNDING, STATE, UPDATE, Gap, first_departure
from progdiff.judge.fairness import Attempt, Job
from progdiff.judge.gaps import Spreads, gaps_between, nudge_for, spreads_between
from progdiff.judge.starts import Starts
from progdiff.judge.steps import Step
from progdiff.recording.compared import Rates
from progdiff.recording.experiments import ONE_CARD, REPLICAS, RUNGS, UNTOUCHED, Cut, Experiment
from progdiff.recording.records import Checksummed

#: The pairs of nudged runs that a departure has to outlast, unless it shows in each of several steps.
_LOOKS = 3
_ONE_CARD = "If it needs other arguments for one card, give them with --one-card"


class NotCompared(Exception):
    """No reference is fair, for this reason."""


@dataclass
class Comparison:
    job: Job
    experiment: Experiment
    precision: str
    attempts: list[Attempt]
    gaps: list[Gap] = field(default_factory=list)
    spreads: Spreads = field(default_factory=dict)
    #: If the job equals only a card that takes the pieces of each batch one by one: where the joined batch departs.
    joined_departure: Gap | None = None

    @property
    def first(self) -> Gap | None:
        return first_departure(self.gaps)

    def attempt_of(self, gap: Gap) -> Attempt:
        return next(attempt for attempt in self.attempts if attempt.step.number == gap.step)


def _is_interleaved(own: Cut, whole: Cut) -> bool:
    """Otherwise the ranks' columns, one rank after another, are one card's."""
    columns, on_card = ([group for group, count in cut for _ in range(count)] for cut in (own, whole))
    return bool(columns) and columns * (len(on_card) // len(columns)) != on_card


class Ladder:
    def __init__(self, starts: Starts, base: Experiment, steps: list[Step]) -> None:
        """`base` says which start of the job these steps are from."""
        self._starts, recording = starts, starts[base.job]
        self.job = Job(steps, recording.facts)
        self._base = replace(base, kind=ONE_CARD, groups=self.job.groups)
        self.precision = max((report.precision for report in self.job.reports), key=ROUNDING.__getitem__)
        trained = {key.name for record in recording.of(Checksummed) for key in record.keys or ()}
        with_gradients = {tensor.name for step in steps for tensor in step.rows if tensor.phase == BACKWARD}
        #: The parameters of a model that each rank trains for itself.
        self._others = with_gradients - trained if recording.facts.mode == "eager" else set()

    def _experiment(self, rung: str) -> Experiment:
        return replace(self._base, rung=rung, given_numbers=self.job.changing_numbers if rung == REPLICAS else ())

    def _with_cuts(self, experiment: Experiment) -> Experiment:
        """A first attempt shows how the script cuts a whole layer's output, and so where each part's columns go."""
        cuts = {}
        for card in (step.first for step in self._starts.steps(experiment)):
            for layer, whole in card.cuts.items():
                own = next((report.cuts[layer] for report in self.job.reports if report.cuts.get(layer)), None)
                is_joined = any(name.startswith(f"{layer}.") for name in card.joined)
                if own and whole and is_joined and _is_interleaved(own, whole):
                    cuts[layer] = whole
        return replace(experiment, cuts=tuple(cuts.items()))

    def _fair(self, rung: str) -> Comparison:
        if (obstacle := self.job.obstacle_to(rung)) is not None:
            raise NotCompared(obstacle)
        experiment = self._with_cuts(self._experiment(rung))
        recording, cards = self._starts[experiment], {step.number: step for step in self._starts.steps(experiment)}
        attempts = [
            Attempt(self.job, rung, step, cards[step.number]) for step in self.job.steps if step.number in cards
        ]
        if not attempts:
            why = (recording.reason or "it ends before its first update").removeprefix("rank 0 ")
            raise NotCompared(
                f"{recording.facts.not_comparable or f'the script does not train on one card: {why}'}. {_ONE_CARD}"
            )
        if other := attempts[0].other_model():
            raise NotCompared(other)
        obstacles = [attempt.obstacle() for attempt in attempts]
        if all(obstacles) or (rung == UNTOUCHED and any(obstacles)):
            raise NotCompared(next(filter(None, obstacles)))
        attempts = [attempt for attempt, obstacle in zip(attempts, obstacles) if not obstacle]
        # An overflow on one side alone is chance.
        attempts = [own for own in attempts if not (own.step.first.is_skipped or own.card.first.is_skipped)]
        if not attempts:
            raise NotCompared("AMP skipped each update on one side or both. Lower the initial loss scale")
        return Comparison(self.job, experiment, self.precision, attempts)

    def _measure(self, comparison: Comparison, spreads: Spreads) -> None:
        pairs = [(attempt.step, attempt.card) for attempt in comparison.attempts]
        comparison.gaps = gaps_between(pairs, self.job.groups, self.precision, spreads, self._others)
        comparison.spreads = spreads

    def _look(self, comparison: Comparison) -> None:
        """A kink or a sign that rounding tips also moves when the weights are nudged. A fault stays."""
        plain, nudged = self._starts.steps(comparison.experiment), list[list[Step]]()
        self._measure(comparison, {})
        for seed in range(_LOOKS):
            departed = {gap.step for gap in comparison.gaps if gap.departs and gap.phase in (BACKWARD, UPDATE, STATE)}
            if not departed or (seed and len(departed) == len(comparison.attempts) > 1):
                return
            nudges = (sign * nudge_for(self.precision) for sign in (1, -1))
            pair = [replace(comparison.experiment, nudge=nudge, nudge_seed=seed) for nudge in nudges]
            self._starts.need(*pair)
            nudged += map(self._starts.steps, pair)
            self._measure(comparison, spreads_between(plain, nudged))

    def _beside_replicas(self, joined: Comparison, departure: Gap) -> Comparison:
        """They tell a fault from an update that only depends on how the batch is cut, and they name the rank."""
        attempt = joined.attempt_of(departure)
        if (attempt.rung == UNTOUCHED and attempt.wrong_data()) or attempt.cuts_samples():
            return joined
        try:
            apart = self._fair(REPLICAS)
        except NotCompared:
            return joined
        self._measure(apart, joined.spreads)
        if (first := apart.first) is None:
            is_compared = any(
                (own.step, own.phase, own.name) == (departure.step, departure.phase, departure.name)
                or (own.step == departure.step and departure.phase != STATE)
                for own in apart.gaps
            )
            return replace(apart, joined_departure=departure) if is_compared else joined

        def reach(gap: Gap) -> tuple[int, int, bool]:
            return gap.step, PHASES.index(gap.phase), gap.name == LOSS

        is_the_same = (reach(first), first.name, first.rank) == (reach(departure), departure.name, departure.rank)
        says_more = not is_the_same and reach(first) >= reach(departure) and not apart.attempt_of(first).doubt()
        return apart if says_more else joined

    def climb(self, lowest: str = UNTOUCHED) -> Comparison:
        """On the first rung that is fair."""
        rungs = [rung for rung in RUNGS[RUNGS.index(lowest) :] if self.job.obstacle_to(rung) is None]
        if len(self.job.groups) > 1 and rungs[:1] == [UNTOUCHED]:  # most scripts give each rank a batch of a fixed size
            self._starts.need(*map(self._experiment, rungs[:2]))
        reasons, doubted = [], None
        for rung in RUNGS[RUNGS.index(lowest) :]:
            try:
                comparison = self._fair(rung)
            except NotCompared as reason:
                reasons += [str(reason)] * (rung != UNTOUCHED or not rungs[1:])
                continue
            self._look(comparison)
            if (first := comparison.first) is None:
                return comparison
            if doubt := comparison.attempt_of(first).doubt():
                doubted = doubted or doubt
            else:
                return comparison if rung == REPLICAS else self._beside_replicas(comparison, first)
        raise NotCompared(doubted or next(filter(None, reversed(reasons))))

    def schedule_departure(self, comparison: Comparison) -> Gap | None:
        """A rate that is a constant multiple of one card's is the script's choice. Another shape is not."""
        ratios: dict[int, float] = {}
        for step, turn, own, expected in self.rates(comparison) if comparison.experiment.rung == UNTOUCHED else ():
            usual = ratios.setdefault(turn, own / expected) if own and expected else ratios.get(turn, 1)
            if not isclose(own, expected * usual, rel_tol=1e-6):
                return Gap(
                    step, UPDATE, "learning rate", None, abs(own / (expected * usual) - 1) if expected else 1, 1e-6
                )
        return None

    def rates(self, comparison: Comparison) -> list[tuple[int, int, float, float]]:
        """Each step and optimizer, with the job's rate and the one that one card would have taken."""
        job, card = (
            {record.step: record for record in reversed(self._starts[side].of(Rates))}
            for side in (comparison.experiment.job, comparison.experiment)
        )
        # A script may hold its schedule back after an overflow.
        alike = takewhile(lambda step: job[step].is_skipped == card[step].is_skipped, sorted(job.keys() & card.keys()))
        return [
            (step, turn, own, expected)
            for step in alike
            if len(job[step].rates) == len(card[step].rates)
            for turn, (own, expected) in enumerate(zip(job[step].rates, card[step].rates))
            if own is not None and expected is not None
        ]
