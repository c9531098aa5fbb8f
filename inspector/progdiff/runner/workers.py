"""Gives each task to the kind of process that suits it."""

import os
import re
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace

from progdiff.protocol.events import Event, EventReader
from progdiff.protocol.task import Task, free_port
from progdiff.runner import shapes_only
from progdiff.runner.cluster import Cluster
from progdiff.runner.devices import list_gpus
from progdiff.runner.fork_server import ForkServer
from progdiff.runner.guarding import Guard, guarded
from progdiff.runner.job_folder import Claim
from progdiff.runner.launcher import launch
from progdiff.runner.plan import Plan
from progdiff.runner.processes import Outcome, Watcher, remedy_for_denials

_OUT_OF_MEMORY = re.compile("out of memory|ResourceExhausted", re.IGNORECASE)
#: Told of each event, with the variant that it belongs to; and often with None, so that it can interrupt.
Progress = Callable[[str, Event | None], None]


class Workers:
    def __init__(self, plan: Plan, claim: Claim, progress: Progress) -> None:
        self.plan, self.new_folder, self.progress, self._claim = plan, claim.new_folder, progress, claim
        self._server = ForkServer(plan.environment, plan.mode)

    def close(self) -> None:
        self._server.close()

    def _watcher(self, variant: str | None) -> Watcher:
        def watch(events: list[Event]) -> None:
            for event in (*(events if variant else ()), None):
                self.progress(variant or "", event)

        return watch

    def _launch(self, task: Task, cluster: Cluster, variant: str | None, gpus: str | None = None) -> Outcome:
        variables = os.environ | dict(self.plan.environment.given)
        task = replace(task, secret_variables={name: variables[name] for name in self.plan.secrets.variables})
        with guarded(task, self._claim.job_folders) as (task, guard):
            outcome = launch(self.plan.environment, task, guard, cluster, self._watcher(variant), gpus)
        return _settled(guard, outcome)

    def together(self, task: Task, variant: str | None = None) -> Outcome:
        """Run all ranks at once. Their events are shown if they are a variant's."""
        cluster = self.plan.options.cluster
        if self.plan.options.shapes_only:
            return self._in_turns(task, variant)
        if task.device != "cpu" or cluster.nodes > 1:
            return self._launch(task, cluster, variant)
        with guarded(replace(task, store_port=free_port("127.0.0.1")), self._claim.job_folders) as (task, guard):
            outcome = self._server.run_together(task, guard, self._watcher(variant))
        return _settled(guard, outcome)

    def _in_turns(self, task: Task, variant: str | None) -> Outcome:
        task = replace(task, hollow_kernels=shapes_only.hollow_kernels(self.plan.environment, self.plan.cache))
        with guarded(task, self._claim.job_folders) as (task, guard):
            ranks = [replace(task, rank=rank) for rank in range(task.ranks)]
            (outcome,) = self._server.run_alone([ranks], [guard], self._watcher(variant))
        return _settled(guard, shapes_only.with_calls_compared(outcome))

    def alone(self, tasks: list[Task], ranks: list[int] | None, variant: str | None = None) -> list[Outcome]:
        """Run these ranks of each task on CPUs, with no peers. None stands for all copies of one card."""
        with ExitStack() as stack:
            lone = (replace(task, device="cpu", is_alone=True) for task in tasks)
            started = [stack.enter_context(guarded(task, self._claim.job_folders)) for task in lone]
            groups = [[replace(task, rank=rank) for rank in ranks or range(_copies(task))] for task, _ in started]
            outcomes = self._server.run_alone(groups, [guard for _, guard in started], self._watcher(variant))
        return [_settled(guard, outcome) for (_, guard), outcome in zip(started, outcomes)]

    def on_one_card(self, tasks: list[Task]) -> list[Outcome]:
        """Run references, on their tasks' device. The copies of an eager one run at once, and no others have peers."""
        if tasks[0].device == "cpu":
            return self.alone(tasks, None)
        outcomes = list(map(self._on_own_gpus, tasks))
        if any(_OUT_OF_MEMORY.search(outcome.reason or "") for outcome in outcomes):  # it needs its sharding to fit
            return self.alone([replace(task, folder=str(self.new_folder())) for task in tasks], None)
        return outcomes

    def _on_own_gpus(self, task: Task) -> Outcome:
        copies = _copies(task)
        # The launcher gives a lone rank every GPU that it can see.
        visible = list_gpus(dict(self.plan.environment.given).get("CUDA_VISIBLE_DEVICES"))
        if len(visible) < copies:
            return Outcome(EventReader(task.folder), "crashed", f"{copies} copies need as many GPUs on this node")
        gpus = ",".join(gpu.id for gpu in visible[:copies])
        return self._launch(replace(task, is_alone=True, rank=None if task.is_one_card else 0), Cluster(), None, gpus)


def _copies(task: Task) -> int:
    return task.ranks if task.is_one_card else 1


def _settled(guard: Guard, outcome: Outcome) -> Outcome:
    """Once its processes are gone."""
    outcome.journal = guard.journal
    if outcome.reason:
        outcome.reason += remedy_for_denials(guard.journal)
    return outcome
