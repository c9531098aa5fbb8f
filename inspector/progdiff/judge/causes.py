"""Once a tensor has departed: the op or the setting in which the job differs from one card just before it."""

from progdiff.ir.values import BACKWARD, FORWARD, LOSS, Gap
from progdiff.judge.steps import Step
from progdiff.recording.compared import AFTER_BACKWARD, OpSeen


def _numbers(op: OpSeen, other: OpSeen) -> str:
    """Of the first call that the other lacks."""
    unlike = [own for own in op.numbers if own not in other.numbers] or op.numbers
    return ", ".join(f"{number:.6g}" for number in unlike[0]) if unlike else "no number"


def _differing_op(job: Step, card: Step, before: str, rank: int | None) -> tuple[str, str] | None:
    on_card = {op.place: op for op in card.first.ops}
    ops = [
        op for report in job.reports.values() if rank in (None, report.rank) for op in report.ops if op.before == before
    ]
    for op in ops:
        if op.place in on_card and op.numbers != on_card[op.place].numbers:
            own, expected = _numbers(op, on_card[op.place]), _numbers(on_card[op.place], op)
            if own != expected:
                return op.place, f"the {op.place} has {own}, and on one card {expected}"
    for op in ops if before != AFTER_BACKWARD else ():  # gradients are expected to be reduced on the ranks alone
        if op.is_differentiated and op.place not in on_card:
            return op.place, f"the {op.place} does not run on one card"
    return None


def cause_of(gap: Gap, job: Step, card: Step) -> tuple[str, str] | None:
    """Its name, and a clause about it."""
    if gap.phase == FORWARD:
        return _differing_op(job, card, gap.name, gap.rank)
    if gap.phase == BACKWARD:
        return _differing_op(job, card, AFTER_BACKWARD, gap.rank) or _differing_op(job, card, LOSS, gap.rank)
    if any(gap.name in report.written_in_backward for report in job.reports.values()):
        return "recompute", "recompute runs its layer again in the backward pass"
    settings, name = (
        job.reports[min(job.reports) if gap.rank is None else gap.rank].settings,
        gap.name.partition("/")[0],
    )
    for setting, own in settings.items():
        expected = card.first.settings.get(setting, own)
        if expected != own and setting.partition(" of ")[2] in ("", name):
            return setting, f"the optimizer's {setting} is {own}, and on one card {expected}"
    return None
