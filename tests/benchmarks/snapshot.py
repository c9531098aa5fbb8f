"""Findings and coverage of many jobs, to hold a change of the analysis to.

`python -m tests.benchmarks.snapshot FILE [FOLDER ...]` covers the built jobs, the corpus and all jobs below the
folders. The first call writes FILE, and later ones print what differs from it.
"""

import json
import sys
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import progdiff
from tests.support.jobs import unpack_committed_jobs
from tests.support.paths import CORPUS


def jobs_below(root):
    folders = {path.parent for path in Path(root).rglob("*main_program*") if "x10" not in str(path)}
    return {str(folder): folder for folder in sorted(folders)}


def outcome(folder):
    try:
        result = progdiff.check(folder)
    except progdiff.ProgdiffError as error:
        return {"findings": [str(error)], "verified": 0, "parameters": 0, "unverified": {}}
    return {
        "findings": sorted(f"{found.severity} {found.rule}: {found.what}" for found in result.findings),
        "verified": result.coverage.verified,
        "parameters": result.coverage.parameters,
        "unverified": dict(Counter(result.coverage.unverified.values())),
    }


def print_differences(before, after):
    for name in sorted(before.keys() & after.keys()):
        old, new = before[name], after[name]
        if (old["findings"], old["verified"]) != (new["findings"], new["verified"]):
            print(f"{name}: {old['verified']} -> {new['verified']} of {new['parameters']} {new['unverified']}")
            for sign, own, other in (("-", old, new), ("+", new, old)):
                for finding in sorted(set(own["findings"]) - set(other["findings"])):
                    print(f"  {sign} {finding}")
    sound = [name for name in before.keys() & after.keys() if "error" not in " ".join(before[name]["findings"])]
    old, new = (sum(side[name]["verified"] for name in sound) for side in (before, after))
    print(
        f"{len(after)} jobs. In the {len(sound)} that had no error, {old:,} parameters were verified, and {new:,} are"
    )


def main(file, *roots):
    with tempfile.TemporaryDirectory() as scratch, ProcessPoolExecutor() as pool:
        folders = unpack_committed_jobs(Path(scratch))
        for root in (CORPUS, *roots):
            folders |= jobs_below(root)
        outcomes = dict(zip(folders, pool.map(outcome, folders.values())))
    if Path(file).exists():
        print_differences(json.loads(Path(file).read_text()), outcomes)
    else:
        Path(file).write_text(json.dumps(outcomes, indent=1))


if __name__ == "__main__":
    main(*sys.argv[1:])
