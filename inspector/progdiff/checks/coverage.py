"""How far the analysis got: which parameters were followed to their update and found right, and what it assumed."""

from progdiff.analysis.assume import Assumption
from progdiff.analysis.assume.loss import is_close, scale_of
from progdiff.analysis.domain import DIFFERING, REPLICATED, UNKNOWN, Gradient, Tensor
from progdiff.analysis.ops.forward import UNTRACED
from progdiff.analysis.state import State, Update
from progdiff.analysis.updates import copied_on, is_averaged_twice, is_summed_expert, partial_terms, why_not_checkable
from progdiff.checks.context import Context
from progdiff.checks.findings import ERROR, Coverage, Finding
from progdiff.checks.measured import started_equal


def _why_not_its_gradient(state: State, update: Update) -> str | None:
    if partial_terms(state, update):
        return "each rank has only its part of its gradient"
    for term in update.terms:
        if term.violation:
            return "a value on the way to its gradient is placed wrongly"
        if term.unproven or UNKNOWN in term.places:
            return term.unproven or "its gradient was not followed"
        scale = scale_of(state, update, term)
        if scale is None or not (scale.is_right or is_summed_expert(state, update, scale)):
            if scale and scale.is_certain and scale.passes:
                return "its gradient is not the mean"
            return "the dumps do not say over how many ranks or steps it is averaged"
        if is_averaged_twice(term, scale):
            return "its loss may be divided by the number of ranks twice"
        state.assumptions |= scale.assumptions()
    last = max((term.source for term in update.terms), default=-1)
    if any(
        at < update.position and (name == update.parameter or (not name and at < last)) for at, name in state.dropped
    ):
        return "a gradient op on the way to it gives a result that nothing reads"
    return None if update.terms else "its update reads no gradient that was followed"


def _why_not(state: State, update: Update) -> str | None:
    if reason := why_not_checkable(state) or _why_not_its_gradient(state, update):
        return reason
    for addend in update.given.addends if isinstance(update.given, Gradient) else ():
        is_own = (
            any(addend.places[axis] in DIFFERING for axis in copied_on(state, update)) and not state.group.is_local_sgd
        )
        if is_own or addend.unproven or not is_close(abs(addend.factor or 0), 1):
            return "what is added to its gradient is not what one process would add"
    start = state.start.get(update.parameter)
    may_differ = isinstance(start, Tensor) and any(start.places[at] != REPLICATED for at in copied_on(state, update))
    if may_differ and update.parameter not in started_equal(state.ranks.job.run or {}):
        return "its copies may start from different values"
    guards = [state.conditions.get(guard) for guard in state.flow.guards_of(update.position)]
    if any(
        isinstance(value, Tensor) and value.has_data and value.places != state.whole for value in (update.rate, *guards)
    ):
        return "its rate, or whether it is updated, depends on each rank's own data"
    return "the step changes it outside its update" if update.parameter in state.changed_by else None


def coverage_of(context: Context, findings: list[Finding]) -> Coverage:
    reasons: dict[str, str | None] = {}
    why_no_update = "no update of it is in these dumps"
    errors = [finding for finding in findings if finding.severity == ERROR]
    faulty_ops = {place.op: finding.rule for finding in errors for place in finding.places}
    for state in context.states.values():
        for update in state.updates:
            name = update.parameter
            if name not in state.flow.persistent and state.program.traits.is_recorded:
                why_no_update = UNTRACED  # it updates a slice, of we know not which parameter
                continue
            if name not in state.flow.persistent or state.flow.ops[update.position].attrs.get("on_slice"):
                state.assumptions.add(Assumption.SLICES)
                name = next((term.owner for term in update.terms if term.owner), name)
            # An error about an accumulator or a norm names no parameter, but an op that the gradient passes.
            passed = (
                at for term in update.terms for at in (*(at for at, _ in term.accumulations), term.clipped_by) if at
            )
            rules = (faulty_ops[op] for at in (update.position, *passed) if (op := state.flow.ops[at]) in faulty_ops)
            reasons[name] = (
                reasons.get(name) or _why_not(state, update) or next(map("it has an error ({})".format, rules), None)
            )
    for group in context.groups:
        computed = group.gradients.computed.keys()
        for name in sorted(computed & (group.gradients.parameters or computed)):
            is_elsewhere = name in context.updated_by_other_programs
            reasons.setdefault(name, "another program updates it" if is_elsewhere else why_no_update)
    for finding in errors:
        reasons |= dict.fromkeys(reasons.keys() & finding.variables, f"it has an error ({finding.rule})")
    if any(finding.rule == "value-mismatch" for finding in errors):
        reasons = {name: reason or "the step has an error (value-mismatch)" for name, reason in reasons.items()}
    if [finding.rule for finding in errors] == ["equivalence"]:
        # The analysis found nothing, so one of its assumptions is false for this job.
        reasons = {name: reason or "the run departs from one card" for name, reason in reasons.items()}
    made = set[Assumption]().union(*(state.assumptions for state in context.states.values() if state.updates))
    assumptions = {assumption.label: assumption.value for assumption in Assumption if assumption in made}
    return Coverage(len(reasons), {name: reason for name, reason in reasons.items() if reason}, assumptions)
