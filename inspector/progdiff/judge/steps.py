"""The compared steps of one start, with its ranks side by side."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

from progdiff.ir.values import BACKWARD, BATCH, FORWARD, LOSS, PHASES, UPDATE, Summary, Value, added, layer_of, packed
from progdiff.recording.compared import INPUT, TARGET, Compared, Row, Tensor
from progdiff.recording.recording import Recording

THE_LOSS = Tensor(FORWARD, LOSS)
Groups = tuple[tuple[int, ...], ...]


@dataclass
class Step:
    number: int
    #: By rank; on one card, by copy.
    reports: dict[int, Compared] = field(default_factory=dict)

    @property
    def first(self) -> Compared:
        return self.reports[min(self.reports)]

    @cached_property
    def rows(self) -> dict[Tensor, list[tuple[int, Row]]]:
        """Each tensor's, with their ranks, in the order of the step. Gradients come in the reverse of their layers'."""
        rows: dict[Tensor, list[tuple[int, Row]]] = {}
        for rank, report in self.reports.items():
            for row in report.rows:
                rows.setdefault(row.tensor, []).append((rank, row))
        called = {tensor.name: at for at, tensor in enumerate(rows) if tensor.phase == FORWARD}
        updated = {tensor.name: at for at, tensor in enumerate(rows) if tensor.phase == UPDATE}

        def place(item: tuple[int, Tensor]) -> tuple[int, int, int]:
            at, (phase, name, _) = item
            if phase == BACKWARD:
                return PHASES.index(phase), -called.get(layer_of(phase, name), len(rows)), -updated.get(name, at)
            return PHASES.index(phase), name == LOSS, at

        return {tensor: rows[tensor] for _, tensor in sorted(enumerate(rows), key=place)}

    def line_of(self, tensor: Tensor) -> str | None:
        return next((row.line for _, row in self.rows.get(tensor, ()) if row.line), None)

    @property
    def loss(self) -> float | None:
        """The mean of its pieces'."""
        losses = added(row.summary for _, row in self.rows.get(THE_LOSS, ()))
        return losses.total / losses.elements if losses.elements else None


def steps_in(recording: Recording) -> list[Step]:
    """Only those that all ranks got through."""
    steps: dict[int, Step] = {}
    for report in recording.of(Compared):
        steps.setdefault(report.step, Step(report.step)).reports[report.rank] = report
    most = max((len(step.reports) for step in steps.values()), default=0)
    return [step for _, step in sorted(steps.items()) if len(step.reports) == most]


def reports_in(steps: Iterable[Step]) -> list[Compared]:
    return [report for step in steps for report in step.reports.values()]


def batch_groups(steps: list[Step]) -> Groups:
    """The ranks that work on each of a step's different batches."""
    replicas: dict[str, list[int]] = {}
    for rank, report in steps[0].reports.items():
        replicas.setdefault(str(report.replica or rank), []).append(rank)
    groups: dict[str, list[int]] = {}
    for ranks in replicas.values():
        reports = [step.reports[rank] for step in steps for rank in ranks]
        taken = [report.entry_checksum for report in reports]
        groups.setdefault(str(taken if any(taken) else [report.source_checksum for report in reports]), []).extend(
            ranks
        )
    return tuple(tuple(sorted(ranks)) for ranks in groups.values())


def as_number(value: float) -> Summary:
    return Summary(1, value, value * value)


def _whole(step: Step, tensor: Tensor) -> tuple[Summary, str]:
    """With its layout. Of a parameter's copies, the lowest rank's counts."""
    rows = [row for _, row in step.rows[tensor]]
    if tensor == THE_LOSS:
        return as_number(step.loss or 0), ""
    if tensor.phase == FORWARD:
        return added(row.summary for row in rows), f"width {rows[0].width}"
    pieces = {(row.part, row.start): row.summary for row in reversed(rows)}
    return added(pieces.values()), f"{len({part for part, _ in pieces})} part"


def as_values(steps: list[Step]) -> list[Value]:
    """For run.json."""
    values = []
    for step in steps:
        batches: dict[str, list[Summary]] = {}
        for data in (data for report in step.reports.values() for data in report.data if data.role in (INPUT, TARGET)):
            batches.setdefault(data.name, []).append(Summary(data.elements, data.total, data.squares))
        values += [
            Value(step=step.number, phase=BATCH, name=name, summary=list(added(parts)[:3]))
            for name, parts in batches.items()
        ]
        for tensor in step.rows:
            summary, layout = _whole(step, tensor)
            value = Value(step=step.number, phase=tensor.phase, name=tensor.label, summary=list(summary[:3]))
            value |= Value(sketch=packed(summary.sketch), layout=layout) if summary.sketch else Value()
            values.append(value | (Value(line=line) if (line := step.line_of(tensor)) else Value()))
    return values
