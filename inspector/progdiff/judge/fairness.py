"""Whether one card was given the same task as the ranks. This looks at what went into the steps, never at a result."""

from dataclasses import dataclass, fields
from functools import cached_property
from math import isclose, sqrt
from typing import Any

from progdiff.ir.values import BACKWARD, FORWARD, LOSS, STATE, UPDATE, WEIGHTS
from progdiff.judge.steps import Groups, Step, batch_groups, reports_in
from progdiff.recording.compared import AFTER_BACKWARD, ATTRIBUTE, DRAWN, INPUT, MADE, Compared, Data, OpSeen
from progdiff.recording.experiments import REPLICAS, SAMPLES, UNTOUCHED
from progdiff.recording.records import Facts

#: Data that the script computes may differ in its last digits.
_ALIKE = 1e-5
_SUMMED = [field.name for field in fields(Data) if field.name not in ("name", "role", "width", "pairs", "is_own_work")]


def together(parts: list[Data]) -> Data:
    pairs = [part.pairs for part in parts if part.pairs is not None]
    sums: dict[str, Any] = {field: sum(getattr(part, field) for part in parts) for field in _SUMMED}
    return Data(parts[0].name, parts[0].role, width=parts[0].width, pairs=sum(pairs) if pairs else None, **sums)


def pooled(reports: list[Compared]) -> dict[str, Data]:
    """Each way's data, over these ranks."""
    alike: dict[str, list[Data]] = {}
    for data in (data for report in reports for data in report.data if data.elements):
        alike.setdefault(data.name, []).append(data)
    return {name: together(parts) for name, parts in alike.items()}


def have_same_values(one: Data, other: Data) -> bool:
    """In any order, and however many ranks hold each."""
    mean_square = max(one.squares / one.elements, other.squares / other.elements)
    scales = {"total": sqrt(mean_square), "squares": mean_square, "scrambled": 1}
    gaps = {name: getattr(one, name) / one.elements - getattr(other, name) / other.elements for name in scales}
    return not any(abs(gaps[name]) > _ALIKE * scale for name, scale in scales.items())


def _have_same_samples(one: Data, other: Data) -> bool:
    return one.width == other.width and isclose(one.marks / one.elements, other.marks / other.elements, rel_tol=_ALIKE)


def _are_paired_alike(one: Data, other: Data) -> bool:
    if one.pairs is None or other.pairs is None or one.width != other.width:
        return True
    scale = sqrt(one.width * one.marks / one.elements) / one.width
    return abs(one.pairs / one.elements - other.pairs / other.elements) <= 100 * _ALIKE * scale


def _ops_of(report: Compared) -> dict[str, OpSeen]:
    return {op.place: op for op in report.ops}


class Job:
    """What the job's own steps say about which references can be fair."""

    def __init__(self, steps: list[Step], facts: Facts) -> None:
        self.steps, self.facts, self.reports = steps, facts, reports_in(steps)
        self.groups: Groups = batch_groups(steps)
        self.is_static = facts.mode == "static"
        self.is_semi_automatic = any(report.is_semi_automatic for report in self.reports)
        self.has_pieces = len(self.groups) > 1 or any(report.stages > 1 for report in self.reports)

    def says(self, fact: str) -> str | None:
        return next(filter(None, (getattr(report, fact) for report in self.reports)), None)

    @cached_property
    def changing_data(self) -> set[str]:
        """The ways whose data is no constant, such as a table of positions."""
        seen: dict[tuple[int, str], set[tuple[float, float]]] = {}
        for report in self.reports:
            for data in report.data:
                seen.setdefault((report.rank, data.name), set()).add((data.scrambled, data.marks))
        return {name for (_, name), values in seen.items() if len(values) > 1 or len(self.steps) == 1}

    @cached_property
    def changing_numbers(self) -> tuple[str, ...]:
        """The ops whose Python numbers differ from step to step, as those do that come from the data or are drawn."""
        seen: dict[tuple[int, str], set[str]] = {}
        for report in self.reports:
            for op in (op for op in report.ops if op.is_differentiated and op.before != AFTER_BACKWARD):
                seen.setdefault((report.rank, op.place), set()).add(str(op.numbers))
        return tuple(sorted({place for (_, place), numbers in seen.items() if len(numbers) > 1}))

    @property
    def mixes_replicas(self) -> bool:
        return any(not any(set(ranks) <= set(group) for group in self.groups) for ranks in self.facts.mixed_ranks)

    def obstacle_to(self, rung: str) -> str | None:
        statistics = self.says("own_statistics_at") if self.has_pieces and not self.is_semi_automatic else None
        if rung != REPLICAS and statistics:
            return f"the batch norm at {statistics} takes its statistics over each rank's own batch"
        if self.is_static:
            is_impossible = rung == SAMPLES or (
                rung == UNTOUCHED and (self.facts.is_built_in or self.says("dropout") == "pinned")
            )
            return "a static program is compared replica by replica" if is_impossible else None
        if rung == REPLICAS and (shared := self.says("shared_statistics_at")):
            return f"the batch norm at {shared} takes its statistics over all ranks, whose batches cannot be joined"
        if rung == REPLICAS and (self.is_semi_automatic or not self.has_pieces):
            return ""
        calls = ({step.reports[ranks[0]].model_calls for ranks in self.groups} for step in self.steps)
        if rung != UNTOUCHED and all(len(counts) > 1 for counts in calls):
            return "the ranks call their model different numbers of times, which one card cannot repeat"
        return None


@dataclass
class Attempt:
    """One step of the job, and one card's attempt at it."""

    job: Job
    rung: str
    step: Step
    card: Step

    @cached_property
    def _sides(self) -> list[tuple[list[Compared], Compared]]:
        """The ranks that each copy stands for."""
        if len(self.card.reports) == 1:
            return [(list(self.step.reports.values()), self.card.first)]
        ranks = ([self.step.reports[rank] for rank in group] for group in self.job.groups)
        return list(zip(ranks, self.card.reports.values()))

    def _main_inputs(self, ranks: list[Compared], card: Compared) -> tuple[Data, Data] | None:
        """The largest input that is no constant. A pipeline's or a Trainer's has another name on one card."""
        inputs = [data for data in pooled(ranks).values() if data.role == INPUT]
        inputs = [data for data in inputs if data.name in self.job.changing_data] or inputs
        if (main := max(inputs, key=lambda data: data.elements, default=None)) is None:
            return None
        # A pipeline may be given its micro-batches as so many inputs.
        mains = (
            main,
            together([data for data in inputs if (data.elements, data.width) == (main.elements, main.width)]),
        )
        return next(
            ((job, own) for job in mains for own in card.data if own.elements and have_same_values(job, own)), None
        )

    def _differing_data(self, *roles: str) -> list[Data]:
        """By the same name on both sides."""
        differing = []
        for ranks, card in self._sides:
            on_ranks = pooled(ranks)
            for own in card.data:
                if own.elements and own.name in on_ranks and own.role in (roles or [own.role]):
                    differing += [] if have_same_values(on_ranks[own.name], own) else [own]
        return differing

    def _differing_number(self) -> str | None:
        for ranks, card in self._sides:
            own = _ops_of(card)
            for op in (op for report in ranks for op in report.ops if op.place in self.job.changing_numbers):
                if op.place in own and own[op.place].numbers != op.numbers:
                    return op.place
        return None

    def _have_drawn_alike(self) -> bool:
        """Whether the ranks' generators went the way of one card's. Other data is then the script's own doing."""
        states = {state for report in self.step.reports.values() for state in report.generators}
        return states == set(self.card.first.generators) and not self._differing_data(DRAWN)

    def _missing_parameter(self) -> str | None:
        """A script may give each rank a stage or an expert, however many ranks there are."""
        on_card = {tensor.name for tensor in self.card.rows if tensor.phase in (WEIGHTS, UPDATE, STATE)}
        trained = (tensor.name for tensor in self.step.rows if tensor.phase == BACKWARD)
        is_first = self.step is self.job.steps[0]
        return next((name for name in trained if is_first and name not in on_card), None)

    def obstacle(self) -> str | None:
        has_inputs = any(data.role == INPUT for report in self.step.reports.values() for data in report.data)
        if (has_inputs or self.rung == UNTOUCHED) and not all(self._main_inputs(*side) for side in self._sides):
            return "one card did not get the same samples as the ranks"
        if self.rung == UNTOUCHED and self._have_drawn_alike():
            return None
        for data in self._differing_data():
            # Each stage of a pipeline may make a batch, of which it reads a part or nothing.
            is_raw = data.role == MADE or (data.role == DRAWN and self.step.first.stages > 1)
            matters = not (is_raw or (data.is_own_work and data.role != INPUT)) or self.rung == UNTOUCHED
            if matters and (data.name in self.job.changing_data or data.role == DRAWN):
                return f"one card did not get the same {data.name}"
        place = self._differing_number()
        return place and f"the number in the {place} comes from each rank's own data"

    def other_model(self) -> str | None:
        name = self._missing_parameter()
        return name and f"one card builds a smaller model, without {name}"

    def _unjoined_place(self) -> str | None:
        """An op of the loss whose operand is neither one rank's nor all of theirs, as after `scores[16:]`."""
        for place, elements in self.card.first.sizes.items():
            sizes = [self.step.reports[ranks[0]].sizes.get(place, 0) for ranks in self.job.groups]
            if all(sizes) and elements not in (sum(sizes), *sizes):
                return place.rpartition(" at ")[2]
        return None

    def _written_rank_count(self) -> str | None:
        """An op at which one card still divides by the job's number of ranks, in a script that reduces by itself."""
        ranks, card = len(self.job.groups), self.card.first
        for op in card.ops if card.reduces_by_itself and ranks > 1 else ():
            is_for_passes = op.before != AFTER_BACKWARD and card.passes % ranks == 0
            has_count = any(number in (ranks, 1 / ranks) for numbers in op.numbers for number in numbers)
            if has_count and op.op != "pow" and op.before in (LOSS, AFTER_BACKWARD) and not is_for_passes:
                return op.line
        return None

    def _layer_of_some_replicas(self) -> str | None:
        """Experts are not meant: they work for all replicas."""
        if self.job.is_semi_automatic or self.job.mixes_replicas:
            return None
        for tensor, rows in self.step.rows.items():
            ranks = {rank for rank, _ in rows}
            callers = {at for at, group in enumerate(self.job.groups) if ranks.intersection(group)}
            copies = {copy for copy, _ in self.card.rows.get(tensor, ())} if len(self.card.reports) > 1 else None
            if (
                tensor.phase == FORWARD
                and tensor.name != LOSS
                and copies != callers
                and len(callers) < len(self.job.groups)
            ):
                return tensor.name
        return None

    def doubt(self) -> str | None:
        """What could make one card differ by itself. Equal results still count, but a departure shows nothing."""
        job, card = self.job, self.card.first
        if place := job.says("draws_at"):
            return f"the model draws random numbers at {place}, which one card draws differently"
        if not any(report.data for report in self.step.reports.values()):
            return "its data was not seen. Hand it to the model as tensors or arrays"
        for layer, cut in (item for report in self.step.reports.values() for item in report.cuts.items()):
            if cut is None and any(name.startswith(f"{layer}.") for name in card.joined):
                return f"the order of the columns of {layer} could not be told. Load that weight whole, and cut it"
        if job.is_semi_automatic and len(job.groups) > 1 and (place := job.says("own_statistics_at")):
            return f"the batch norm at {place} may take its statistics over each rank's own batch"
        if self.rung == REPLICAS and job.mixes_replicas:
            return "its replicas exchange values in the forward pass, and their batches cannot be joined"
        if self.rung == SAMPLES and len(job.groups) > 1 and (place := self._unjoined_place()):
            return f"the script has one rank's batch size written into it, at {place}"
        if line := self._written_rank_count():
            return f"the script has the number of ranks written into it, at {line}. Take that from get_world_size()"
        skipped = self._layer_of_some_replicas()
        return skipped and f"only some replicas call the layer {skipped}, and one card cannot tell when to"

    def wrong_data(self) -> str | None:
        """On a fair rung: in what the script has given the ranks other data than it gives one card."""
        ranks, card = self._sides[0]
        for data in self._differing_data():
            if data.role != MADE:
                return f"the {data.name} differs from one card's"
        on_ranks, mains = pooled(ranks), self._main_inputs(ranks, card)
        for own in card.data if mains and _have_same_samples(*mains) else ():
            if (
                own.name in on_ranks
                and own.role not in (MADE, ATTRIBUTE)
                and not _are_paired_alike(on_ranks[own.name], own)
            ):
                return f"the {own.name} is paired with other samples than on one card"
        return None

    def cuts_samples(self) -> bool:
        """Whether ranks hold parts of one sample, as of a sequence. No part is then a task by itself."""
        mains = self._main_inputs(*self._sides[0])
        return mains is not None and mains[0].width < mains[1].width
