"""The first step in which two logs' losses part."""

from contextlib import suppress
from itertools import pairwise
from math import isfinite, isnan

from progdiff.artifacts.losses import END_OF_EPOCH, Logged, LossLog, Step
from progdiff.artifacts.result import DIFFERS, LOSSES, Difference, FileDiff, settings_that_differ
from progdiff.errors import ProgdiffError

_MOST_POINTS = 400
_RATES = ("learning_rate", "lr")
#: They name the run, and do not change it.
_INCIDENTAL = ("logging_dir", "output_dir", "run_name")


def _number(text: str) -> float | None:
    with suppress(ValueError):
        return float(text)
    return None


def _are_equal(name: str, a: str, b: str) -> bool:
    first, second = _number(a), _number(b)
    if "md5" in name or first is None or second is None:
        return a == b
    return first == second or (isnan(first) and isnan(second))


def _unlike(a: Logged, b: Logged) -> dict[str, tuple[str, str]]:
    """Of the values that both have. A rate is told with the losses, and is no difference by itself."""
    in_a, in_b = a.by_name, b.by_name
    both = {name: (in_a[name], in_b[name]) for name in in_a if name in in_b}
    unlike = {name: pair for name, pair in both.items() if not _are_equal(name, *pair)}
    return unlike if unlike.keys() - _RATES else {}


def _interval(log: LossLog) -> int | None:
    """Each loss is a mean or a median over so many steps."""
    steps = (step for step in log.steps if step[1] != END_OF_EPOCH)
    gaps = (later[1] - earlier[1] for earlier, later in pairwise(steps) if later[0] == earlier[0])
    return next(gaps, None)


def _loss_of(logged: Logged) -> float | None:
    losses = {name: text for name, text in logged.by_name.items() if name not in _RATES and "md5" not in name}
    loss = _number(losses.get("loss") or next(iter(losses.values()), ""))
    return loss if loss is not None and isfinite(loss) else None


def _curves(logs: dict[str, LossLog]) -> dict[str, list[tuple[int, float]]]:
    """With epochs, the steps are numbered through."""
    steps = (step for log in logs.values() for _, step in log.steps if step != END_OF_EPOCH)
    per_epoch = max(steps, default=0) + 1
    first_epoch = min(next(iter(log.steps))[0] for log in logs.values())
    curves = {}
    for side, log in logs.items():
        chosen = list(log.steps)[:: len(log.steps) // _MOST_POINTS + 1]
        places = ((epoch - first_epoch) * per_epoch + min(step, per_epoch) for epoch, step in chosen)
        losses = (_loss_of(log.steps[step]) for step in chosen)
        curves[side] = [(at, loss) for at, loss in zip(places, losses) if loss is not None]
    return {side: curve for side, curve in curves.items() if curve}


def _notes(side: str, log: LossLog, common: list[Step]) -> list[str]:
    notes = [f"{side} holds several launches; of a step that comes twice, the last one counts"] * bool(log.restarts)
    if len(log.steps) > len(common):
        span = " to ".join(map(log.name_of, (next(iter(log.steps)), next(reversed(log.steps)))))
        notes.append(f"{side} has {span}; {len(log.steps) - len(common):,} of its steps are not in the other")
    return notes


def compare(a: LossLog, b: LossLog) -> FileDiff:
    intervals, common = (_interval(a), _interval(b)), [step for step in a.steps if step in b.steps]
    if None not in intervals and intervals[0] != intervals[1]:
        raise ProgdiffError(
            "A logs every {} steps and B every {}, and each loss sums up its interval. ".format(*intervals)
            + "Give both the same logging_steps"
        )
    if not common or not (a.steps[common[0]].by_name.keys() & b.steps[common[0]].by_name.keys()) - set(_RATES):
        raise ProgdiffError("the two logs have no step with a loss of the same name in common")
    diff = FileDiff(LOSSES, compared=len(common), curves=_curves({"A": a, "B": b}))
    candidates = (step for step in common if a.steps[step].losses != b.steps[step].losses)
    if first := next((step for step in candidates if _unlike(a.steps[step], b.steps[step])), None):
        told = (
            f"{name} is {pair[0]} in A and {pair[1]} in B"
            for name, pair in _unlike(a.steps[first], b.steps[first]).items()
        )
        diff.differences.append(Difference(a.name_of(first), DIFFERS, "; ".join(told)))
    if a.arguments and b.arguments:
        diff.settings = [own for own in settings_that_differ(a.arguments, b.arguments) if own.name not in _INCIDENTAL]
    diff.notes = _notes("A", a, common) + _notes("B", b, common)
    return diff
