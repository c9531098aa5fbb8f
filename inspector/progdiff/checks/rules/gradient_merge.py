"""Accumulated gradients are added in full precision, applied once and then reset."""

from progdiff.analysis.assume.loss import is_close
from progdiff.analysis.domain import Term
from progdiff.analysis.ranks import RankGroup
from progdiff.analysis.state import Update
from progdiff.checks.context import Context
from progdiff.checks.findings import ERROR, WARNING
from progdiff.checks.rule import Fault, Reports, Rule
from progdiff.ir.kinds import REDUCTIONS, Kind
from progdiff.ir.names import gradient_name
from progdiff.ir.program import HALF_DTYPES

UNMERGED = Fault(
    ERROR,
    "The optimizer reads the unmerged gradient",
    "Only the last micro-step's gradient is applied; the others are thrown away.",
    "Make the update read the accumulator.",
)
CLEARED_EARLY = Fault(
    ERROR,
    "The loss is divided among {passes} passes, but the gradients are cleared between them",
    "Only the last pass is applied, at 1/{passes} of its size; the others are thrown away.",
    "Call clear_grad() once for each update, after optimizer.step().",
)
NEVER_RESET = Fault(
    ERROR,
    "An accumulator is never reset to zero",
    "Old gradients are applied again at every update.",
    "Fill the accumulator with zeros after the update.",
)
RESET_WRONGLY = Fault(
    ERROR,
    "An accumulator is not reset on the steps that it is applied",
    "Gradients are lost, or applied more than once.",
    "Reset the accumulator under the same condition as the update, and once for all of a pipeline's micro-batches.",
)
HALF_PRECISION = Fault(
    WARNING,
    "Gradients are accumulated in {dtype}",
    "Small gradients are rounded away, and large sums overflow.",
    "Keep the accumulators in float32 (master gradients).",
)
EVERY_STEP = Fault(
    WARNING,
    "Gradients are all-reduced on every micro-step, though they are applied less often",
    "The result is right, but gradient merge saves no communication.",
    "All-reduce the accumulators in the block that applies them.",
)
SUMMED_AGAIN = Fault(
    ERROR,
    "An accumulator is all-reduced on every micro-step",
    "Earlier micro-steps are summed over the ranks again and again.",
    "All-reduce the accumulators in the block that applies them.",
)
SCALED_AGAIN = SUMMED_AGAIN._replace(
    what="An accumulator is averaged on every micro-step",
    effect="Earlier micro-steps are scaled down again and again.",
    fix="Average the accumulators in the block that applies them.",
)


def _check_reset(group: RankGroup, update: int, accumulator: str, accumulation: int) -> Reports:
    flow = group.flow
    aliases = {*flow.with_members((accumulator,)), flow.buffer_of.get(accumulator, accumulator)}
    writers = [at for name in aliases for at in flow.writers.get(name, ())]
    fills = [at for at in writers if flow.ops[at].kind in (Kind.CONSTANT, Kind.FILL)]
    resets = [at for at in fills if flow.filled_value(at) in (0, None)]
    resets += [
        at
        for at in writers
        if flow.ops[at].attrs.get("set_constant") or (flow.ops[at].kind is Kind.SCALE and flow.scale_factor(at) == 0)
    ]
    if not resets:
        yield NEVER_RESET.at(group.at(*fills, accumulation, update), accumulator)
    elif group.runs_by_role:
        if wrong := [at for at in resets if flow.ops[at].phase in ("forward", "backward")]:
            yield RESET_WRONGLY.at(group.at(*wrong), accumulator)
    elif wrong := [
        at for at in resets if flow.guards_of(at) != flow.guards_of(update)[: len(flow.guards_of(at)) or None]
    ]:
        yield RESET_WRONGLY.at(group.at(*wrong, update), accumulator)


def _check_accumulation(group: RankGroup, update: Update, term: Term) -> Reports:
    flow = group.flow
    for accumulation, accumulator in term.accumulations[-1:]:
        yield from _check_reset(group, update.position, accumulator, accumulation)
        if (dtype := flow.var(accumulator).dtype) in HALF_DTYPES:
            yield HALF_PRECISION.at(group.at(accumulation), accumulator, dtype=dtype)
        for step in term.trail:
            op = flow.ops[step]
            if group.runs_by_role:
                per_micro_step = op.phase in ("forward", "backward") and not op.block
            else:
                per_micro_step = flow.ops[update.position].block != 0 and not op.block
            changes_the_sum = step > accumulation and accumulator in op.output_names
            if per_micro_step and op.kind is Kind.ALL_REDUCE:
                yield (SUMMED_AGAIN if changes_the_sum else EVERY_STEP).at(group.at(step), update.parameter)
            elif per_micro_step and op.kind is Kind.SCALE and changes_the_sum:
                yield SCALED_AGAIN.at(group.at(step), update.parameter)


def _check_clearing(group: RankGroup, update: Update) -> Reports:
    """A script may discard a pass on purpose, as adversarial training does. It then does not divide by their number."""
    flow, seeds = group.flow, {term.seed for term in update.terms}
    writers = (at for at in flow.writers.get(gradient_name(update.parameter), ()) if at < update.position)
    starts = [at for at in writers if flow.ops[at].kind is Kind.COPY and flow.ops[at].phase == "backward"]
    if len(starts) < 2 or len(seeds) != 1 or (seed := seeds.pop()) is None:
        return
    if any(is_close(constant * len(starts), 1) for constant in seed.constants):
        yield CLEARED_EARLY.at(group.at(starts[-1], update.position), update.parameter, passes=len(starts))


def check(context: Context) -> Reports:
    for group, state in context.states.items():
        flow = group.flow
        if group.main.traits.is_recorded:
            for update in state.updates:
                yield from _check_clearing(group, update)
            continue  # a trace holds one update's steps, and the last clearing is outside it
        adding = (flow.ops[at] for at in flow.of_kind(Kind.ADD) if flow.ops[at].phase == "backward")
        merges = any(name in flow.persistent and name in op.input_names for op in adding for name in op.output_names)
        for update in state.updates:
            period = group.schedules[flow.ops[update.position].block].period
            for term in update.terms:
                yield from _check_accumulation(group, update, term)
                if term.owner and not term.accumulations and (merges or (period or 1) > 1):
                    reductions = (at for at in term.trail if flow.ops[at].kind in REDUCTIONS)
                    yield UNMERGED.at(group.at(update.position, *reductions), update.parameter)


RULE = Rule("gradient-merge", check)
