"""What a pin holds of a job. Lines of code are left out, so that an edit elsewhere in a file changes no pin."""

import re
import zlib
from collections import Counter
from itertools import groupby

from msgspec import Struct, field

from progdiff.checks.findings import NOTE
from progdiff.checks.run import check
from progdiff.diff.values import has_dropout, precision_of
from progdiff.ir.flow import flow_of
from progdiff.ir.job import Job
from progdiff.ir.layers import layers_of
from progdiff.ir.numbers import settings_of
from progdiff.ir.program import Op, Program, derived
from progdiff.ir.run import RankRecord, RunRecord, RunSetting
from progdiff.ir.traffic import messages_of
from progdiff.ir.values import UPDATE, Value

#: Of a larger job, only the first compared step and the last one's updates are kept.
_MOST_VALUES = 500
_LINE = re.compile(r"(?<=\.py):\d+")
_FOLDERS = re.compile(r"(?<![\w.~-])(?:/[^/\s=,:;'\"]+)+/(?=[^/\s])")
_NUMBER = re.compile(r"\d[\d.,]*(?:e[-+]?\d+)?")
WHOLE_MODEL = "the model"


class Known(Struct, frozen=True):
    """A finding."""

    rule: str
    severity: str
    #: Without its numbers.
    what: str
    #: How many tensors it is about, and by what share they depart.
    count: int = 0
    size: float = 0


class Pinned(Struct):
    """One variant."""

    status: str
    ranks: int
    setting: RunSetting
    cost: dict[str, int]
    findings: list[Known]
    #: By the first rank that has such a program, and then by phase and layer.
    ops: dict[int, dict[str, str]]
    collectives: dict[int, list[str]]
    #: By step: each rank's loss, and a checksum of all parameters.
    losses: list[list[float | None]]
    checksums: list[int]
    values: list[Value]
    #: Whether the values are of steps that were repeated without the run's own dropout masks.
    hides_dropout: bool = False
    precision: str = "float32"
    #: For each mark in `ops`, the settings that it stands for. Those that are no numbers have marks in turn.
    marks: dict[str, str] = field(default_factory=dict)

    @property
    def as_run(self) -> RunRecord:
        ranks = [RankRecord(rank=rank, loss=losses) for rank, losses in enumerate(self.losses)]
        run = RunRecord(values=self.values, ranks=ranks, checksums=self.checksums, setting=self.setting)
        if self.precision != "float32":
            run["strategies"] = {"detected": {"amp": {"dtype": self.precision}}}
        return run | RunRecord(equivalence={"not_covered": ["dropout"] * self.hides_dropout})


def _mark(settings: object) -> str:
    return f"#{zlib.crc32(repr(settings).encode()) % 2**24:06x}"


def _settings(op: Op, program: Program) -> list[tuple[str, object]]:
    return sorted(item for item in settings_of(op, flow_of(program)).items() if "/" not in str(item[1]))


def _marks(programs: list[Program]) -> dict[str, str]:
    firsts = ((own[0], main) for main in programs for alike in ops_by_layer(main).values() for own in alike.values())
    return {
        _mark(settings): " ".join(
            f"{name}={value if isinstance(value, (int, float)) else _mark(value)}" for name, value in settings
        )
        for op, main in firsts
        if not op.sub_blocks and (settings := _settings(op, main))
    }


def _described(op: Op, program: Program) -> str:
    if op.sub_blocks:  # Paddle lists their operands in no fixed order
        return op.type.removeprefix("pd_op.")
    flow = flow_of(program)
    result = flow.var(op.output_names[0]) if op.output_names else None
    settings = _settings(op, program)
    kind = f" {result.dtype}{list(result.shape or ())}".replace(", ", ",") if result and result.dtype else ""
    return op.type.removeprefix("pd_op.") + kind + f" {_mark(settings)}" * bool(settings)


@derived
def ops_by_layer(program: Program) -> dict[str, dict[str, list[Op]]]:
    """By phase and layer, in the order of the step: the ops that are described alike."""
    groups: dict[str, dict[str, list[Op]]] = {}
    for op, path in zip(flow_of(program).ops, layers_of(program)):
        layer = _LINE.sub("", ".".join(path)) or WHOLE_MODEL
        groups.setdefault(f"{op.phase} {layer}", {}).setdefault(_described(op, program), []).append(op)
    return groups


def _counted(text: str, count: int) -> str:
    return f"{text} ×{count}" if count > 1 else text


def _collectives(program: Program) -> list[str]:
    told = (
        f"{own.op.kind.value} {own.dtype}[{own.elements}] among {own.op.attrs.get('ranks') or f'ring {own.ring}'}"
        for own in messages_of(program)
    )
    return [_counted(text, len(list(alike))) for text, alike in groupby(told)]


def _findings(job: Job, run: RunRecord) -> list[Known]:
    departure = (run.get("equivalence") or {}).get("first_divergence") or {}
    known = []
    for finding in (own for own in check(job, ignore=("run-failed",)).findings if own.severity != NOTE):
        size = departure.get("difference") if finding.rule == "equivalence" else None
        what = _NUMBER.sub("N", without_folders(finding.what))
        known.append(Known(finding.rule, finding.severity, what, len(finding.variables), float(f"{size or 0:.3g}")))
    unsettled = (own for own in run.get("problems", ()) if own["verdict"] == "inconclusive")
    return known + [Known(own["key"], "inconclusive", "") for own in unsettled]


def _values(run: RunRecord) -> list[Value]:
    values, paths = run.get("values", []), run.get("parameter_paths", {})
    if len(values) > _MOST_VALUES:
        first, last = values[0]["step"], values[-1]["step"]
        values = [own for own in values if own["step"] == first or (own["step"], own["phase"]) == (last, UPDATE)]
        values = [own for own in values if "/" not in own["name"]]  # the optimizer's state shows in those updates
    kept = []
    for value in values:
        own = value | Value(name=_LINE.sub("", paths.get(value["name"], value["name"])))
        own |= Value(gap=None, tolerance=float(f"{own['tolerance']:.2g}")) if "tolerance" in own else Value()
        own.pop("line", None)
        kept.append(own)
    return kept


def without_folders(text: str) -> str:
    return _FOLDERS.sub("…/", text)


def pin_of(job: Job, steps: int) -> Pinned:
    run = job.run or RunRecord()
    mains = job.distinct_mains()
    ops = {
        main.rank: {
            place: "; ".join(_counted(text, len(own)) for text, own in alike.items())
            for place, alike in ops_by_layer(main).items()
        }
        for main in mains
    }
    collectives = {main.rank: _collectives(main) for main in mains}
    first_with = {str((ops[rank], collectives[rank])): rank for rank in reversed(ops)}
    ranks = sorted(first_with.values())
    setting = {
        part: {name: without_folders(text) for name, text in listed.items()}
        for part, listed in run.get("setting", {}).items()
    }
    cost = {
        name: figure for name, figure in run.get("cost", {}).items() if type(figure) is int and name != "batch_size"
    }
    return Pinned(
        run.get("status") or "built",
        len(job.ranks),
        setting,
        cost,
        _findings(job, run),
        {rank: ops[rank] for rank in ranks},
        {rank: collectives[rank] for rank in ranks},
        [list(rank.get("loss", ()))[:steps] for rank in run.get("ranks", ())],
        run.get("checksums", [])[:steps],
        _values(run),
        has_dropout(run),
        precision_of(run),
        _marks(mains),
    )


def counts_in(described: str) -> Counter[str]:
    parts = (part.partition(" ×") for part in described.split("; ") if part)
    return Counter({text: int(count) if count.isdecimal() else 1 for text, _, count in parts})
