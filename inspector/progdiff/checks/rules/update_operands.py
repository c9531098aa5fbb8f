"""What an update reads is its own: a gradient in its order and precision, its own state, and every overflow flag."""

from progdiff.analysis.assume.loss import is_close
from progdiff.analysis.ops.gradients import how_it_spoils
from progdiff.analysis.ranks import RankGroup
from progdiff.analysis.state import Update
from progdiff.checks.context import Context
from progdiff.checks.findings import ERROR
from progdiff.checks.measured import equals_one_card
from progdiff.checks.rule import Fault, Reports, Rule
from progdiff.ir import operands
from progdiff.ir.gradients import Route
from progdiff.ir.kinds import Kind
from progdiff.ir.names import base_name

SPOILT = Fault(
    ERROR,
    "A gradient is {how} by {op} on its way to the update",
    "The update is not the gradient's.",
    "Take that op out, or undo it before the update.",
)
SHARED_STATE = Fault(
    ERROR,
    "The updates of two parameters write the same optimizer state",
    "Each is moved by the other's gradients.",
    "Give each parameter its own moments and counters.",
)
FLAG_OVERWRITTEN = Fault(
    ERROR,
    "An overflow flag is overwritten before anything reads it",
    "An overflow in those gradients alone is applied to the weights.",
    "Give each check its own flag, and combine them.",
)
OTHER_COUNT = Fault(
    ERROR,
    "Gradients are merged over {period} steps, and their sum is divided by {divisor:g}",
    "Every update is {factor:.3g} times the mean.",
    "Give the counter and the average one k.",
)


def _check_way(group: RankGroup, update: Update) -> Reports:
    passed = sorted({at for term in update.terms if term.owner for at in term.trail})
    for how in ("rounded", "reordered"):
        places = [at for at in passed if how_it_spoils(group.flow, at) == how]
        if places and (how == "rounded" or len(places) == 1):  # a second reordering may undo the first
            op = group.flow.ops[places[0]].type
            yield SPOILT.at(group.at(places[0], update.position), update.parameter, how=how, op=op)


def _check_count(group: RankGroup, route: Route, ranks: int) -> Reports:
    """A weight on the loss may hide this from the gradient's factor."""
    flow, block = group.flow, group.flow.ops[route.update].block
    period = group.schedules[block].period if block else None
    accumulators = {branch.accumulator for branch in route.branches}
    scales = [at for at in route.steps if flow.ops[at].kind is Kind.SCALE and flow.ops[at].block == block]
    scales = [at for at in scales if not accumulators.isdisjoint(flow.ops[at].output_names) and flow.scale_factor(at)]
    if period and period > 1 and len(scales) == 1:
        divisor = 1 / (flow.scale_factor(scales[0]) or 1)
        may_be_for_ranks = (
            count * share for count in (1, period) for share in range(1, ranks + 1) if not ranks % share
        )
        if not any(is_close(divisor, allowed) for allowed in may_be_for_ranks):
            details = {"period": period, "divisor": divisor, "factor": period / divisor}
            yield OTHER_COUNT.at(group.at(*scales, route.update), route.parameter, **details)


def _check_state(group: RankGroup) -> Reports:
    flow, writer_of = group.flow, dict[str, int]()
    for at in flow.of_kind(Kind.UPDATE):
        op, parameters = flow.ops[at], operands.updated_parameters(flow.ops[at])
        for name in (name for name in op.output_names if name in op.input_names and name not in parameters):
            first = writer_of.setdefault(name, at)
            is_as_large = (flow.var(name).elements or 0) > 1 or name in operands.operand(op, "step count")
            if (
                is_as_large
                and operands.updated_parameters(flow.ops[first]) != parameters
                and not op.attrs.get("use_global_beta_pow")
            ):
                yield SHARED_STATE.at(group.at(at, first), parameters[0])


def _check_flags(group: RankGroup) -> Reports:
    flow = group.flow
    for at in flow.of_kind(Kind.UNSCALE):
        for value in (
            value for value in flow.writes[at] if flow.name[value] in operands.result(flow.ops[at], "overflow")
        ):
            later = [writer for writer in flow.writers[flow.name[value]] if writer > at]
            if later and flow.ops[later[0]].kind is Kind.UNSCALE and not flow.consumers.get(value):
                yield FLAG_OVERWRITTEN.at(group.at(later[0], at), base_name(flow.ops[at].inputs["X"][0]))


def check(context: Context) -> Reports:
    for group in (group for group in context.groups if group.main.traits.has_stable_names):
        for update in context.states[group].updates if group in context.states else ():
            yield from _check_way(group, update)
        for route in group.gradients.routes:
            yield from _check_count(group, route, len(context.job.ranks)) if len(context.job.ranks) > 1 else ()
        yield from _check_state(group)
        yield from _check_flags(group)


RULE = Rule("update-operands", check, is_refuted=equals_one_card)
