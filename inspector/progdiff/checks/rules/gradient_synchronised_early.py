"""A gradient must be complete before it is reduced, also when it is part of a fused buffer."""

from progdiff.checks import replicas
from progdiff.checks.context import Context
from progdiff.checks.findings import ERROR
from progdiff.checks.rule import Fault, Reports, Rule
from progdiff.ir import operands
from progdiff.ir.kinds import Kind

EARLY = Fault(
    ERROR,
    "A gradient is synchronised before its last write",
    "What is written later stays local to each rank, so the replicas drift apart.",
    "Move the reduction after the last op that writes the gradient, or any member of its buffer.",
)


def check(context: Context) -> Reports:
    for group in context.groups:
        flow, reported = group.flow, set[tuple[int, str]]()
        for position, parameters in sorted(group.gradients.carried.items()):
            for name in flow.with_members(operands.data_inputs(flow.ops[position])):
                later = [
                    writer
                    for writer in flow.writers.get(name, ())
                    if writer > position
                    and flow.ops[writer].phase == "backward"
                    and (flow.ops[writer].kind in (Kind.GRADIENT, Kind.ADD) or not flow.works_in_place(writer))
                    and flow.ops[writer].kind not in (Kind.CONSTANT, Kind.FILL)
                ]
                parameter = group.gradients.owner.get(name) or (parameters[0] if len(parameters) == 1 else name)
                reduced_again = (
                    later and replicas.reductions_by_parameter(group.main).get(parameter, [0])[-1] > later[-1]
                )
                if later and not reduced_again:
                    reported.add((position, parameter))
                    yield EARLY.at(group.at(position, later[-1]), parameter)
        for route in group.gradients.routes:
            reduced = [replicas.reductions_on(group, branch) for branch in route.branches]
            if any(reduced) and not all(reduced):
                position, missed = next(filter(None, reduced))[0], route.branches[reduced.index([])]
                if (
                    (position, route.parameter) not in reported
                    and missed.source >= 0
                    and flow.ops[missed.source].phase == "backward"
                ):
                    yield EARLY.at(group.at(position, missed.source), route.parameter)


RULE = Rule("gradient-synchronised-early", check)
