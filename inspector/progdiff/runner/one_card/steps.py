"""The summaries that ranks reported, by step, and what they come to over all ranks."""

from dataclasses import dataclass, field

from progdiff.ir.values import BACKWARD, BATCH, FORWARD, LOSS, PHASES, UPDATE, Summary, Value, added, layer_of
from progdiff.protocol.events import Event

#: A phase, and a name in it.
Key = tuple[str, str]


@dataclass(frozen=True)
class Held:
    """One rank's share of a tensor."""

    summary: Summary
    part: str = ""
    shard: str = ""
    line: str | None = None


@dataclass
class Step:
    number: int
    #: Each tensor's shares, by rank.
    tensors: dict[Key, dict[int, Held]] = field(default_factory=dict)
    #: All else that each rank reported.
    reports: dict[int, Event] = field(default_factory=dict)

    def says(self, fact: str) -> object:
        """The lowest rank's, of those that report it."""
        return next((report[fact] for report in self.reports.values() if report.get(fact)), None)

    def in_order(self) -> list[Key]:
        """Gradients come in the reverse order of their layers' calls."""
        called = {name: at for at, (phase, name) in enumerate(self.tensors) if phase == FORWARD}

        def place(item: tuple[int, Key]) -> tuple[int, int, int]:
            at, (phase, name) = item
            if phase == BACKWARD:
                return PHASES.index(phase), -called.get(layer_of(phase, name), len(self.tensors)), -at
            return PHASES.index(phase), at, 0

        return [key for _, key in sorted(enumerate(self.tensors), key=place)]

    def line_of(self, key: Key) -> str | None:
        return next((held.line for held in self.tensors.get(key, {}).values() if held.line), None)


def steps_in(events: list[Event]) -> list[Step]:
    """Only those that all ranks got through."""
    steps: dict[int, Step] = {}
    for event in sorted(events, key=lambda event: (event["step"], event["rank"])):
        step = steps.setdefault(event["step"], Step(event["step"]))
        step.reports[event["rank"]] = event
        for row in event["rows"]:
            held = Held(Summary(*row["summary"]), row.get("part", ""), row.get("shard", ""), row.get("line"))
            step.tensors.setdefault((row["phase"], row["name"]), {})[event["rank"]] = held
    return [step for step in steps.values() if len(step.reports) == len(steps[min(steps)].reports)]


def whole_of(phase: str, shares: dict[int, Held], preferred: int | None = None) -> Summary:
    """Of a parameter's copies one counts, which is the `preferred` rank's where that has one."""
    if phase in (BATCH, FORWARD):
        return added(held.summary for held in shares.values())
    ranks = sorted(shares, key=lambda rank: (rank == preferred, -rank))
    chosen = {(shares[rank].part, shares[rank].shard): shares[rank].summary for rank in ranks}
    elements = {part: summary.elements for (part, _), summary in chosen.items()}
    return added(chosen.values())._replace(elements=sum(elements.values()))


def as_mean(losses: Summary) -> Summary:
    """The losses of a batch's pieces have its loss as their mean, but their squares say nothing."""
    mean = losses.total / losses.elements
    return Summary(1, mean, mean * mean)


def _stored(step: Step, key: Key) -> list[float | None]:
    whole = whole_of(key[0], step.tensors[key])
    return list(as_mean(whole) if key == (FORWARD, LOSS) else whole)


def as_values(steps: list[Step]) -> list[Value]:
    """For run.json."""
    return [
        Value(step=step.number, phase=key[0], name=key[1], summary=_stored(step, key))
        | (Value(line=line) if (line := step.line_of(key)) else Value())
        for step in steps
        for key in step.in_order()
    ]


def follows(steps: list[Step], parameters: set[str]) -> bool:
    """Whether these steps update any of them. A script may first train another model."""
    return any(phase == UPDATE and name in parameters for step in steps for phase, name in step.tensors)


def batch_groups(steps: list[Step]) -> list[list[int]]:
    """The ranks that work on each of a step's different batches."""
    replicas: dict[str, list[int]] = {}
    for rank, report in steps[0].reports.items():
        replicas.setdefault(str(report.get("replica", rank)), []).append(rank)
    groups: dict[str, list[int]] = {}
    for replica, ranks in replicas.items():
        taken = [step.reports[rank].get("checksum") for step in steps for rank in ranks]
        if not any(taken):
            taken = [step.reports[rank].get("sources", replica) for step in steps for rank in ranks]
        groups.setdefault(str(taken), []).extend(ranks)
    return [sorted(ranks) for ranks in groups.values()]
