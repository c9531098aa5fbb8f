"""What each rank needs: its peak memory and its traffic, and whether that fits a GPU."""

from collections.abc import Sequence

from progdiff.checks.findings import rank_list
from progdiff.ir.job import Job
from progdiff.ir.run import Fit, RunRecord
from progdiff.ir.traffic import messages_of
from progdiff.report import words
from progdiff.report.document import Document, Span, Table, line

_MOST_ROWS = 8


def fit_text(fit: Fit) -> str:
    peak, room = words.size(fit["peak_bytes"]), words.size(fit["gpu_memory_bytes"])
    return f"the highest peak is {'an estimated ' if fit['is_estimated'] else ''}{peak} of {room}, for tensors alone"


def add_ranks(document: Document, record: RunRecord, job: Job) -> None:
    """For a job that was captured, and so has no runtime figures."""
    alike: dict[tuple[int, int], list[int]] = {}
    for rank in record["ranks"]:
        if (peak := rank.get("peak_memory_bytes")) and (main := job.program("main", rank["rank"])) and not main.partial:
            alike.setdefault((int(peak), sum(message.bytes or 0 for message in messages_of(main))), []).append(
                rank["rank"]
            )
    figures = sorted(alike, reverse=True)
    rows: list[list[str | Span]] = [[rank_list(alike[pair]), *map(words.size, pair)] for pair in figures]
    if len(rows) > _MOST_ROWS:
        rows[_MOST_ROWS - 2 : -1] = [[f"… {len(rows) - _MOST_ROWS + 1} more, in run.json", "", ""]]
    if rows:
        document.add("", line(), Table([record["variant"], "peak memory", "traffic per update"], rows))


def add_ranking(document: Document, records: Sequence[RunRecord]) -> None:
    """The variants that fit and have no problem, with the least work first."""
    judged = [record for record in records if "fit" in record]
    if len(judged) < 2:
        return

    def work(record: RunRecord) -> tuple[float, float]:
        """Of all ranks, for one sample."""
        if (cost := record.get("cost")) is None:
            return 0, 0
        ranks = record["world_size"] or 1
        samples = record.get("samples_per_step") or (cost["batch_size"] or 1) * ranks
        merged = record["strategies"]["detected"].get("gradient_merge", {}) if record["mode"] == "static" else {}
        sent = (cost["bytes_per_update"] or 0) / merged.get("k_steps", 1)
        return float(f"{cost['flops'] * ranks / samples:.3g}"), sent * ranks / samples

    fitting = sorted((record for record in judged if record["fit"]["fits"] and not record["problems"]), key=work)
    document.heading(f"Fits {words.size(judged[0]['fit']['gpu_memory_bytes'])}")
    rows: list[list[str | Span]] = [
        [f"{place}. {record['variant']}", words.size(record["fit"]["peak_bytes"])]
        for place, record in enumerate(fitting, 1)
    ]
    rows += [
        [record["variant"], (f"{words.size(record['fit']['peak_bytes'])}: too large", "error")]
        for record in judged
        if not record["fit"]["fits"]
    ]
    document.add("", Table(["by least arithmetic for a sample, then traffic", "highest peak"], rows))
