"""Runs the rules over a job and merges what they report."""

import importlib
import pkgutil
from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import cache

import progdiff.checks.rules
from progdiff.checks.blame import with_blame
from progdiff.checks.context import Context
from progdiff.checks.coverage import coverage_of
from progdiff.checks.findings import INFERRED, MEASURED, SEVERITIES, CheckResult, Coverage, Finding
from progdiff.checks.rule import Fault, Occurrence, Reports, Rule, Skipped, withdrawn
from progdiff.errors import unknown_name
from progdiff.ir.job import REFERENCE, Job, Request
from progdiff.readers.load import require_single
from progdiff.strategies.registry import strategy_named

#: Beyond the first rank of a finding, one op for each rank is kept.
MAX_PLACES = 1000
#: The rules that also hold for a program that trains nothing.
_FOR_ANY_PROGRAM = ("collective-mismatch", "send-recv-mismatch", "wait-cycle", "ring-setup", "conditional-collective")


@cache
def all_rules() -> dict[str, Rule]:
    modules = pkgutil.iter_modules(progdiff.checks.rules.__path__, "progdiff.checks.rules.")
    rules: list[Rule] = [importlib.import_module(module.name).RULE for module in modules]
    return {rule.name: rule for rule in rules}


def _obstacle(job: Job) -> str | None:
    """Why nothing can be inferred from the programs."""
    if not job.programs:
        return "there are no dumps"
    if any(program.partial for program in job.programs):
        return "a dump is partial"  # what was cut off would look like a fault to every rule
    if any(program.is_global_view for program in job.programs):
        return "a trace of semi-automatic tensors does not show how Paddle moves their parts"
    return None


def check(
    job: Job, request: Request | None = None, select: Collection[str] = (), ignore: Collection[str] = ()
) -> CheckResult:
    for name in (*select, *ignore):
        if name not in all_rules():
            raise unknown_name("rule", name, all_rules())
    rules = [rule for name, rule in all_rules().items() if (name in select or not select) and name not in ignore]
    result = CheckResult(require_single(job), [], {})
    context = Context(job, request or job.request)
    if obstacle := _obstacle(job):
        result.skipped[obstacle] = [
            rule.name for rule in rules if rule.evidence == INFERRED or not (job.run or job.launch)
        ]
        rules = [rule for rule in rules if rule.name not in result.skipped[obstacle]]
    elif not context.mains:
        result.skipped["no main program"] = ["the rules about training steps"]
    others = {name: Context(_as_main(job, name), None, job) for name in job.other_names if name != REFERENCE}
    for rule in rules:
        reports = list(rule.check(context))
        for name, other in others.items() if rule.evidence == INFERRED else ():
            if rule.name in _FOR_ANY_PROGRAM or any(group.gradients.routes for group in other.groups):
                reports += _in_other_program(rule.check(other), name)
        occurrences: dict[Fault, list[Occurrence]] = {}
        for report in reports:
            if isinstance(report, Occurrence) and job.run and rule.is_refuted(job.run, report):
                report = withdrawn(report)
            if isinstance(report, Skipped):
                if rule.name not in result.skipped.setdefault(report.reason, []):
                    result.skipped[report.reason].append(rule.name)
            else:
                occurrences.setdefault(report.fault, []).append(report)
        result.findings += [_merge(rule, fault, alike, job) for fault, alike in occurrences.items()]
    result.findings = with_blame(job, result.findings)
    result.findings.sort(key=lambda finding: SEVERITIES.index(finding.severity))
    if obstacle and not any(program.partial for program in job.programs):
        names = sorted({name for group in context.groups for name in group.gradients.computed})
        result.coverage = Coverage(len(names), dict.fromkeys(names, obstacle))
    elif any(rule.evidence == INFERRED for rule in rules):
        result.coverage, result.placements = coverage_of(context, result.findings), context.placements
    return result


def measured_findings(job: Job) -> list[Finding]:
    """What the job's run showed. This needs no analysis of the programs."""
    return (
        check(job, select=[name for name, rule in all_rules().items() if rule.evidence == MEASURED]).findings
        if job.run
        else []
    )


def _as_main(job: Job, name: str) -> Job:
    """The job with another of the script's programs in main's place."""
    programs = [replace(program, name="main") for program in job.named(name).values()]
    return replace(job, programs=programs + list(job.named("startup").values()))


def _in_other_program(reports: Reports, name: str) -> Iterator[Occurrence]:
    for report in reports:
        if isinstance(report, Occurrence) and any(place.program == "main" for place in report.places):
            places = [place._replace(program=name) if place.program == "main" else place for place in report.places]
            fault = report.fault._replace(what=f"{report.fault.what}, in the program {name}")
            yield report._replace(fault=fault, places=places)


def _merge(rule: Rule, fault: Fault, occurrences: list[Occurrence], job: Job) -> Finding:
    places = list(dict.fromkeys(place for occurrence in occurrences for place in occurrence.places))
    ranks = {place.rank for place in places}.union(*(occurrence.ranks for occurrence in occurrences))
    if len(places) > MAX_PLACES:
        first_of_rank = {place.rank: place for place in reversed(places)}
        own = [place for place in places if place.rank == places[0].rank]
        places = list(dict.fromkeys([*own, *(first_of_rank[rank] for rank in sorted(first_of_rank))]))
    variables = list(dict.fromkeys(occurrence.variable for occurrence in occurrences if occurrence.variable))
    return Finding(rule.name, *fault, sorted(ranks) or job.ranks, variables, places, rule.evidence)


def introduced(before: CheckResult, after: CheckResult) -> list[Finding]:
    """The inferred findings of `after` that `before` does not have, and all that its run showed."""
    known = {(old.rule, old.severity, old.what): len(old.variables) for old in before.findings}
    return [
        new
        for new in after.findings
        if new.evidence == MEASURED or known.get((new.rule, new.severity, new.what), -1) < len(new.variables)
    ]


def expected(variant: str | None) -> Request | None:
    """The request that `--expect gm+recompute` makes."""
    if variant is None:
        return None
    names = [part.partition(":")[0] for part in variant.split("+")]
    return Request(
        {strategy_named(name, requestable=False).name: {} for name in names if name != "baseline"}, "--expect"
    )
