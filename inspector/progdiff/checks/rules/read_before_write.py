"""A temporary must be written before it is read."""

from progdiff.analysis.ranks import RankGroup
from progdiff.checks.context import Context
from progdiff.checks.findings import ERROR
from progdiff.checks.rule import Fault, Reports, Rule
from progdiff.ir.kinds import MARKERS, Kind
from progdiff.ir.names import (
    NO_VARIABLE,
    Origin,
    gradient_name,
    has_origin,
)

UNWRITTEN = Fault(
    ERROR,
    "A variable is read, but {problem}",
    "The op finds an empty tensor and the job crashes, or it computes with stale memory.",
    "Restore the op that produces the variable, before its first reader.",
)
_READS_NO_DATA = MARKERS | {Kind.COALESCE, Kind.DECLARE, Kind.FEED}


def _problem(group: RankGroup, name: str, readers: list[int]) -> str | None:
    flow = group.flow
    if any(flow.ops[guard].kind is not Kind.BRANCH for guard in flow.guards_of(readers[0])):
        return None  # a loop carries values over, and a gradient block reads its forward scope
    if name in flow.writers:
        is_fed_then_changed = flow.writers[name][0] == readers[0] and flow.ops[readers[0]].phase == "forward"
        return None if is_fed_then_changed and not has_origin(name, Origin.GENERATED) else "only written later"
    has_gradient = gradient_name(name) in flow.writers
    if group.gradients.routes or not group.main.traits.declares_variables or flow.of_kind(Kind.FEED):
        return (
            "never written"
            if has_origin(name, Origin.GENERATED) or name not in flow.vars or (has_gradient and group.is_stage)
            else None
        )
    return None


def check(context: Context) -> Reports:
    for group in context.groups:
        flow = group.flow
        if group.main.traits.is_recorded:
            continue  # it ran, so whatever it read existed
        for name, value in flow.entry.items():
            var = flow.var(name)
            if var.persistable or var.fed or name == NO_VARIABLE or (name in flow.vars and var.dtype is None):
                continue
            readers = [at for at in flow.consumers.get(value, ()) if flow.ops[at].kind not in _READS_NO_DATA]
            if readers and (problem := _problem(group, name, readers)):
                yield UNWRITTEN.at(group.at(readers[0], *flow.writers.get(name, ())[:1]), name, problem=problem)


RULE = Rule("read-before-write", check)
