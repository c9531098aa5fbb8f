"""Checking 64 ranks of BERT-large against checking one, as whole processes."""

import re
import shutil
import tempfile
from pathlib import Path

import progdiff
from tests.benchmarks.common import report, time_in_turns
from tests.support.commands import PROGDIFF, build

RANKS = 64


def widen(source, target):
    """Building 64 ranks takes minutes, and they differ from two only in their place and in the factor 1/N."""
    target.mkdir()
    endpoints = [f"127.0.0.1:{6170 + rank}" for rank in range(RANKS)]
    main, startup = ((source / f"{name}_program.txt.0").read_text() for name in ("main", "startup"))
    for rank, endpoint in enumerate(endpoints):
        own = re.sub(
            r"other_endpoints = \[.*?\]",
            f"other_endpoints = {[other for other in endpoints if other != endpoint]}",
            startup,
        )
        own = own.replace("endpoint = 127.0.0.1:6170", f"endpoint = {endpoint}").replace(
            ", rank = 0", f", rank = {rank}"
        )
        own = own.replace("nranks = 2", f"nranks = {RANKS}").replace(",".join(endpoints[:2]), ",".join(endpoints))
        (target / f"startup_program.txt.{rank}").write_text(own)
        (target / f"main_program.txt.{rank}").write_text(main.replace("scale = 0.5,", f"scale = {1 / RANKS},"))


def main():
    with tempfile.TemporaryDirectory() as folder:
        whole, one = Path(folder) / "whole", Path(folder) / "one"
        widen(build(Path(folder), "bert-large", ["gm"], "--timeout", "900")["gm"], whole)
        one.mkdir()
        for path in whole.glob("*.0"):
            shutil.copy(path, one)
        (single, _), (many, peak) = time_in_turns([[*PROGDIFF, "check", one], [*PROGDIFF, "check", whole]], 3)
        findings = progdiff.check(whole).findings
    report(
        [
            (
                f"64 ranks: {many:.1f} s and {peak:.0f} MB, {many / single:.1f} times one rank's "
                f"{single:.2f} s (at most 15)",
                many <= 15 * single,
            ),
            (f"{len(findings)} findings on the 64 sound ranks", not findings),
        ]
    )


if __name__ == "__main__":
    main()
