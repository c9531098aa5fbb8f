"""What the records show of all that a job keeps beside its parameters, and of its later steps."""

from itertools import pairwise

from progdiff.ir.run import Growth, Measured, ModeMismatch, StateFault
from progdiff.ir.values import SMALLEST_TOLERANCE, STATE, gap_between
from progdiff.judge.steps import Step, batch_groups, reports_in
from progdiff.recording import records
from progdiff.recording.recording import Recording

#: Growth counts if it lasts this many steps, up to the last, and is more in each than a few logged numbers take.
_FEWEST_STEPS, _FEWEST_BYTES = 5, 1024


def _drifted(steps: list[Step]) -> StateFault | None:
    """State that training reads, and an average of the weights, must be the same in all replicas."""
    for step in steps:
        read = {name for report in step.reports.values() for name in report.read_state}
        for tensor, rows in step.rows.items():
            copies = [
                (rank, row) for rank, row in rows if (row.part, row.sums[0]) == (rows[0][1].part, rows[0][1].sums[0])
            ]
            if tensor.phase != STATE or not (
                tensor.slot == records.AVERAGE or (not tensor.slot and tensor.name in read)
            ):
                continue
            if any(gap_between(row.summary, copies[0][1].summary) > SMALLEST_TOLERANCE for _, row in copies):
                name = f"the average of {tensor.name}" if tensor.slot else tensor.name
                return {
                    "step": step.number,
                    "name": name,
                    "line": step.line_of(tensor),
                    "ranks": [rank for rank, _ in copies],
                }
    return None


def _written_twice(steps: list[Step]) -> StateFault | None:
    for step in steps:
        for report in step.reports.values():
            for row in (row for row in report.rows if row.tensor.name in report.written_in_backward):
                return {"step": step.number, "name": row.tensor.name, "line": row.line, "ranks": [report.rank]}
    return None


def _lost_in_rounding(steps: list[Step]) -> StateFault | None:
    for report in reports_in(steps):
        if report.lost_steps:
            name, dtype, line = report.lost_steps
            return {"step": report.step, "name": name, "line": line, "ranks": [report.rank], "dtype": dtype}
    return None


def _other_modes(recording: Recording, has_dropout: bool) -> ModeMismatch | None:
    replicas: dict[tuple[int, frozenset[str]], list[records.Step]] = {}
    for step in recording.of(records.Step):
        if step.in_evaluation_mode is not None:
            replicas.setdefault((step.step, frozenset(key.name for key in step.keys or ())), []).append(step)
    for (number, _), reports in sorted(replicas.items(), key=lambda item: item[0][0]):
        # With a dropout that is no layer, only the model's own flag shows the mode.
        layers = [{path for path in own.in_evaluation_mode or () if path or has_dropout} for own in reports]
        if differing := sorted(set.union(*layers) - set.intersection(*layers)):
            ranks = [own.rank for own, paths in zip(reports, layers) if differing[-1] in paths]
            return {"step": number, "layer": differing[-1], "ranks": ranks}
    return None


def _growth(recording: Recording) -> Growth | None:
    sizes: dict[int, list[int]] = {}
    for step in recording.of(records.Step):
        if step.live_bytes is not None:
            sizes.setdefault(step.rank, []).append(step.live_bytes)
    for rank, own in sizes.items():
        # What the first steps set up, and the end of the script, are no part of it.
        added = [new - old for old, new in pairwise(own[3:-1])]
        if len(added) >= _FEWEST_STEPS and min(added) >= _FEWEST_BYTES:
            each = sorted(added)[len(added) // 2]
            return {
                "rank": rank,
                "steps": len(added),
                "bytes_per_step": each,
                "kept_by": recording.facts.memory_kept_by,
            }
    return None


def measure(recording: Recording, steps: list[Step]) -> Measured:
    facts, has_dropout = recording.facts, any(report.dropout_at for report in reports_in(steps))
    measured: Measured = {}
    if steps and len(batch_groups(steps)) > 1 and (drifted := _drifted(steps)):
        measured["state_drift"] = drifted
    if twice := _written_twice(steps):
        measured["written_twice"] = twice
    if lost := _lost_in_rounding(steps):
        measured["lost_in_rounding"] = lost
    if modes := _other_modes(recording, has_dropout):
        measured["other_modes"] = modes
    if growth := _growth(recording):
        measured["memory_growth"] = growth
    if facts.unfrozen_late:
        measured["unfrozen_late"] = facts.unfrozen_late
    if facts.late_ops:
        measured["late_ops"] = {"count": facts.late_ops[0], "first": facts.late_ops[1], "line": facts.late_ops[2]}
    return measured
