"""Checking and comparing 64 ranks of BERT-large against checking one, and 2,048 of a small hybrid against 256."""

import re
import shutil
import tempfile
from pathlib import Path

import progdiff
from tests.benchmarks.common import report, time_in_turns
from tests.support.commands import PROGDIFF, build

RANKS = 64


def _endpoint(rank):
    return f"127.0.0.1:{6170 + rank}"


def _in_larger_ring(line, members, rank):
    endpoints = [_endpoint(member) for member in members]
    values = {
        "endpoint": _endpoint(rank),
        "other_endpoints": [other for other in endpoints if other != _endpoint(rank)],
        "endpoints": ",".join(endpoints),
        "nranks": len(members),
        "rank": members.index(rank),
    }
    return re.sub(
        r"\b(\w+) = (\[.*?\]|\S+(?=, ))", lambda found: f"{found[1]} = {values.get(found[1], found[2])}", line
    )


def widen(source, target, ranks, split=1):
    """Building many ranks takes long, and more replicas differ from two only in their place and in the factor 1/N.

    `split` ranks in a row split the layers between them.
    """
    target.mkdir()
    for rank in range(ranks):
        main, startup = ((source / f"{name}_program.txt.{rank % split}").read_text() for name in ("main", "startup"))
        lines, first = startup.splitlines(), rank - rank % split
        for at, line in enumerate(lines):
            if "c_gen_nccl_id(" in line:
                peers = [int(port) - 6170 for port in re.findall(r"'127.0.0.1:(\d+)'", line)]
                is_split, is_world = max(peers) < split, len(peers) == 2 * split - 1
                members = (
                    range(first, first + split)
                    if is_split
                    else range(*((ranks,) if is_world else (rank % split, ranks, split)))
                )
            if "c_gen_nccl_id(" in line or "c_comm_init(" in line:
                lines[at] = _in_larger_ring(line, members, rank)
        (target / f"startup_program.txt.{rank}").write_text("\n".join(lines))
        (target / f"main_program.txt.{rank}").write_text(main.replace("scale = 0.5,", f"scale = {split / ranks},"))


def hybrid_goals(folder):
    variant = "tp:tensor_parallel_degree=2"
    source, jobs = build(folder / "hybrid", "mlp", [variant], "--ranks", "4")[variant], {}
    for ranks in (256, 2048):
        widen(source, jobs.setdefault(ranks, folder / str(ranks)), ranks, split=2)
    few, many = (sum(path.stat().st_size for path in job.iterdir()) / 1e6 for job in jobs.values())
    (short, _), (long, peak) = time_in_turns([[*PROGDIFF, "check", job] for job in jobs.values()], 3)
    result = progdiff.check(jobs[2048])
    return [
        (
            f"2,048 ranks, {many:.0f} MB of dumps: {long:.1f} s and {peak:.0f} MB, {long / short:.1f} times the "
            f"{short:.1f} s of 256 ranks, for {many / few:.1f} times the bytes",
            long / short <= many / few,
        ),
        (
            f"{len(result.findings)} findings on them, {result.coverage.verified} parameters verified",
            not result.findings and not result.coverage.unverified,
        ),
    ]


def whole_and_one(folder, source):
    whole, one = folder / f"{source.name}_whole", folder / f"{source.name}_one"
    widen(source, whole, RANKS)
    one.mkdir()
    for path in whole.glob("*.0"):
        shutil.copy(path, one)
    return whole, one


def main():
    with tempfile.TemporaryDirectory() as folder:
        built = build(Path(folder), "bert-large", ["gm", "gm+recompute"], "--timeout", "900")
        (whole, one), (other_whole, other_one) = (whole_and_one(Path(folder), source) for source in built.values())
        commands = [["check", one], ["check", whole], ["diff", one, other_one], ["diff", whole, other_whole]]
        (single, _), (many, peak), (pair, _), (pairs, _) = time_in_turns([[*PROGDIFF, *words] for words in commands], 3)
        findings = progdiff.check(whole).findings
        hybrid = hybrid_goals(Path(folder))
    report(
        [
            (
                f"64 ranks: {many:.1f} s and {peak:.0f} MB, {many / single:.1f} times one rank's "
                f"{single:.2f} s (at most 15)",
                many <= 15 * single,
            ),
            (f"{len(findings)} findings on the 64 sound ranks", not findings),
            (
                f"two such jobs: {pairs:.1f} s, {pairs / pair:.1f} times one pair's {pair:.2f} s (at most 5)",
                pairs <= 5 * pair,
            ),
            *hybrid,
        ]
    )


if __name__ == "__main__":
    main()
