"""What a rank records of its run. The steps that are compared with one card are in `compared`."""

from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

from progdiff.ir.run import Dropped, OpPlace, OpTime, Settings

#: The slot of a moving average of a weight, whoever holds it.
AVERAGE = "average"


class Key(NamedTuple):
    """A parameter. Its copies have the same key on every rank."""

    name: str
    #: Which part of a split one.
    part: str = ""


@dataclass
class Record:
    kind: ClassVar[str]
    #: The writer fills it in.
    rank: int = field(default=0, kw_only=True)


@dataclass
class Facts(Record):
    """Each is told as it becomes known. Lists gather those of all ranks; of the rest, the lowest rank's counts."""

    kind = "facts"
    paddle: str | None = None
    mode: str | None = None
    #: For a script that never got to a step.
    likely_mode: str | None = None
    optimizer: str | None = None
    has_optimizer: bool | None = None
    requested: tuple[str, ...] | None = None
    applied: tuple[str, ...] | None = None
    meta_optimizers: tuple[str, ...] | None = None
    set_too_late: tuple[str, ...] | None = None
    settings: Settings | None = None
    written_settings: Settings | None = None
    switched_off: dict[str, list[str]] | None = None
    not_selected: dict[str, Dropped] | None = None
    #: Of a static program: how many different batches a step has, and over how many ranks its layers are split.
    batches: int | None = None
    split: int | None = None
    loss_is_of_last_micro_batch: bool | None = None
    not_comparable: str | None = None
    #: Whether it read a checkpoint of the start before it.
    has_loaded: bool | None = None
    planned_steps: int | None = None
    #: How many ops a CompiledProgram lacks, and the type and line of the first.
    late_ops: tuple[int, str, str | None] | None = None
    memory_kept_by: str | None = None
    parameter_paths: dict[str, str] | None = None
    #: These are the runner's: whether the user asked for the comparisons, and what a restart would have to go on.
    is_to_be_compared: bool | None = None
    is_built_in: bool | None = None
    has_left_checkpoint: bool | None = None
    resumes_by_arguments: bool | None = None
    resumes_in_other_layout: bool | None = None
    workarounds: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    emulated: list[str] = field(default_factory=list)
    other_programs: list[str] = field(default_factory=list)
    python_rings: list[tuple[int, list[int]]] = field(default_factory=list)
    variables_read: list[str] = field(default_factory=list)
    variables: list[tuple[str, str]] = field(default_factory=list)
    #: The lines of branches on a value that comes from a rank's own batch.
    own_branches: list[str] = field(default_factory=list)
    #: The ops, with their lines, that Paddle has no gradient for and that were given something that needs one.
    without_gradient: list[str] = field(default_factory=list)
    unfrozen_late: list[str] = field(default_factory=list)
    #: These three are by rank. The first says how a step that stood still differs from the one before.
    unlike_last_step: list[tuple[int, str]] = field(default_factory=list)
    thread_errors: list[tuple[int, str]] = field(default_factory=list)
    collectives: list[tuple[int, int]] = field(default_factory=list)
    #: For each collective that the script wrote, whether its result was read.
    results_used: list[tuple[str, bool]] = field(default_factory=list)
    #: The ranks of each exchange whose result the loss is computed from.
    mixed_ranks: list[list[int]] = field(default_factory=list)
    #: How each number that the forward pass is divided by was made of all ranks' values.
    normalisers: list[str] = field(default_factory=list)


@dataclass
class Checksummed(Record):
    #: Left out where they are those of the rank's record before.
    keys: list[Key] | None = field(default=None, kw_only=True)
    checksums: list[int] = field(default_factory=list, kw_only=True)

    @property
    def by_key(self) -> dict[Key, int]:
        return dict(zip(self.keys or (), self.checksums))


@dataclass
class Ready(Checksummed):
    """Before the first step."""

    kind = "ready"
    #: The device, backend, world size, Paddle and mode, for whoever watches live.
    setting: dict[str, str | int]
    #: The parts of split parameters that ought to start from values of their own.
    drawn: list[Key] = field(default_factory=list)


class Sampled(NamedTuple):
    """The indices that a DataLoader's sampler gave for a batch."""

    #: None for an IterableDataset, which has none.
    checksum: int | None
    #: Whether their order, or an IterableDataset's samples, came from Python's or numpy's global random generator.
    is_drawn: bool


@dataclass
class Step(Checksummed):
    kind = "step"
    #: None on a pipeline stage that does not compute it.
    loss: float | None = None
    #: None if it says nothing about real training.
    seconds: float | None = None
    #: The samples that this rank took.
    samples: int | None = None
    is_update: bool = True
    metrics: dict[str, float] = field(default_factory=dict)
    step: int = 0
    rate: float | None = None
    #: A checksum of what the model was given.
    batch: int | None = None
    #: Of its first batch, if that came from a DataLoader.
    sampled: Sampled | None = None
    #: These are None without a loss scale, and without LocalSGD.
    skipped: bool | None = None
    averaged: bool | None = None
    k_steps: int | None = None
    #: Whether it was traced or compared, which makes it slower.
    recorded: bool | None = None
    #: Where the script has written to a parameter since, its checksum as the update left it.
    as_updated: list[tuple[Key, int]] = field(default_factory=list)
    #: `loss`, or a parameter; and whether AMP kept that from the weights.
    not_finite: str | None = None
    was_spared: bool = False
    #: For each backward pass, the whole number that its loss was divided by.
    divisors: list[float | None] = field(default_factory=list)
    bytes_exchanged: int | None = None
    #: The inputs that are declared to be the same on several ranks: the number and part of each, with its checksum.
    replicated_data: list[tuple[int, str, int]] = field(default_factory=list)
    #: Whether it all-reduces more than a number after its update.
    reduces_afterwards: bool = False
    live_bytes: int | None = None
    #: The first few layers that a mode matters to and that are in evaluation mode; an empty path for the model.
    in_evaluation_mode: list[str] | None = None
    #: The lines of the model's calls that no backward pass reached.
    dropped_passes: list[str | None] = field(default_factory=list)


@dataclass
class OtherModel(Record):
    """The rank's steps so far were those of a reference model, and are taken back."""

    kind = "other model"


@dataclass
class Ending(Record):
    """After the last step."""

    kind = "ending"
    peak_memory_bytes: int | None
    #: The largest difference between the copies of a parameter.
    spreads: dict[str, float] = field(default_factory=dict)
    #: For a parameter that has not changed: over how many updates, and why.
    unmoved: dict[str, tuple[int, str]] = field(default_factory=dict)


@dataclass
class Profiled(Record):
    kind = "profiled"
    op_seconds: list[OpTime]


@dataclass
class NotFiniteOrigin(Record):
    kind = "origin"
    origin: str
    op: OpPlace | None
    is_received: bool


@dataclass
class TrainedAlone(Record):
    """A model that no communication touches."""

    kind = "trained alone"
    line: str | None
    checksums: list[int]


@dataclass
class Checkpoint(Record):
    kind = "checkpoint"
    step: int


@dataclass
class Saved(Record):
    """What one of an eager script's saves holds."""

    kind = "saved"
    step: int
    line: str | None
    saved: list[Key]
    #: Values under a parameter's name, which may have been gathered from all ranks.
    copies: list[str]
    held: list[Key]


@dataclass
class OptimizerSeen(Record):
    kind = "optimizer"
    stale_masters: list[str]
    #: For weight decay and clipping, if they are asked for: whether they reach any parameter.
    reaches: dict[str, bool]


class Reading(NamedTuple):
    """A number that the script takes out of a tensor."""

    line: str
    value: float
    #: Otherwise it has been through Python's numbers, and may come from anything.
    is_from_outputs: bool


@dataclass
class Evaluated(Record):
    """The first evaluation after a step."""

    kind = "evaluated"
    step: int
    #: Checksums: of the buffers, and of each sample.
    buffers: int
    samples: list[int] = field(default_factory=list)
    readings: list[Reading] = field(default_factory=list)
