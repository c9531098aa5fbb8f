"""Fills in what an earlier release's run.json lacks, so that no other code need know of earlier releases."""

import re
from pathlib import Path

from progdiff.ir.run import DRIFT_TOLERANCE, RunRecord

#: What a release wrote that did not yet list its files.
_UNLISTED = re.compile(r"(\w*(main|startup)_program|job_\w+)\.(txt|pb|trace)\.\d+|workerlog\.\d+")


def migrate_run(run: RunRecord, folder: Path) -> None:
    if "files" not in run:
        run["files"] = sorted(path.name for path in folder.iterdir() if _UNLISTED.fullmatch(path.name))
    if "measured" not in run:  # drift was measured only at the end
        run["measured"] = {}
        if (run.get("replica_drift") or 0) > DRIFT_TOLERANCE:
            worst, ranks = run.get("most_drifted_parameter"), list(range(run.get("world_size") or 0))
            run["measured"]["drift"] = {"step": None, "parameters": [worst or "a parameter"], "ranks": ranks}
    if "salt" not in run.get("inputs", {"salt": ""}):  # a matrix runs such a variant again
        run["inputs"]["salt"] = ""
