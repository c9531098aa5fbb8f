"""Gives each task to the kind of process that suits it."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from progdiff.runner.cluster import Cluster
from progdiff.runner.fork_server import ForkServer
from progdiff.runner.launcher import launch
from progdiff.runner.plan import Plan
from progdiff.runner.processes import Outcome, Watcher
from progdiff.runner.protocol import Event, Task

#: Told of each event, with the variant that it belongs to; and often with None, so that it can interrupt.
Progress = Callable[[str, Event | None], None]


class Workers:
    def __init__(self, plan: Plan, new_folder: Callable[[], Path], progress: Progress) -> None:
        self.plan, self.new_folder, self.progress = plan, new_folder, progress
        self._server = ForkServer(plan.environment, plan.mode)

    def close(self) -> None:
        self._server.close()

    def _watcher(self, variant: str | None) -> Watcher:
        def watch(events: list[Event]) -> None:
            for event in (*(events if variant else ()), None):
                self.progress(variant or "", event)

        return watch

    def together(self, task: Task, variant: str | None = None) -> Outcome:
        """Run all ranks at once. Their events are shown if they are a variant's."""
        cluster = self.plan.options.cluster
        if task.device == "cpu" and cluster.nodes == 1:
            return self._server.run_together(task, self._watcher(variant))
        return launch(self.plan.environment, task, cluster, self._watcher(variant))

    def alone(self, tasks: list[Task], ranks: list[int], variant: str | None = None) -> list[Outcome]:
        """Run these ranks of each task on CPUs, with no peers."""
        groups = [[replace(task, rank=rank, device="cpu") for rank in ranks] for task in tasks]
        return self._server.run_alone(groups, self._watcher(variant))

    def one_process(self, task: Task) -> Outcome:
        """Run rank 0 with no peers, on the task's device."""
        if task.device == "cpu":
            return self.alone([task], [0])[0]
        return launch(self.plan.environment, replace(task, rank=0, is_alone=True), Cluster(), self._watcher(None))
