"""Where a program manages streams by hand, the compute and communication streams must wait for each other."""

from progdiff.analysis.ranks import RankGroup
from progdiff.checks.context import Context
from progdiff.checks.findings import ERROR
from progdiff.checks.rule import Fault, Reports, Rule
from progdiff.ir import operands
from progdiff.ir.kinds import COMMUNICATION, CONTROL, MARKERS, Kind
from progdiff.ir.names import is_borrowed
from progdiff.ir.program import Op
from progdiff.ir.traffic import rings_of
from progdiff.strategies.gradient_merge import merge_accumulators

_RACE = "The two streams race, so results change from run to run."
READ_TOO_SOON = Fault(
    ERROR,
    "The result of an asynchronous collective is read before its ring is synchronised",
    _RACE,
    "Put a c_sync_comm_stream for the ring between the collective and the reader, or set use_calc_stream.",
)
NOT_AWAITED = READ_TOO_SOON._replace(
    what="The result of a collective with sync_op=False is read before its task is waited for",
    fix="Call wait() on the task that the collective returns. CPU ranks hide this race, since there it ends at once.",
)
SENT_TOO_SOON = Fault(
    ERROR,
    "An asynchronous collective reads a tensor that the compute stream may still be writing",
    _RACE,
    "Put a c_sync_calc_stream between the writer and the collective, or set use_calc_stream.",
)
_NO_DATA = MARKERS | CONTROL | {Kind.DEPEND, Kind.COALESCE}


def _is_by_hand(group: RankGroup, position: int) -> bool:
    """From 2.5 the executor orders streams for one op only, and not in gradient merge's block or a pipeline."""
    is_merged = group.flow.ops[position].block and merge_accumulators(group.main)
    return bool(
        group.main.legacy or group.runs_by_role or is_merged or not group.flow.ops[position].spec.is_ordered_by_executor
    )


def _changes_its_tensor(group: RankGroup, op: Op) -> bool:
    """The root of a broadcast only reads."""
    if op.kind is not Kind.BROADCAST or any(is_borrowed(name) for name in op.output_names):
        return True
    created = rings_of(group.startup).get(operands.ring_of(op)) if group.startup else None
    return created is not None and created.place != operands.root_of(op)


def check(context: Context) -> Reports:
    for group in context.groups:
        flow, is_eager = group.flow, group.main.traits.is_recorded
        if not group.main.traits.shows_stream_syncs or not any(
            operands.is_asynchronous(flow.ops[at]) for at in flow.of_kind(*COMMUNICATION)
        ):
            continue
        in_flight: dict[str, int] = {}
        computing: dict[str, int] = {}
        for position, op in enumerate(flow.ops):
            if op.kind is Kind.SYNC_COMPUTE:
                computing.clear()
            elif op.kind is Kind.SYNC_COMM:
                ring = operands.ring_of(op)
                in_flight = {name: at for name, at in in_flight.items() if operands.ring_of(flow.ops[at]) != ring}
            elif op.kind in COMMUNICATION and operands.is_asynchronous(op):
                for name in flow.with_members(operands.data_inputs(op)):
                    if name in computing and not is_eager and _is_by_hand(group, position):
                        yield SENT_TOO_SOON.at(group.at(position, computing.pop(name)), name)
                if _changes_its_tensor(group, op):
                    in_flight.update(dict.fromkeys(flow.with_members(operands.data_outputs(op)), position))
            elif op.kind not in _NO_DATA:
                for name in (flow.name[value] for value in flow.reads[position]) if in_flight else ():
                    if name in in_flight and (is_eager or _is_by_hand(group, in_flight[name])):
                        yield (NOT_AWAITED if is_eager else READ_TOO_SOON).at(
                            group.at(position, in_flight.pop(name)), name
                        )
                for value in flow.writes[position]:
                    computing[flow.name[value]] = position


RULE = Rule("stream-sync", check)
