"""A recomputed op must not update persistent state a second time."""

from progdiff.checks.context import Context
from progdiff.checks.findings import WARNING
from progdiff.checks.rule import Fault, Reports, Rule
from progdiff.ir.lineage import lineage_of

RUNS_TWICE = Fault(
    WARNING,
    "{op} keeps state, and recompute runs it twice",
    "Its running statistics move twice in each step, which changes evaluation results.",
    "Place checkpoints so that this op is outside every recomputed segment.",
)


def check(context: Context) -> Reports:
    for group in context.groups:
        flow = group.flow
        for copy, original in lineage_of(group.main).original.items():
            op = flow.ops[copy]
            state = [name for name in op.output_names if name in flow.persistent and name in op.input_names]
            if state and not (op.attrs.get("is_test") or op.attrs.get("use_global_stats")):
                yield RUNS_TWICE.at(group.at(copy, original), state[0], op=op.type)


RULE = Rule("recompute-stateful", check)
