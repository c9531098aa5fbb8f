"""A strategy that was asked for must have left its mark."""

from progdiff.checks.context import Context
from progdiff.checks.findings import ERROR
from progdiff.checks.rule import Fault, Reports, Rule, Skipped
from progdiff.ir.traffic import messages_of
from progdiff.strategies.marks import detect
from progdiff.strategies.registry import all_strategies

NO_MARK = Fault(
    ERROR,
    "{name} was requested in {origin}, but left no mark on the program",
    "The job trains without it.{reason}",
    "{fix}",
)
_FIND_OUT = "`progdiff run VARIANT --build-only` or `progdiff capture` reports why Fleet dropped it."


def check(context: Context) -> Reports:
    if context.request is None:
        yield Skipped("nothing says which strategies were requested (see --expect)")
        return
    detected = detect(context.job)
    run = context.job.run or {}
    # Where no dump can show a strategy, the run saw whether Paddle was given it.
    seen = run.get("strategies", {}).get("applied", ()) if run.get("mode") in ("eager", "pir") else ()
    dropped = {item.get("name"): item for item in run.get("strategies", {}).get("dropped", ())}
    for name, settings in context.request.strategies.items():
        strategy = all_strategies().get(name)
        if strategy is None or name in detected or not strategy.requestable or not strategy.is_expected(settings):
            continue
        if name in seen and (run.get("mode") == "eager" or strategy.is_half_precision):
            continue
        if (
            name not in dropped
            and any(group.is_stage for group in context.groups)
            and not context.communicators.is_whole_job
        ):
            yield Skipped("a strategy's marks may be on a pipeline stage that is absent")
        elif (
            name == "fuse_all_reduce_ops"
            and not any(messages_of(group.main) for group in context.groups)
            and any(group.main.legacy for group in context.groups)
        ):
            yield Skipped("Paddle 2.4 and earlier fuse all-reduces at run time, outside the dump")
        else:
            record = dropped.get(name, {})
            reason = f" {record['reason']}." if record.get("reason") else ""
            places = [
                place
                for group in context.groups
                for route in group.gradients.routes[:1]
                for place in group.at(route.update)
            ]
            yield NO_MARK.at(
                places, name=name, origin=context.request.origin, reason=reason, fix=record.get("fix") or _FIND_OUT
            )


RULE = Rule("strategy-not-applied", check)
