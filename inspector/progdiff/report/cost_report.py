"""Estimated costs in words. Each is marked as an estimate, beside the measurement if a run made one."""

from collections.abc import Sequence

from progdiff.cost.estimate import Cost, cost_of, largest_cost
from progdiff.cost.memory import PARTS
from progdiff.ir.job import Job
from progdiff.ir.program import Program
from progdiff.ir.run import CostRecord
from progdiff.report import stats, words
from progdiff.report.document import Line, Span, Table, line
from progdiff.report.op_row import short_type

_NAMES_SHOWN = 3
COLUMNS = ("est. peak", "arithmetic", "sent/update")


def _change(texts: Sequence[str]) -> str:
    """`9.8 → 3.1 GiB`, or one value if they are equal."""
    first, last = texts[0], texts[-1]
    number, _, unit = first.partition(" ")
    return first if first == last else f"{number if last.endswith(f' {unit}') else first} → {last}"


def measured_peak(job: Job) -> float | None:
    """The highest of any rank, as in the table of a run's figures."""
    return stats.largest(job.run or {}, "peak_memory_bytes")


def _basis(costs: Sequence[Cost]) -> str:
    settings = [cost.setting for cost in costs]
    told = ["estimated"]
    if all(setting.batch_size for setting in settings):
        told.append(f"batch {_change([str(setting.batch_size) for setting in settings])}")
        told[-1] += " assumed; --batch-size sets it" * any(setting.is_assumed for setting in settings)
    if any(setting.in_flight > 1 for setting in settings):
        told.append(f"{_change([str(setting.in_flight) for setting in settings])} micro-batches in flight")
    return ", ".join(told)


def _listed(names: list[str]) -> str:
    return ", ".join(names[:_NAMES_SHOWN]) + ", …" * (len(names) > _NAMES_SHOWN)


def _gaps(costs: Sequence[Cost]) -> list[Line]:
    shapes = list(dict.fromkeys(name for cost in costs for name in cost.unknown_shapes))
    ops = list(dict.fromkeys(name for cost in costs for name in cost.uncounted_ops))
    told = [f"{words.count(len(shapes), 'tensor')} of unknown shape ({_listed(shapes)})"] * bool(shapes)
    told += [f"the arithmetic of {_listed(ops)}"] * bool(ops)
    return [line((f"not counted: {' and '.join(told)}", "warning"), hang=2)] * bool(told)


def cost_lines(sides: Sequence[tuple[Job, Program]]) -> list[Line]:
    """For one program, or for two as before and after."""
    costs = [cost_of(*side) for side in sides]
    before, after = costs[0].flops, costs[-1].flops
    arithmetic = _change([words.flops(before), words.flops(after)])
    if costs[1:] and before:
        arithmetic = "unchanged" if before == after else f"{after / before - 1:+.0%}"
    first: list[str | Span] = [
        f"peak memory {_change([words.size(cost.peak_bytes) for cost in costs])} ",
        "on both sides " * (len(costs) > 1 and words.size(costs[0].peak_bytes) == words.size(costs[1].peak_bytes)),
        (f"({_basis(costs)})", "dim"),
        f", arithmetic {arithmetic}" * bool(before or after),
    ]
    peaks = [measured_peak(job) for job, _ in sides]
    first.append(f"; measured peak {_change([words.size(peak) for peak in peaks])}" * any(peaks))
    parts = [
        f"{part} {_change([words.size(cost.parts[part]) for cost in costs])}"
        for part in PARTS
        if any(cost.parts[part] for cost in costs)
    ]
    lines = [line(*first, target="memory", hang=2), line((", ".join(parts), "dim"), target="memory", hang=2)]
    return lines[: 1 + bool(parts)] + _gaps(costs)


def cells(cost: CostRecord | None) -> list[str]:
    """For COLUMNS. `≥` marks a figure from which something unknown is missing."""
    if not cost:
        return ["–"] * len(COLUMNS)
    return [
        "≥ " * bool(cost["unknown_shapes"]) + words.size(cost["peak_bytes"]),
        "≥ " * bool(cost["uncounted_ops"]) + words.flops(cost["flops"]),
        words.size(cost["bytes_per_update"]),
    ]


def basis_line(costs: Sequence[CostRecord | None]) -> Line:
    known = [cost for cost in costs if cost]
    sizes = " or ".join(dict.fromkeys(str(cost["batch_size"]) for cost in known if cost["batch_size"]))
    assumed = " (assumed; --batch-size sets it)" * any(cost["batch_size_is_assumed"] for cost in known)
    told = "Memory, arithmetic and traffic are estimates, for the rank with the highest peak"
    return line((told + f", at batch {sizes}{assumed}" * bool(sizes), "dim"))


def largest_records(jobs: Sequence[Job]) -> list[CostRecord | None]:
    return [cost.as_record() if (cost := largest_cost(job)) else None for job in jobs]


def peak_table(cost: Cost, most: int) -> Table:
    """The largest of the tensors that make up the peak. Each leads to the op that made it."""
    flow = cost.flow
    alive = cost.memory.at_peak
    rows: list[list[str | Span]] = []
    for found, size in alive[:most]:
        name = flow.name[found.value]
        rows.append([words.size(size), cost.memory.part_of(found), (short_type(flow.var(name)), "dim"), name])
    if rest := alive[most:]:
        rows.append([words.size(sum(size for _, size in rest)), "", "", (f"{len(rest):,} smaller ones", "dim")])
    return Table(
        ["size", "part", "type", "tensor"],
        rows,
        [flow.ops[found.start] if found.start >= 0 else None for found, _ in alive[:most]],
    )
