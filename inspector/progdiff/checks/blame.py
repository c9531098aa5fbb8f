"""Which of Paddle's passes brought a fault in, or was due and did not run."""

from dataclasses import replace

from progdiff.checks.findings import ERROR, INFERRED, Blame, Finding
from progdiff.ir.job import Job
from progdiff.ir.kinds import COMMUNICATION
from progdiff.ir.passes import SCRIPT, History
from progdiff.readers.passes import history_of
from progdiff.strategies.registry import all_strategies

#: These find that something is missing, which no op shows. The pass that divides the model owes it.
_OWED_BY_THE_SPLIT = ("global-norm", "overflow-flag")
_SPLITS = ("sharding", "tensor_parallel", "pipeline")


def _meta_optimizer(strategy: str) -> str:
    return all_strategies()[strategy].meta_optimizer or strategy


def _due(job: Job, finding: Finding, history: History) -> Blame | None:
    dropped = [own["name"] for own in (job.run or {}).get("strategies", {}).get("dropped", ())]
    is_static = (job.run or {}).get("mode") == "static"
    if finding.rule == "strategy-not-applied" and is_static:
        due = [name for name in all_strategies() if name in finding.what.replace(",", " ").split()]
    elif finding.rule == "gradient-not-synchronised" and is_static:
        has_run = any(_meta_optimizer(name) in history.names for name in (*_SPLITS, "data_parallel"))
        due = [] if has_run else [*(name for name in dropped if name in _SPLITS), "data_parallel"]
    else:
        return None
    return Blame(_meta_optimizer(due[0]), "was due, and did not run") if due else None


def _blame(job: Job, finding: Finding) -> Blame | None:
    places = [place for place in finding.places if place.program == "main"]
    if (history := history_of(job, places[0].rank if places else min(job.ranks, default=0))) is None:
        return None
    if due := _due(job, finding, history):
        return due
    places = [place for place in places if place.rank == places[0].rank]
    if finding.rule in _OWED_BY_THE_SPLIT and not any(place.op.kind in COMMUNICATION for place in places):
        splitter = next((one for name in _SPLITS for one in history.passes if one.name == _meta_optimizer(name)), None)
        if splitter:
            return Blame(splitter.name, "is in charge of the split, and left this as it was", splitter.source)
    if finding.rule == "read-before-write" and (
        removers := [name for names in history.removers.values() for name in names]
    ):
        last = next(one for one in reversed(history.passes) if one.name in removers)
        return Blame(last.name, "pruned the program, and left this op in", last.source)
    touches = history.touches(places[0].op) if places and finding.evidence == INFERRED else []
    if not touches:
        return None
    # What a strategy has added is its own, whoever renames its operands later.
    is_strategys = touches[0][0].name.endswith("Optimizer") or "pass" in touches[0][0].name
    one, op = touches[0] if is_strategys else touches[-1]
    did = "wrote it" if one.name == SCRIPT else "added it" if one is touches[0][0] else "changed it"
    return Blame(one.name, did, op.source if one is touches[0][0] and op.source else one.source)


def with_blame(job: Job, findings: list[Finding]) -> list[Finding]:
    """What a run has measured follows from the one pass that all inferred errors have, if there is one."""
    if (job.run or {}).get("mode") not in ("static", "pir"):
        return findings
    blamed = [replace(finding, blame=_blame(job, finding)) for finding in findings]
    causes = {own.blame.name: own.blame for own in blamed if own.blame and own.severity == ERROR}
    cause = next(iter(causes.values())) if len(causes) == 1 else None
    return [replace(own, blame=cause) if own.rule in ("replica-drift", "equivalence") else own for own in blamed]
