"""How a job differs from its pin: in ops, collectives, values and findings."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import NamedTuple

from progdiff.artifacts.result import Setting, settings_that_differ
from progdiff.diff.values import ValueDiff, between_runs
from progdiff.ir.job import Job
from progdiff.ir.run import RunRecord
from progdiff.ir.values import BATCH, WEIGHTS, Gap, difference_in_words, layer_of, percent, tensor_in_words
from progdiff.pins.ops import changed_ops
from progdiff.pins.pin import Known, Pinned

#: A departure from one card is measured anew in each run, and so may grow by this factor.
_GROWTH_BY_CHANCE = 1.25


class Change(NamedTuple):
    #: status, ops, collectives, values or findings
    kind: str
    message: str
    layer: str | None = None
    phase: str | None = None
    line: str | None = None


@dataclass
class Held:
    """One variant beside what it was."""

    variant: str
    changes: list[Change] = field(default_factory=list)
    #: Arguments, flags, variables, libraries, the machine and the cost.
    settings: list[Setting] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    #: Why it cannot be said whether the job is as it was.
    doubt: str | None = None


def _collectives(before: Pinned, now: Pinned) -> Iterator[Change]:
    for rank in before.collectives.keys() & now.collectives.keys():
        pairs = zip_longest(before.collectives[rank], now.collectives[rank], fillvalue="nothing")
        if unlike := next((pair for pair in pairs if pair[0] != pair[1]), None):
            yield Change("collectives", f"rank {rank} runs {unlike[1]} where it ran {unlike[0]}")
            return


def _first_gap(diff: ValueDiff) -> Gap | None:
    """What a step is given comes before what it makes of that. Later weights only follow from the first update."""
    given = [gap for gap in map(diff.first_given, (WEIGHTS, BATCH)) if gap]
    given = [gap for gap in given if gap.phase == BATCH or gap.step == diff.tensors[0].step]
    return min([*given, *filter(None, [diff.first])], key=lambda gap: gap.step, default=None)


def _value_change(gap: Gap, run: RunRecord) -> Change:
    paths = run.get("parameter_paths", {})
    lines = (own.get("line") for own in run.get("values", ()) if paths.get(own["name"], own["name"]) == gap.name)
    size = difference_in_words(gap.gap)
    when = "at the start of" if gap.phase in (WEIGHTS, BATCH) else f"in the {gap.phase} phase of"
    message = f"{tensor_in_words(gap.phase, gap.name)} differs {size} {when} step {gap.step}"
    return Change("values", message, layer_of(gap.phase, gap.name), gap.phase, next(filter(None, lines), None))


def _findings(before: list[Known], now: list[Known]) -> Iterator[Change]:
    for finding in now:
        alike = [
            old
            for old in before
            if (old.rule, old.severity, old.what) == (finding.rule, finding.severity, finding.what)
        ]
        if not alike:
            yield Change("findings", f"a new finding: {finding.rule}")
        elif all(finding.count > old.count or finding.size > _GROWTH_BY_CHANCE * old.size for old in alike):
            was, has = (percent(own.size) if own.size else f"{own.count} tensors" for own in (alike[0], finding))
            yield Change("findings", f"the finding {finding.rule} has grown from {was} to {has}")


def _settings(before: Pinned, now: Pinned) -> list[Setting]:
    sides = [{name: text for part in own.setting.values() for name, text in part.items()} for own in (before, now)]
    costs = [{name: f"{figure:,}" for name, figure in own.cost.items()} for own in (before, now)]
    return (settings_that_differ(*sides) if all(sides) else []) + settings_that_differ(*costs)


def values_change(before: Pinned, now: Pinned, exact: bool) -> Gap | None:
    return _first_gap(between_runs(before.as_run, now.as_run, exact))


def compare(variant: str, before: Pinned, now: Pinned, job: Job, exact: bool) -> Held:
    held = Held(variant, settings=_settings(before, now))
    if (before.status, before.ranks) != (now.status, now.ranks):
        was, has = (f"{own.status} on {own.ranks} ranks" for own in (before, now))
        if now.status in ("trained", "built") and before.status in ("trained", "built"):
            held.doubt = f"the job was {was}, and is {has}; run it as it was run"
        else:
            held.changes.append(Change("status", f"the job was {was}, and now its status is {now.status}"))
        return held
    values = between_runs(before.as_run, now.as_run)
    in_bits = between_runs(before.as_run, now.as_run, exact=True) if exact or values.unlike else values
    obstacle, gap_in_bits = in_bits.obstacle if exact else None, _first_gap(in_bits)
    held.notes += [f"bit for bit means little here: {obstacle}"] if obstacle else []
    gap = gap_in_bits if exact and not obstacle else _first_gap(values)
    held.changes += [_value_change(gap, job.run or {})] if gap else []
    held.changes += [Change("ops", *own) for own in changed_ops(before, now, job)]
    held.changes += [*_collectives(before, now), *_findings(before.findings, now.findings)]
    if obstacle and not held.changes and gap_in_bits:
        held.doubt = f"the values differ only within rounding, and {obstacle}"
    if values.unlike and not held.changes and gap_in_bits:
        held.doubt = f"the losses or parameters differ, by rounding or more: {values.unlike}. Run it as it was run"
    elif now.status == "trained" and not (held.changes or values.tensors or values.unlike):
        held.doubt = "the two runs have no values in common"
    if gone := {own.rule for own in before.findings} - {own.rule for own in now.findings}:
        held.notes.append(f"no longer found: {', '.join(sorted(gone))}. Pin it again to keep that")
    return held
