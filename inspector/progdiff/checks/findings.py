"""What the rules report, as plain data."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from progdiff.analysis.communicators import Communicators
from progdiff.analysis.ranks import Place
from progdiff.ir.job import Job
from progdiff.ir.program import Op, Program
from progdiff.ir.run import CoverageRecord

ERROR, WARNING, NOTE = SEVERITIES = ("error", "warning", "note")
MEASURED, INFERRED = "measured", "inferred"


class Blame(NamedTuple):
    """The pass that a finding goes back to."""

    name: str
    did: str
    source: str | None = None

    def __str__(self) -> str:
        return f"{self.name} {self.did}" + (f", at {self.source}" if self.source else "")


@dataclass
class Finding:
    """One fault, however many variables and ranks have it. `places[0]` is the first bad op."""

    rule: str
    severity: str
    #: What is wrong. It names no variable, so that the same fault on many of them is one finding.
    what: str
    effect: str
    fix: str
    ranks: list[int] = field(default_factory=list)
    variables: list[str] = field(default_factory=list)
    places: list[Place] = field(default_factory=list)
    #: Whether a run showed it, or it was read from the programs.
    evidence: str = INFERRED
    blame: Blame | None = None

    @property
    def scope(self) -> str:
        """The variables and ranks concerned."""
        more = len(self.variables) - 1
        named = self.variables[0] + (f" and {more:,} more" if more else "") if self.variables else ""
        return "; ".join(filter(None, (named, rank_list(self.ranks))))

    @property
    def message(self) -> str:
        return f"{self.what} ({self.scope}). {self.effect}" if self.scope else f"{self.what}. {self.effect}"


@dataclass
class Coverage:
    """How many parameters the job trains, and why each of those that were not verified was not."""

    parameters: int = 0
    unverified: dict[str, str] = field(default_factory=dict)
    #: What was taken for granted, by name.
    assumptions: dict[str, str] = field(default_factory=dict)

    @property
    def verified(self) -> int:
        return self.parameters - len(self.unverified)

    def as_record(self) -> CoverageRecord:
        unverified = [{"name": name, "reason": reason} for name, reason in self.unverified.items()]
        assumptions = [{"name": name, "text": text} for name, text in self.assumptions.items()]
        return {
            "parameters": self.parameters,
            "verified": self.verified,
            "unverified": unverified,
            "assumptions": assumptions,
        }


@dataclass
class CheckResult:
    job: Job
    findings: list[Finding]
    #: Why checks could not be made, each with the rules that it held back.
    skipped: dict[str, list[str]]
    coverage: Coverage = field(default_factory=Coverage)
    #: How each of an op's results lies on the ranks, in words.
    placements: Callable[[Program, Op], dict[str, str]] = field(default=lambda program, op: {}, repr=False)

    @cached_property
    def communicators(self) -> Communicators:
        return Communicators(self.job)

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == ERROR]


def rank_list(ranks: Iterable[int]) -> str:
    """`rank 3`, or `ranks 0-5, 8`."""
    ordered = sorted(set(ranks))
    runs: list[list[int]] = []
    for rank in ordered:
        if runs and runs[-1][-1] == rank - 1:
            runs[-1].append(rank)
        else:
            runs.append([rank])
    listed = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"{'ranks' if len(ordered) > 1 else 'rank'} {listed}" if ordered else ""
