"""The ways in which a script is started. The judge names one, and the runner carries it out."""

from dataclasses import dataclass

MAIN, REPEAT, ONE_CARD, RESTART, ORIGIN, PROVOKED = "main", "repeat", "one card", "restart", "origin", "provoked"
#: What one card is given, from least to most.
UNTOUCHED, SAMPLES, REPLICAS = RUNGS = ("untouched", "samples", "replicas")
#: How the columns of a layer's output fall into the tensors that the script cuts it into: (which tensor, how many).
Cut = tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class Experiment:
    kind: str = MAIN
    #: How many steps it goes through. The main run's are the user's choice.
    steps: int = 0
    without_dropout: bool = False
    full_precision: bool = False
    rung: str = ""
    #: The ranks that work on each of a step's different batches.
    groups: tuple[tuple[int, ...], ...] = ()
    #: The ops whose Python numbers come from the data, and so are given with it.
    given_numbers: tuple[str, ...] = ()
    #: On one card, the cuts of those split layers whose parts are interleaved.
    cuts: tuple[tuple[str, Cut], ...] = ()
    #: Each weight is off by this share, up or down as the seed has it.
    nudge: float = 0
    nudge_seed: int = 0
    #: For a restart: the steps of the repeat whose files it begins with, or 0 for the main run's.
    saved_by: int = 0
    #: The line of the branch at which the last rank is sent the other way.
    branch: str = ""
    #: On one card: it trains for at most this many steps, up to its first evaluation.
    evaluates_within: int = 0

    @property
    def job(self) -> "Experiment":
        """The start on real ranks that it builds on."""
        if self.without_dropout or self.full_precision:
            return Experiment(REPEAT, self.steps, self.without_dropout, self.full_precision)
        return Experiment(REPEAT, self.saved_by) if self.saved_by else Experiment()
