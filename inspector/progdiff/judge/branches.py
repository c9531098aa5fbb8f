"""What happens when one rank alone takes a branch on its own value."""

from progdiff.ir.run import Provoked
from progdiff.judge import measurements
from progdiff.judge.starts import Starts
from progdiff.recording.experiments import PROVOKED, Experiment

#: The branch is forced in the second step. The third shows what has come of it.
_STEPS, _MOST_BRANCHES = 3, 3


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
        elif recording.status is None and (drift := measured.get("drift")):
            parting.append({"line": line, "seen": f"the replicas drifted apart in step {drift['step']}"})
    return parting
