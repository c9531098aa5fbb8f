"""run.json: the one definition that the worker, the runner and the readers share. docs/formats.md explains the keys.

A key that an earlier release did not write, or that a run did not get to, is absent.
"""

import math
from typing import Any, TypedDict

from progdiff.ir.values import Value

RUN_SCHEMA = 1
USUAL_STEPS = 12
#: The statuses of a run that did not get to its end.
FAILURES = ("interrupted", "build failed", "hung", "crashed")
#: Copies of a parameter may differ by this much, since some GPU kernels add up in no fixed order.
DRIFT_TOLERANCE = 1e-6
#: Of all that a restart may not restore, this alone is only a warning.
RANDOM_STATE = "random state"
#: Settings by strategy.
Settings = dict[str, dict[str, Any]]


class OpTime(TypedDict):
    block: int
    index: int
    seconds: float


class OpPlace(TypedDict):
    rank: int
    program: str
    block: int
    index: int


class RankRecord(TypedDict, total=False):
    rank: int
    loss: list[float | None]
    step_seconds: list[float]
    is_update: list[bool]
    metrics: dict[str, list[float | None]]
    averaged: list[bool]
    k_steps: list[int]
    recorded: list[bool]
    skipped: list[bool]
    peak_memory_bytes: float | None
    bytes_communicated: float | None
    op_seconds: list[OpTime]


class Dropped(TypedDict, total=False):
    name: str
    reason: str
    fix: str


class Strategies(TypedDict, total=False):
    requested: list[str]
    applied: list[str]
    dropped: list[Dropped]
    settings: Settings
    meta_optimizers: list[str]
    detected: Settings
    without_effect: list[str]
    #: The script's settings for strategies that it never switches on, by strategy.
    switched_off: dict[str, list[str]]
    #: What the script changed in its strategy after Fleet had copied it.
    set_too_late: list[str]


class Divergence(TypedDict, total=False):
    step: int
    tensor: str
    #: None if all ranks depart alike.
    rank: int | None
    #: As a share of the tensor's norm, and the share that rounding explains.
    difference: float | None
    tolerance: float
    layer: str
    phase: str
    line: str | None
    #: The op, or the optimizer's setting, in which the job differs from one card there.
    op: str | None


class Equivalence(TypedDict, total=False):
    equal: bool | None
    summary: str
    #: `untouched`, `samples` or `replicas`; what one card was given; and what the comparison cannot show.
    reference: str
    given: list[str]
    not_covered: list[str]
    #: Whether only gradients of the first step depart, and at least two later steps do not.
    first_step_only: bool
    loss_tolerance: float
    parameter_tolerance: float
    largest_loss_difference: float | None
    first_divergence: Divergence | None
    #: True if the job equals one card only when that takes the ranks' batches one by one.
    depends_on_cut: bool


class Resume(TypedDict, total=False):
    """A restart from the script's own checkpoint, beside the unbroken run."""

    equal: bool | None
    summary: str
    #: After which the checkpoint was saved.
    step: int
    not_restored: list[str]


class DataSplit(TypedDict, total=False):
    #: The ranks that take each of a step's different batches.
    batches: list[list[int]]
    #: Data-parallel ranks that were given the same batch in every step that was looked at.
    same_batches: list[int]
    #: Those whose inputs differ, but whose labels were the same in every such step.
    same_labels: list[int]


class PeerMismatch(TypedDict):
    """Tensor-parallel peers whose tensors are equal where they should differ, or the reverse."""

    step: int
    ranks: list[int]
    line: str | None


class UnevenPasses(TypedDict):
    step: int
    #: In that step, and in the first one.
    passes: int
    usual: int
    divisor: float


class IncompleteCheckpoint(TypedDict):
    step: int
    line: str | None
    missing: list[str]


class Drift(TypedDict):
    #: 0 if the copies differ before the first step, and None if only the end was looked at.
    step: int | None
    #: Those that differ from that step come first.
    parameters: list[str]
    ranks: list[int]


class Unmoved(TypedDict):
    parameter: str
    ranks: list[int]
    updates: int
    #: A key of the `parameter-never-moves` rule's faults.
    reason: str


class NotFinite(TypedDict, total=False):
    step: int
    ranks: list[int]
    #: `loss`, or a parameter.
    tensor: str
    #: True if AMP skipped every such step, and training went on.
    recovered: bool
    #: Where the first such value was made, in words.
    origin: str
    op: OpPlace


class ScaleDrift(TypedDict):
    step: int
    scales: list[float]
    ranks: list[int]


class RateDrift(TypedDict):
    step: int
    rates: list[float]
    ranks: list[int]


class SkippedBatch(TypedDict):
    step: int
    #: Where the model was called, as in `train.py:12`.
    line: str | None
    ranks: list[int]


class ReplicatedInput(TypedDict):
    step: int
    #: It counts the model's tensor arguments from 1.
    input: int
    ranks: list[int]


class Stuck(TypedDict, total=False):
    """Where one rank was when the job could not go on."""

    rank: int
    where: str
    op: OpPlace | None
    #: Whether it met a peer that is in another collective.
    is_mismatched: bool


class Hang(TypedDict):
    #: `mismatch`, `deadlock` or `timeout`.
    kind: str
    ranks: list[Stuck]


class TrainedApart(TypedDict):
    """A model beside the distributed one, which no communication touches."""

    #: Of its update.
    line: str | None
    ranks: list[int]
    differs: bool


class StateFault(TypedDict, total=False):
    step: int
    name: str
    #: Where it is written.
    line: str | None
    ranks: list[int]
    dtype: str


class ModeMismatch(TypedDict):
    step: int
    #: Empty for the model itself.
    layer: str
    #: Those that have it in evaluation mode.
    ranks: list[int]


class Growth(TypedDict):
    rank: int
    steps: int
    bytes_per_step: int
    kept_by: str | None


class LateOps(TypedDict):
    count: int
    first: str
    line: str | None


class Provoked(TypedDict):
    """A branch that one rank was made to take alone."""

    line: str
    seen: str


class EvaluationResult(TypedDict):
    line: str
    value: float | None
    one_card: float | None
    equal: bool


class Evaluation(TypedDict, total=False):
    equal: bool | None
    summary: str
    #: After which it ran.
    step: int
    results: list[EvaluationResult]


class Measured(TypedDict, total=False):
    drift: Drift
    #: The replicated parameters whose copies were equal before the first step; and those that moved and stayed equal.
    equal_at_start: list[str]
    equal_throughout: list[str]
    #: Those whose copies came apart, and were equal again after an all-reduce that followed an update.
    averaged: list[str]
    unmoved: list[Unmoved]
    not_finite: NotFinite
    loss_scale_drift: ScaleDrift
    learning_rate_drift: RateDrift
    identical_shards: list[str]
    #: Each as in `all_reduce at train.py:12`.
    without_gradient: list[str]
    unused_collectives: list[str]
    skipped_batch: SkippedBatch
    replicated_input: ReplicatedInput
    trained_apart: list[TrainedApart]
    data: DataSplit
    uneven_passes: UnevenPasses
    peers_inputs: PeerMismatch
    same_dropout_masks: PeerMismatch
    other_dropout_masks: PeerMismatch
    state_drift: StateFault
    written_twice: StateFault
    lost_in_rounding: StateFault
    other_modes: ModeMismatch
    memory_growth: Growth
    #: The parameters that were frozen when DataParallel made its reducer, and were trained later.
    unfrozen_late: list[str]
    late_ops: LateOps
    stale_master_weights: list[str]
    #: `weight decay` or `gradient clipping`, if it is asked for and reaches no parameter.
    idle_settings: list[str]
    incomplete_checkpoint: IncompleteCheckpoint
    #: For a script with no optimizer, how many collectives and transfers its ranks completed.
    collectives: int
    hang: Hang


class CoverageRecord(TypedDict, total=False):
    parameters: int
    verified: int
    #: Each with its `name` and `text`.
    assumptions: list[dict[str, str]]
    #: Each with its `name` and `reason`.
    unverified: list[dict[str, str]]


class CostRecord(TypedDict):
    """Estimates, from one rank's dump."""

    peak_bytes: int
    flops: int
    batch_size: int | None
    batch_size_is_assumed: bool
    #: The peak, as parameters, optimizer state, gradients and activations.
    parts: dict[str, int]
    bytes_per_update: int | None
    micro_batches_in_flight: int
    unknown_shapes: list[str]
    uncounted_ops: list[str]


class Fit(TypedDict):
    """Whether the rank with the highest peak fits a GPU of a given size."""

    gpu_memory_bytes: int
    peak_bytes: int
    #: Otherwise the peak is the allocator's own count.
    is_estimated: bool
    fits: bool


class Problem(TypedDict):
    verdict: str
    key: str
    message: str


class Inputs(TypedDict, total=False):
    """Digests of what a result depends on besides its command."""

    salt: str
    plan: str
    files: dict[str, str]
    variables: dict[str, str]


class Outside(TypedDict):
    """What the script tried beyond its files, and was kept from. The lists are cut short."""

    #: The requests that progdiff answered in a server's place.
    answered: list[str]
    denied: list[str]
    signals: list[str]


class WrittenFiles(TypedDict, total=False):
    """What the script did in its private view of the files. The lists are cut short."""

    count: int
    bytes: int
    paths: list[str]
    #: Those that hold a secret, and so are not kept.
    withheld: list[str]
    removed: list[str]
    denied: list[str]


#: Arguments, variables, libraries and the machine, each by name.
RunSetting = dict[str, dict[str, str]]


class RunRecord(TypedDict, total=False):
    schema: int
    paddle: str | None
    device: str | None
    backend: str | None
    mode: str | None
    model: str | None
    script: list[str] | None
    optimizer: str | None
    world_size: int | None
    #: As many as were asked for, or were needed for two updates.
    steps: int | None
    seed: int | None
    variant: str
    #: If any variant of the command had some: the names of those in this one. Their arguments end `script`.
    switches: list[str]
    command: str
    samples_per_step: int | None
    status: str | None
    reason: str | None
    verdict: str
    problems: list[Problem]
    warnings: list[str]
    coverage: CoverageRecord
    #: Of the rank with the highest peak.
    cost: CostRecord
    #: Present if kernels only allocated their results, so that no value was real.
    shapes_only: bool
    fit: Fit
    notes: list[str]
    strategies: Strategies
    ranks: list[RankRecord]
    emulated: list[str]
    loss_is_of_last_micro_batch: bool
    replica_drift: float | None
    most_drifted_parameter: str | None
    equivalence: Equivalence | None
    resume: Resume
    evaluation: Evaluation
    provoked: list[Provoked]
    #: How many steps the script means to make, if it was stopped and its loops show that.
    planned_steps: int
    values: list[Value]
    #: Of all ranks' parameters, after each step.
    checksums: list[int]
    setting: RunSetting
    measured: Measured
    workarounds: list[str]
    #: The names of the programs that the script ran besides main and startup.
    other_programs: list[str]
    #: What the script calls each parameter of a static program.
    parameter_paths: dict[str, str]
    #: The rings that the script made in Python, outside any program: the members of each, by ring id.
    python_rings: dict[str, list[list[int]]]
    inputs: Inputs
    #: Absent if the script wrote in place.
    written: WrittenFiles
    outside: Outside
    #: The checks that could not be made, and the findings that the run has withdrawn, in words.
    not_judged: list[str]
    #: The files of the job folder that progdiff wrote.
    files: list[str]
    #: Never stored: the job folder's path, and whether a matrix took the result from an earlier run.
    folder: str
    reused: bool


def steps_watched(run: RunRecord) -> int:
    return max((len(rank.get("is_update") or rank.get("step_seconds", ())) for rank in run.get("ranks", ())), default=0)


def updates_made(run: RunRecord) -> int:
    """Not those that AMP skipped."""
    counts = [0]
    for rank in run.get("ranks", ()):
        updates = rank.get("is_update") or [True] * len(rank.get("step_seconds", ()))
        counts.append(sum(updates) - sum(rank.get("skipped", ())))
    return max(counts)


def json_safe(value: Any) -> Any:
    """JSON has no NaN or infinity: they become null."""
    if isinstance(value, dict):
        return {key: json_safe(item) for key, item in value.items()}
    if isinstance(value, list):
        return [json_safe(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
