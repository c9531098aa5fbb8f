"""Runs the rules over a job and merges what they report."""

import importlib
import pkgutil
from collections.abc import Collection
from functools import cache

import progdiff.checks.rules
from progdiff.checks.context import Context
from progdiff.checks.findings import SEVERITIES, CheckResult, Finding
from progdiff.checks.rule import Fault, Occurrence, Rule, Skipped
from progdiff.errors import unknown_name
from progdiff.ir.job import Job, Request
from progdiff.readers.load import require_single
from progdiff.strategies.registry import strategy_named

#: Beyond the first rank of a finding, one op for each rank is kept.
MAX_PLACES = 1000


@cache
def all_rules() -> dict[str, Rule]:
    modules = pkgutil.iter_modules(progdiff.checks.rules.__path__, "progdiff.checks.rules.")
    rules: list[Rule] = [importlib.import_module(module.name).RULE for module in modules]
    return {rule.name: rule for rule in rules}


def check(
    job: Job, request: Request | None = None, select: Collection[str] = (), ignore: Collection[str] = ()
) -> CheckResult:
    for name in (*select, *ignore):
        if name not in all_rules():
            raise unknown_name("rule", name, all_rules())
    rules = [rule for name, rule in all_rules().items() if (name in select or not select) and name not in ignore]
    result = CheckResult(require_single(job), [], {})
    if any(program.partial for program in job.programs):
        # What was cut off would look like a fault to every rule.
        result.skipped["a dump is partial"] = [rule.name for rule in rules]
        return result
    context = Context(job, request or job.request)
    if not context.mains:
        result.skipped["no main program"] = ["the rules about training steps"]
    for rule in rules:
        occurrences: dict[Fault, list[Occurrence]] = {}
        for report in rule.check(context):
            if not isinstance(report, Skipped):
                occurrences.setdefault(report.fault, []).append(report)
            elif rule.name not in result.skipped.setdefault(report.reason, []):
                result.skipped[report.reason].append(rule.name)
        result.findings += [_merge(rule, fault, found, job) for fault, found in occurrences.items()]
    result.findings.sort(key=lambda finding: SEVERITIES.index(finding.severity))
    return result


def _merge(rule: Rule, fault: Fault, occurrences: list[Occurrence], job: Job) -> Finding:
    places = list(dict.fromkeys(place for occurrence in occurrences for place in occurrence.places))
    ranks = sorted({place.rank for place in places}) or job.ranks
    if len(places) > MAX_PLACES:
        first_of_rank = {place.rank: place for place in reversed(places)}
        own = [place for place in places if place.rank == places[0].rank]
        places = list(dict.fromkeys([*own, *(first_of_rank[rank] for rank in ranks)]))
    variables = list(dict.fromkeys(occurrence.variable for occurrence in occurrences if occurrence.variable))
    return Finding(rule.name, *fault, ranks, variables, places)


def introduced(before: CheckResult, after: CheckResult) -> list[Finding]:
    """The findings of `after` that `before` does not have."""
    known: dict[tuple[str, ...], int] = {
        (found.rule, found.severity, found.what): len(found.variables) for found in before.findings
    }
    return [
        found
        for found in after.findings
        if known.get((found.rule, found.severity, found.what), -1) < len(found.variables)
    ]


def expected(variant: str | None) -> Request | None:
    """The request that `--expect gm+recompute` makes."""
    if variant is None:
        return None
    names = [part.partition(":")[0] for part in variant.split("+")]
    return Request(
        {strategy_named(name, requestable=False).name: {} for name in names if name != "baseline"}, "--expect"
    )
