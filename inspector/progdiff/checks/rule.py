"""The interface of a rule."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from progdiff.analysis.ranks import Place
from progdiff.checks.context import Context
from progdiff.checks.findings import INFERRED
from progdiff.ir.run import RunRecord


class Fault(NamedTuple):
    """A kind of thing that a rule finds."""

    severity: str
    what: str
    effect: str
    fix: str

    def at(self, places: list[Place], variable: str | None = None, **details: object) -> "Occurrence":
        """An occurrence, with the details filled into the wording."""
        what, effect, fix = (text.format(**details) for text in self[1:])
        return Occurrence(Fault(self.severity, what, effect, fix), places, variable)

    def graded(self, severity: str) -> "Fault":
        return self._replace(severity=severity)


class Occurrence(NamedTuple):
    fault: Fault
    places: list[Place]
    variable: str | None
    #: Ranks that have it, though no place names them.
    ranks: tuple[int, ...] = ()

    def on(self, ranks: list[int]) -> "Occurrence":
        return self._replace(ranks=tuple(ranks))


class Skipped(NamedTuple):
    """The evidence that a check lacked."""

    reason: str


def withdrawn(occurrence: Occurrence) -> Skipped:
    what = occurrence.fault.what
    return Skipped(f"withdrawn, since the run shows otherwise: {what[0].lower()}{what[1:]}")


Reports = Iterator[Occurrence | Skipped]


@dataclass(frozen=True)
class Rule:
    name: str
    check: Callable[[Context], Reports]
    evidence: str = INFERRED
    #: Whether a run's measurements show that the rule is wrong in one case.
    is_refuted: Callable[[RunRecord, Occurrence], bool] = lambda run, occurrence: False


NO_STARTUP = Skipped("no startup program")
ONE_RANK = Skipped("only one rank's dump is here")
