"""Paddle's static 1F1B schedule fills every stage before the first backward pass."""

from progdiff.checks.context import Context
from progdiff.checks.findings import ERROR
from progdiff.checks.rule import Fault, Reports, Rule

TOO_FEW = Fault(
    ERROR,
    "The pipeline has {stages} stages but only {count} micro-batch(es)",
    "On GPUs, Paddle's 1F1B schedule refuses to start.",
    "Set accumulate_steps to {stages} or more.",
)


def check(context: Context) -> Reports:
    stages, count, mode = (
        context.setting("pipeline", name) for name in ("stages", "accumulate_steps", "schedule_mode")
    )
    is_too_few = isinstance(stages, int) and isinstance(count, int) and count < stages
    if is_too_few and mode in (None, "1F1B") and any(group.runs_by_role for group in context.groups):
        yield TOO_FEW.at([], stages=stages, count=count)


RULE = Rule("pipeline-schedule", check)
