"""What is gathered over one cycle of an eager script. `worker.steps` says what a cycle is."""

from dataclasses import dataclass, field
from typing import Any

from progdiff.recording.records import Key, Sampled, Step
from progdiff.worker.eager.tracing.tracer import StepTrace
from progdiff.worker.ops.tensors import node_of, nodes_behind, tensors_in


@dataclass
class Pass:
    """One call of a cycle's first model, with what follows it."""

    line: str | None
    #: The autograd nodes of its results.
    nodes: list[Any] = field(default_factory=list)


@dataclass
class Cycle:
    started: float
    step_trace: StepTrace | None
    #: The models that it calls.
    layers: list[Any] = field(default_factory=list)
    samples: int | None = None
    losses: list[float] = field(default_factory=list)
    #: Checksums of the inputs that are declared to be the same on several ranks.
    replicated_data: list[tuple[int, str, int]] = field(default_factory=list)
    #: For each backward pass, the whole number that its loss was divided by.
    divisors: list[float | None] = field(default_factory=list)
    #: A checksum of all that its models were called with.
    batch: int = 0
    sampled: Sampled | None = None
    #: The first optimizer that updated, and when the last one had.
    optimizer: Any = None
    updated: float | None = None
    rate: float | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    #: None without a GradScaler.
    is_skipped: bool | None = None
    #: For the comparison with one card, which makes it slower.
    is_summarised: bool = False
    communicates: bool = False
    in_evaluation_mode: list[str] = field(default_factory=list)
    #: Just after its update.
    live_bytes: int | None = None
    #: In calls of process groups, which may differ from step to step.
    bytes_exchanged: int = 0
    #: Whether it all-reduces more than a number after its update.
    reduces_afterwards: bool = False
    #: The autograd nodes of its models' results. None once it has gone on, so that a graph that is kept cannot hold it.
    outputs: list[Any] | None = field(default_factory=list)
    #: Those that no backward pass has reached.
    open_passes: list[Pass] = field(default_factory=list)
    #: The parameters' checksums after the latest update. A script may then lend them other values, to evaluate or save.
    as_updated: dict[Key, int] = field(default_factory=dict)

    def add_output(self, output: Any) -> None:
        nodes = [node for tensor in tensors_in(output) if not tensor.is_leaf and (node := node_of(tensor)) is not None]
        if self.outputs is not None:
            self.outputs += nodes
        if self.open_passes:
            self.open_passes[-1].nodes += nodes

    def see_backward(self, losses: Any) -> None:
        if len(self.open_passes) < 2:  # the usual step is spared the walk
            self.open_passes = []
            return
        reached = nodes_behind([found for found in tensors_in(losses) if not found.is_leaf])
        self.open_passes = [
            found for found in self.open_passes if not any(node.node_ptr() in reached for node in found.nodes)
        ]

    @property
    def loss(self) -> float | None:
        return sum(self.losses) if self.losses else None

    def as_step(self, seconds: float | None) -> Step:
        step = Step(self.loss, seconds, self.samples, metrics=self.metrics, rate=self.rate, batch=self.batch)
        step.skipped, step.recorded = self.is_skipped, self.step_trace is not None or self.is_summarised
        step.as_updated, step.divisors = list(self.as_updated.items()), self.divisors
        step.bytes_exchanged, step.reduces_afterwards = self.bytes_exchanged, self.reduces_afterwards
        step.replicated_data, step.in_evaluation_mode = self.replicated_data, self.in_evaluation_mode
        step.sampled = self.sampled
        step.dropped_passes = [found.line for found in self.open_passes if found.nodes]
        return step

    def goes_on_with(self, given: Any) -> bool:
        reached = nodes_behind([found for found in tensors_in(given) if not found.is_leaf]) if self.outputs else ()
        if not any(node.node_ptr() in reached for node in self.outputs or ()):
            return False
        self.updated = self.outputs = None
        return True
