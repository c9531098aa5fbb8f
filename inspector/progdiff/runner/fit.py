"""Whether a variant fits a GPU's memory."""

from progdiff.ir.run import RunRecord


def add_fit(record: RunRecord, gpu_memory: int | None) -> None:
    """By the allocator's peak if every rank has one, else by the estimate. A job that failed has shown neither."""
    record.pop("fit", None)
    counted = [int(rank.get("peak_memory_bytes") or 0) for rank in record["ranks"]]
    is_counted = bool(counted) and all(counted)
    peak = max(counted) if is_counted else record["cost"]["peak_bytes"] if "cost" in record else None
    if gpu_memory and peak and record["status"] in ("built", "trained"):
        fits = peak <= gpu_memory
        record["fit"] = {
            "gpu_memory_bytes": gpu_memory,
            "peak_bytes": peak,
            "is_estimated": not is_counted,
            "fits": fits,
        }
