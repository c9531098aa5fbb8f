"""Building and checking the 31 combinations of five strategies."""

import os
import tempfile
from pathlib import Path

from tests.benchmarks.common import report, time_once
from tests.support.commands import PROGDIFF

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        seconds, _ = time_once(
            [*PROGDIFF, "matrix", "gm", "recompute", "amp", "localsgd", "sharding", "--build-only", "--out", folder]
        )
        built = len(list(Path(folder).glob("*/main_program.txt.1"))) - 1
    report(
        [
            (
                f"{built} combinations built and checked in {seconds:.0f} s on {os.cpu_count()} cores (at most 120)",
                built == 31 and seconds <= 120,
            )
        ]
    )
