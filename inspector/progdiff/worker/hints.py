"""What the scripts that we ship and the probes tell each other, beyond what any script shows."""

from typing import Any

from progdiff.worker.rank import Rank

#: The rank that runs the script.
rank: Rank
#: The metrics by name: static variables that the script fetches, or the eager tensors of the current step.
metrics: dict[str, Any] = {}
