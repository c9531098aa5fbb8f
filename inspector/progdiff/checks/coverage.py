"""How far the analysis got: which parameters were followed to their update, and found right."""

from progdiff.checks.context import Context
from progdiff.checks.findings import ERROR, Coverage, Finding
from progdiff.checks.placement.factors import net_of
from progdiff.checks.placement.forward import UNTRACED
from progdiff.checks.placement.frame import Arrival, Frame
from progdiff.checks.rules.gradient_not_synchronised import partial_terms, why_not_checkable
from progdiff.checks.rules.gradient_scale import is_averaged_twice, is_summed_expert


def _why_not(frame: Frame, arrival: Arrival) -> str | None:
    if skipped := why_not_checkable(frame):
        return skipped.reason
    if not arrival.terms:
        return "its update reads no gradient that was followed"
    if partial_terms(frame, arrival):
        return "each rank has only its part of its gradient"
    for term in arrival.terms:
        if term.flaw:
            return "a value on the way to its gradient is placed wrongly"
        if term.doubt:
            return term.doubt.reason
        net = net_of(frame, arrival, term)
        if net is None or not (net.is_right or is_summed_expert(frame, arrival, net)):
            is_known = net and net.is_certain and net.passes
            return (
                "its gradient is not the mean"
                if is_known
                else "the dumps do not say over how many ranks or steps it is averaged"
            )
        if is_averaged_twice(term, net):
            return "its loss may be divided by the number of ranks twice"
    return None


def coverage_of(context: Context, findings: list[Finding]) -> Coverage:
    reasons: dict[str, str | None] = {}
    why_no_update = "no update of it is in these dumps"
    for frame in context.frames.values():
        for arrival in frame.outcome.arrivals:
            if frame.group.main.dialect == "eager" and arrival.parameter not in frame.flow.persistent:
                why_no_update = UNTRACED  # it updates a slice, of we know not which parameter
                continue
            name = arrival.parameter
            if name not in frame.flow.persistent:  # a slice
                name = next((term.owner for term in arrival.terms if term.owner), name)
            reasons[name] = reasons.get(name) or _why_not(frame, arrival)
    for group in context.groups:
        computed = group.gradients.computed.keys()
        for name in sorted(computed & (group.gradients.parameters or computed)):
            is_elsewhere = name in context.updated_by_other_programs
            reasons.setdefault(name, "another program updates it" if is_elsewhere else why_no_update)
    for finding in findings:
        for name in reasons.keys() & finding.variables if finding.severity == ERROR else ():
            reasons[name] = f"it has an error ({finding.rule})"
    return Coverage(len(reasons), {name: reason for name, reason in reasons.items() if reason})
