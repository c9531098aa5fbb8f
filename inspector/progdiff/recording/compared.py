"""What a rank, or one card, records of a step that is compared."""

from dataclasses import dataclass, field
from typing import NamedTuple

from progdiff.ir.values import Summary, packed, unpacked
from progdiff.recording.experiments import Cut
from progdiff.recording.records import Record

#: How data reaches the step: as a model's argument, in an op beside a result of the model, from outside while the
#: model runs, or out of a call that makes a tensor.
INPUT, TARGET, ATTRIBUTE, MADE, DRAWN = "input", "target", "attribute", "made", "drawn"
#: The optimizer's part of a step, for the ops that follow a backward pass.
AFTER_BACKWARD = "after backward"


class Tensor(NamedTuple):
    """Which of a step's tensors."""

    phase: str
    #: A layer's path in the forward phase, and otherwise a parameter's or a buffer's name.
    name: str
    #: For the optimizer's state of that parameter, which one.
    slot: str = ""

    @property
    def label(self) -> str:
        return f"{self.name}/{self.slot}" if self.slot else self.name


@dataclass
class Row:
    tensor: Tensor
    #: The count, the sum and the sum of squares.
    sums: tuple[float, float, float]
    sketch: str = ""
    line: str | None = None
    #: On a rank: which part of a split tensor it has, and where sharding's slice of that begins.
    part: str = ""
    start: int | None = None
    #: Of an output, the length of the last axis that its sketch goes by.
    width: int = 0
    #: On one card: the ranks that hold this part. With none, all do.
    ranks: list[int] = field(default_factory=list)
    #: For a change, the norm of one rounding error in each of the values.
    last_digits: float = 0

    @staticmethod
    def of(tensor: Tensor, summary: Summary) -> "Row":
        return Row(tensor, (summary.elements, summary.total, summary.squares), packed(summary.sketch))

    @property
    def summary(self) -> Summary:
        return Summary(*self.sums, unpacked(self.sketch))


@dataclass
class Data:
    """All that came by one way in a step. Each sum is the same in whatever order and pieces the samples come."""

    name: str
    role: str
    elements: int = 0
    total: float = 0
    squares: float = 0
    #: Of a function of each value that the other two sums say nothing about.
    scrambled: float = 0
    #: The values of one sample. Each sample has a mark: these are the sums of its square, and of its product with the
    #: mark of the same sample of the step's first input.
    width: int = 0
    marks: float = 0
    pairs: float | None = None
    #: On one card: whether the script has made it by itself, of raw samples that it was given.
    is_own_work: bool = False


@dataclass
class OpSeen:
    """The first call of an op at a line."""

    op: str
    line: str
    #: The layer whose output came next, or `loss`, or AFTER_BACKWARD.
    before: str
    #: The Python numbers of its first few different calls.
    numbers: list[list[float]] = field(default_factory=list)
    is_differentiated: bool = False

    @property
    def place(self) -> str:
        return f"{self.op} at {self.line}"


@dataclass
class Compared(Record):
    kind = "compared"
    step: int
    rows: list[Row] = field(default_factory=list)
    data: list[Data] = field(default_factory=list)
    ops: list[OpSeen] = field(default_factory=list)
    #: The optimizer's, in words.
    settings: dict[str, str] = field(default_factory=dict)
    #: The coarsest that it computes in, and whether AMP chose that.
    precision: str = "float32"
    has_amp: bool = False
    is_skipped: bool = False
    is_distributed: bool = False
    is_semi_automatic: bool = False
    #: Ranks with the same `replica` hold one model between them. `peers` split its layers.
    replica: list[int] | None = None
    peers: list[int] = field(default_factory=list)
    stages: int = 1
    #: Of the data where it entered, and where it was made.
    entry_checksum: int | None = None
    source_checksum: int = 0
    model_calls: int = 0
    passes: int = 0
    #: Where it drops values, and where it draws numbers that one card cannot be given.
    dropout_at: str | None = None
    draws_at: str | None = None
    #: What became of a static program's dropout: `pinned` or `off`.
    dropout: str | None = None
    #: The states that Python's and numpy's generators have come to since the script began.
    generators: list[int] = field(default_factory=list)
    #: Where a layer takes statistics over this rank's batch, and over all ranks'.
    own_statistics_at: str | None = None
    shared_statistics_at: str | None = None
    #: For each op of the loss, its largest operand's size.
    sizes: dict[str, int] = field(default_factory=dict)
    #: For each layer that is split by columns. None where its output goes into an op that cannot be seen through.
    cuts: dict[str, Cut | None] = field(default_factory=dict)
    #: Each is a line and two checksums: of what tensor-parallel peers set beside a result, or of a dropout's input
    #: and mask.
    peer_inputs: list[tuple[str | None, int, int]] = field(default_factory=list)
    peer_masks: list[tuple[str | None, int, int]] = field(default_factory=list)
    #: The buffers that the loss depends on, each with the line that reads it; and those that a backward pass writes.
    read_state: dict[str, str] = field(default_factory=dict)
    written_in_backward: list[str] = field(default_factory=list)
    #: The name, dtype and line of state to which less is added than its last digit.
    lost_steps: tuple[str, str, str] | None = None
    #: On one card: what it was given, in words; the split weights that it had to join; and whether the script reduces.
    given: list[str] = field(default_factory=list)
    joined: list[str] = field(default_factory=list)
    reduces_by_itself: bool = False


@dataclass
class Rates(Record):
    """Of each optimizer that updated in a step, in turn. None for one that follows a metric, and so no schedule."""

    kind = "rates"
    step: int
    rates: list[float | None]
    is_skipped: bool = False


@dataclass
class Kept(Record):
    """All state, as the step after a checkpoint begins. Its sketches go by places in the whole tensors."""

    kind = "kept"
    #: How many steps came before, in this start.
    step: int
    #: The first input of that step's models.
    batch: Data
    rows: list[Row] = field(default_factory=list)
    #: Each moving average with the weight that it follows, as that step ends.
    averages: list[tuple[Row, Row]] = field(default_factory=list)
