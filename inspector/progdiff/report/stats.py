"""Figures from run.json, and the table that sets variants side by side. Nothing unmeasured is shown."""

from collections import Counter
from collections.abc import Callable, Sequence
from itertools import takewhile
from statistics import fmean, median
from typing import Any, Literal

from progdiff.ir.job import Job
from progdiff.ir.program import Op
from progdiff.ir.run import OpTime, RankRecord, RunRecord
from progdiff.report import words
from progdiff.report.document import Document, Line, Span, Table, line

VERDICT_STYLES = {"ok": "ok", "dropped": "warning", "inconclusive": "warning"}
_BACKENDS = {"nccl": "NCCL", "gloo": "Gloo", "stand-in": "a stand-in for NCCL"}
_NOTHING = "–"


def short_names(jobs: Sequence[Job]) -> list[str]:
    """The jobs' names without the folders that they share."""
    paths = [job.name.split("/") for job in jobs]
    folders = zip(*(path[:-1] for path in paths))
    shared = len(list(takewhile(lambda names: len(set(names)) == 1, folders)))
    return ["/".join(path[shared:]) for path in paths]


def _mean_curve(series: list[list[Any]]) -> list[tuple[int, float]]:
    columns = zip(*(values for values in series if isinstance(values, list) and values))
    return [
        (step, fmean(values))
        for step, values in enumerate(columns, 1)
        if all(isinstance(value, (int, float)) for value in values)
    ]


def loss_curve(run: RunRecord) -> list[tuple[int, float]]:
    """By step, the mean over the ranks that compute it."""
    return _mean_curve([rank.get("loss", []) for rank in run.get("ranks", ())])


def timed_steps(run: RunRecord) -> list[tuple[int, float, bool]]:
    """Each step's number, its slowest rank's seconds, and whether it updated. Warm-up is left out."""
    ranks = [rank for rank in run.get("ranks", ()) if rank.get("step_seconds")]
    seconds = [max(values) for values in zip(*(rank["step_seconds"] for rank in ranks))]
    updates = (ranks[0].get("is_update") if ranks else None) or [True] * len(seconds)
    warm_up = {0, updates.index(True) if True in updates else 0}
    warm_up.update(at for at, was_recorded in enumerate(ranks[0].get("recorded", ()) if ranks else ()) if was_recorded)
    return [
        (at + 1, taken, is_update) for at, (taken, is_update) in enumerate(zip(seconds, updates)) if at not in warm_up
    ]


def time_curve(run: RunRecord) -> list[tuple[int, float]]:
    return [(step, seconds * 1e3) for step, seconds, _ in timed_steps(run)]


def _median_time(run: RunRecord, is_update: bool) -> float | None:
    seconds = [taken for _, taken, updated in timed_steps(run) if updated == is_update]
    return median(seconds) if seconds else None


def step_time(run: RunRecord) -> float | None:
    """The medians of accumulating and of updating steps, in the mix that the run had."""
    updates = next((rank["is_update"] for rank in run.get("ranks", ()) if rank.get("is_update")), [True])
    medians = {is_update: _median_time(run, is_update) for is_update in set(updates)}
    known = [seconds for is_update in updates if (seconds := medians[is_update]) is not None]
    return fmean(known) if known else None


def largest(run: RunRecord, key: Literal["peak_memory_bytes", "bytes_communicated"]) -> float | None:
    return max((found for rank in run.get("ranks", ()) if (found := rank.get(key)) is not None), default=None)


def fitted_op_times(rank: RankRecord) -> list[OpTime]:
    """Timing each op slows it down. So where the times add up to more than a step, they are scaled to fit one."""
    times, whole = rank.get("op_seconds", []), step_time({"ranks": [rank]})
    total = sum(item["seconds"] for item in times)
    factor = whole / total if whole and total > whole else 1
    return [{**item, "seconds": round(item["seconds"] * factor, 8)} for item in times]


def op_seconds(job: Job, rank: int) -> dict[Op, float]:
    """The profile of one rank, joined to the ops of its dump."""
    main = job.program("main", rank)
    own = (found for found in (job.run or {}).get("ranks", ()) if found.get("rank") == rank)
    seconds = {(item["block"], item["index"]): item["seconds"] for item in fitted_op_times(next(own, RankRecord()))}
    return {
        op: seconds[op.block, op.index]
        for op in (main.live_ops() if main and seconds else ())
        if (op.block, op.index) in seconds
    }


def seconds_by(job: Job, rank: int, key: Callable[[Op], str]) -> Counter[str]:
    totals: dict[str, Any] = {}
    for op, seconds in op_seconds(job, rank).items():
        totals[key(op)] = totals.get(key(op), 0) + seconds
    return Counter(totals)


def _how_it_ran(run: RunRecord) -> str:
    ranks = run.get("world_size") or len(run.get("ranks", ()))
    if run.get("shapes_only"):
        return f"stepped for {ranks} ranks with shapes only, and no values"
    if not (device := run.get("device")):
        return f"built for {ranks} ranks, not run"
    backend = run.get("backend")
    return f"ran on {ranks} {device.upper()} rank{'s' * (ranks != 1)} over {_BACKENDS.get(backend or '', backend)}"


def device_line(runs: Sequence[RunRecord]) -> Line:
    described = dict.fromkeys(
        f"{_how_it_ran(run)} (Paddle {run.get('paddle')}, {run.get('mode', 'static')} mode)" for run in runs
    )
    on_cpu = any(run.get("device") == "cpu" and not run.get("shapes_only") for run in runs)
    caveats = ". CPU timings say little about GPUs" * on_cpu
    caveats += ". Half precision was emulated, and has no time or memory" * any(run.get("emulated") for run in runs)
    return line("; ".join(described), (caveats, "dim"))


def _change(curve: list[tuple[int, float]], digits: int) -> str:
    return f"{curve[0][1]:.{digits}g} → {curve[-1][1]:.{digits}g}" if curve else _NOTHING


def _figures(job: Job, run: RunRecord) -> dict[str, str]:
    ranks, seconds = run.get("ranks", []), step_time(run)
    rate, samples = seconds and 1 / seconds, run.get("samples_per_step")
    unit = "CPU " if run.get("device") == "cpu" else ""
    figures = {
        "loss" + " of the last micro-batch" * run.get("loss_is_of_last_micro_batch", False): _change(loss_curve(run), 6)
    }
    for name in dict.fromkeys(name for rank in ranks for name in rank.get("metrics", ())):
        figures[name.replace("_", " ")] = _change(
            _mean_curve([rank.get("metrics", {}).get(name, []) for rank in ranks]), 4
        )
    if skipped := [sum(rank["skipped"]) for rank in ranks if "skipped" in rank]:
        figures["skipped updates"] = f"{max(skipped)} of {sum(ranks[0].get('is_update', ()))}"
    figures[f"{unit}step time"] = words.duration(seconds)
    if _median_time(run, False) is not None:
        figures["  accumulating"] = words.duration(_median_time(run, False))
        figures["  updating"] = words.duration(_median_time(run, True))
    figures["  first step"] = words.duration(
        max((rank["step_seconds"][0] for rank in ranks if rank.get("step_seconds")), default=None)
    )
    figures["steps/s"] = f"{rate:,.1f}" if rate else _NOTHING
    figures["samples/s"] = f"{rate * samples:,.0f}" if rate and samples else _NOTHING
    figures["peak memory"] = words.size(largest(run, "peak_memory_bytes"))
    figures["communicated"] = words.size(largest(run, "bytes_communicated"))
    drift, was_measured = run.get("replica_drift"), run.get("status") == "trained"
    figures["replica drift"] = (
        f"{drift:.3g}"
        if drift is not None
        else "not finite"
        if run.get("most_drifted_parameter")
        else "no replicas"
        if was_measured
        else _NOTHING
    )
    if periods := next((rank["k_steps"] for rank in ranks if rank.get("k_steps")), None):
        figures["k over time"] = " → ".join(str(k) for at, k in enumerate(periods) if not at or k != periods[at - 1])[
            -40:
        ]
    for role, taken in seconds_by(job, job.ranks[0], lambda op: op.phase).items() if job.ranks and seconds else ():
        figures[f"{role} ops"] = words.duration(taken)
    return figures


def runtime_table(jobs: Sequence[Job]) -> Table | None:
    columns = [_figures(job, job.run or {}) for job in jobs]
    names = dict.fromkeys(name for figures in sorted(columns, key=len, reverse=True) for name in figures)
    rows: list[list[str | Span]] = [[name, *(figures.get(name, _NOTHING) for figures in columns)] for name in names]
    rows = [row for row in rows if any(cell != _NOTHING for cell in row[1:])]
    return Table(["", *short_names(jobs)], rows, repeats=1) if rows else None


def add_runtime(document: Document, jobs: Sequence[Job]) -> None:
    if table := runtime_table(jobs):
        table.targets = ["runtime"] * len(table.rows)
        document.heading("Runtime")
        document.add("", device_line([job.run for job in jobs if job.run]), table)


def rank_table(job: Job) -> Table | None:
    run = job.run or {}
    rows: list[list[str | Span]] = [
        [
            str(rank.get("rank")),
            _change(loss_curve({"ranks": [rank]}), 6),
            words.duration(step_time({"ranks": [rank]})),
            words.size(rank.get("peak_memory_bytes")),
            words.size(rank.get("bytes_communicated")),
        ]
        for rank in run.get("ranks", ())
        if rank.get("step_seconds") or rank.get("is_update")
    ]
    return Table(["rank", "loss", "step time", "peak memory", "communicated"], rows) if rows else None


def slowest_ops(job: Job, rank: int, shown: int) -> Table | None:
    seconds = op_seconds(job, rank)
    slowest = sorted(seconds, key=lambda op: -seconds[op])[:shown]
    rows: list[list[str | Span]] = [
        [words.duration(seconds[op]), words.op_place(op), (op.type, op.phase), next(iter(op.output_names), "")]
        for op in slowest
    ]
    return Table(["time", "op", "type", "writes"], rows, slowest) if rows else None
