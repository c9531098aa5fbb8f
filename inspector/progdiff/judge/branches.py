"""What happens when one rank alone takes a branch on its own value."""

from math import inf

from progdiff.ir.run import Provoked
from progdiff.judge import measurements
from progdiff.judge.starts import Starts
from progdiff.recording.experiments import PROVOKED, Experiment
from progdiff.recording.recording import Recording
from progdiff.recording.records import Step

#: The branch is forced in the second step. The third shows what has come of it.
_STEPS, _MOST_BRANCHES = 3, 3


def _has_left_out_an_update(recording: Recording, main: Recording) -> bool:
    """Some rank then makes more backward passes for a step than it does unprovoked."""
    usual = {(step.rank, step.step): len(step.divisors) for step in main.of(Step)}
    return any(len(step.divisors) > usual.get((step.rank, step.step), inf) for step in recording.of(Step))


def provoke(starts: Starts) -> list[Provoked]:
    """Only the branches that part the ranks."""
    parting: list[Provoked] = []
    for line in starts.main.facts.own_branches[:_MOST_BRANCHES]:
        recording = starts[Experiment(PROVOKED, _STEPS, branch=line)]
        measured = measurements.measure(recording, None)
        if recording.status == "hung":
            parting.append({"line": line, "seen": f"the job hung, as {recording.reason}"})
        elif measured.get("skipped_batch"):
            seen = "it left out its backward pass and that pass's collectives, so it runs out of batches first"
            parting.append({"line": line, "seen": seen})
        elif recording.status is None and _has_left_out_an_update(recording, starts.main):
            seen = "it left out its update and that update's collectives, so it runs out of batches first"
            parting.append({"line": line, "seen": seen})
        elif recording.status is None and (drift := measured.get("drift")):
            parting.append({"line": line, "seen": f"the replicas drifted apart in step {drift['step']}"})
    return parting
