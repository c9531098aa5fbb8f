"""Passes, pipelines and `clone(for_test=True)` all go by op_role, so it must say what the op does."""

from progdiff.analysis.ranks import RankGroup
from progdiff.checks.context import Context
from progdiff.checks.findings import ERROR, WARNING
from progdiff.checks.rule import Fault, Reports, Rule
from progdiff.ir.kinds import COMMUNICATION, MARKERS, Kind
from progdiff.ir.lineage import lineage_of
from progdiff.ir.program import LOSS
from progdiff.ir.traffic import phase_order

_FIX = "Give the op the role of the phase that it belongs to."
WRONG_ROLE = Fault(
    WARNING,
    "{kind} has the {role} role",
    "Passes that go by role misplace it, and clone(for_test=True) keeps or drops it wrongly.",
    _FIX,
)
MISSCHEDULED = Fault(
    ERROR,
    "{kind} has the {role} role",
    "A pipeline runs ops by role, so it runs at the wrong time, or the wrong number of times.",
    _FIX,
)
READS_THE_FUTURE = Fault(
    ERROR,
    "A pipeline op with the {role} role reads what the {later} phase writes",
    "The pipeline runs the reader first, on a missing or stale value.",
    _FIX,
)


def _model_ops(group: RankGroup) -> set[int]:
    """The ops that the loss is computed from."""
    flow = group.flow
    pending = [at for at, op in enumerate(flow.ops) if op.role == LOSS]
    reached = set(pending)
    while pending:
        new = set(flow.suppliers(pending.pop())) - reached
        reached |= new
        pending += new
    return reached - lineage_of(group.main).original.keys()


def _misplaced(group: RankGroup) -> dict[int, str]:
    flow = group.flow
    wrong = {at: "An optimizer op" for at in flow.of_kind(Kind.UPDATE) if flow.ops[at].phase != "optimize"}
    trains = bool(group.gradients.seed_steps or group.runs_by_role)
    wrong |= {at: "A gradient op" for at in flow.of_kind(Kind.GRADIENT) if flow.ops[at].phase != "backward" and trains}
    # A reduction that the user wrote has the forward role, which matters only where ops run by role.
    wrong |= {
        at: "A gradient's reduction"
        for at in group.gradients.carried
        if flow.ops[at].phase in ("forward", "lr") and group.runs_by_role
    }
    accumulations = (branch.accumulation for branch in group.gradients.accumulators.values())
    wrong |= {
        at: "A gradient's accumulation"
        for at in accumulations
        if at and flow.ops[at].phase != "backward" and group.runs_by_role
    }
    # A loss may hold a gradient penalty, whose ops are rightly backward.
    model = _model_ops(group)
    if not any(flow.ops[at].kind is Kind.GRADIENT for at in model):
        wrong |= {
            at: "An op of the forward pass"
            for at in model
            if flow.ops[at].phase in ("backward", "optimize") and flow.ops[at].kind not in COMMUNICATION
        }
    return {
        at: kind
        for at, kind in sorted(wrong.items())
        if flow.ops[at].role is not None and not flow.ops[at].role_inferred
    }


def check(context: Context) -> Reports:
    for group in context.groups:
        flow, wrong = group.flow, _misplaced(group) if not group.main.traits.is_recorded else {}
        for position, kind in wrong.items():
            op = flow.ops[position]
            fault = MISSCHEDULED if group.is_stage else WRONG_ROLE
            yield fault.at(group.at(position), next(iter(op.output_names), None), kind=kind, role=op.phase)
        for position, op in enumerate(flow.ops if group.runs_by_role else ()):
            if op.kind in MARKERS or op.kind is Kind.COALESCE or op.block or position in wrong:
                continue
            for value in flow.reads[position]:
                writer = flow.producer[value]
                if (
                    writer >= 0
                    and writer not in wrong
                    and not flow.ops[writer].block
                    and phase_order(flow.ops[writer]) > phase_order(op)
                ):
                    yield READS_THE_FUTURE.at(
                        group.at(position, writer), flow.name[value], role=op.phase, later=flow.ops[writer].phase
                    )


RULE = Rule("op-role", check)
