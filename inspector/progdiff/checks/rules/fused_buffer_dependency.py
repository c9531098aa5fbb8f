"""The executor orders ops by variable name, so a buffer's members need an explicit link to its all-reduce."""

from progdiff.checks.context import Context
from progdiff.checks.findings import ERROR
from progdiff.checks.rule import Fault, Reports, Rule
from progdiff.ir import operands
from progdiff.ir.kinds import MARKERS, REDUCTIONS, Kind

UNLINKED = Fault(
    ERROR,
    "A member of a fused buffer is read with no dependency on the buffer's all-reduce",
    "The executor may run the reader first, on this rank's own gradient.",
    "Add a `depend` op from the buffer to the member after the all-reduce.",
)


def check(context: Context) -> Reports:
    for group in context.groups:
        flow = group.flow
        if not group.main.traits.is_reordered or group.main.legacy or group.runs_by_role:
            continue  # these run in program order
        for position in flow.of_kind(*REDUCTIONS):
            op = flow.ops[position]
            buffer = next(iter(operands.data_outputs(op)), "")
            if buffer not in flow.members or not operands.is_asynchronous(op):
                continue
            syncs = [
                at
                for at in flow.of_kind(Kind.SYNC_COMM)
                if at > position and operands.ring_of(flow.ops[at]) == operands.ring_of(op)
            ]
            for member in flow.members[buffer]:
                versions = (
                    value
                    for writer in flow.writers[member]
                    for value in flow.writes[writer]
                    if flow.name[value] == member
                )
                readers = sorted(
                    at
                    for value in versions
                    for at in flow.consumers.get(value, ())
                    if at > position and flow.ops[at].kind not in MARKERS
                )
                if readers and buffer not in flow.ops[readers[0]].input_names and not (syncs and syncs[0] < readers[0]):
                    data_readers = [at for at in readers if flow.ops[at].kind is not Kind.DEPEND]
                    yield UNLINKED.at(group.at(*data_readers[:1], readers[0], position), member)


RULE = Rule("fused-buffer-dependency", check)
