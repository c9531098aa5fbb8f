"""The recordings that there are, and how the judge asks for more."""

from collections.abc import Iterable
from functools import cache

from progdiff.judge.steps import Step, steps_in
from progdiff.recording.experiments import Experiment
from progdiff.recording.recording import Recording


class Needed(Exception):
    def __init__(self, experiments: list[Experiment]) -> None:
        self.experiments = experiments


class Starts:
    def __init__(self, recordings: Iterable[Recording]) -> None:
        self.recordings = {recording.experiment: recording for recording in recordings}
        self._steps = cache(lambda experiment: steps_in(self.recordings[experiment]))

    @property
    def main(self) -> Recording:
        return self.recordings[Experiment()]

    def need(self, *experiments: Experiment) -> None:
        """Those that are asked for together may run at once."""
        if missing := [experiment for experiment in experiments if experiment not in self.recordings]:
            raise Needed(missing)

    def __getitem__(self, experiment: Experiment) -> Recording:
        self.need(experiment)
        return self.recordings[experiment]

    def steps(self, experiment: Experiment) -> list[Step]:
        self.need(experiment)
        return self._steps(experiment)
