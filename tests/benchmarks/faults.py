"""Plants every kind of fault at random places in sound jobs, and counts detections and false alarms."""

import random
import sys
import tempfile
from pathlib import Path

import progdiff
from tests.support.commands import build
from tests.support.faults import FAULTS, NotApplicable, plant_and_check
from tests.support.jobs import build_sound_jobs, sound_in_corpus

#: Arguments to the benchmark seed other places.
PLANTINGS_PER_JOB = 1


def measure(folders, seed):
    jobs = {name: progdiff.load(folder) for name, folder in folders.items() if "bert_large" not in name}
    sound = {name: progdiff.check(job) for name, job in jobs.items()}
    alarms = [f"{name}: {finding.message}" for name, result in sound.items() for finding in result.errors]
    planted = caught = 0
    for fault in FAULTS:
        outcomes = []
        for name, job in jobs.items():
            for attempt in range(PLANTINGS_PER_JOB):
                try:
                    is_caught, findings = plant_and_check(
                        job, fault, random.Random(f"{seed} {fault} {name} {attempt}"), sound[name]
                    )
                except NotApplicable:
                    continue
                outcomes.append(is_caught)
                if not is_caught:
                    print(f"  missed in {name}: {[(finding.rule, finding.what) for finding in findings]}")
        print(f"{sum(outcomes):4}/{len(outcomes):<4} {fault}")
        planted, caught = planted + len(outcomes), caught + sum(outcomes)
    print(*alarms, sep="\n")
    print(
        f"{len(FAULTS)} kinds, {caught} of {planted} caught at the right op; {len(alarms)} false errors "
        f"on {len(jobs)} sound jobs"
    )
    return caught == planted and not alarms


def main():
    with tempfile.TemporaryDirectory() as scratch:
        folders = build_sound_jobs(Path(scratch)) | sound_in_corpus()
        ernie = build(
            Path(scratch) / "ernie",
            "ernie-tiny",
            ["gm+amp+recompute", "sharding+recompute", "pipeline+recompute", "tp+recompute"],
        )
        return measure(folders | {f"ernie-tiny/{name}": folder for name, folder in ernie.items()}, seed=sys.argv[1:])


if __name__ == "__main__":
    sys.exit(not main())
