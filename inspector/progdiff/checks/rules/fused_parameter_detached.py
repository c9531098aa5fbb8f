"""A fused parameter must still share memory with the buffer that the optimizer updates."""

from progdiff.checks.context import Context
from progdiff.checks.findings import ERROR
from progdiff.checks.rule import Fault, Reports, Rule
from progdiff.ir.kinds import Kind

DETACHED = Fault(
    ERROR,
    "A parameter no longer aliases its fused buffer",
    "The optimizer updates the buffer, so the parameter silently stops training.",
    "Cast the parameters (amp.decorate at level O2) before fusing them, not after.",
)


def check(context: Context) -> Reports:
    for group in context.groups:
        for position in group.flow.of_kind(Kind.COALESCE):
            detached = group.flow.ops[position].attrs.get("detached")
            for name in detached if isinstance(detached, list) else ():
                yield DETACHED.at(group.at(position), str(name))


RULE = Rule("fused-parameter-detached", check)
