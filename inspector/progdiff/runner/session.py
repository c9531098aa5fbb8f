"""Carries out a plan: one job folder for each variant."""

import copy
import json
import shutil
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from progdiff.diff.compare import compare
from progdiff.errors import ProgdiffError
from progdiff.ir.job import Job
from progdiff.runner import equivalence, job_folder, layout
from progdiff.runner.fork_server import ForkServer
from progdiff.runner.launcher import Cluster, launch
from progdiff.runner.plan import Plan
from progdiff.runner.processes import Outcome
from progdiff.runner.protocol import Event, EventReader, Settings, Task
from progdiff.runner.record import Record, build_record, judge, load_dumps
from progdiff.runner.variant import Variant

#: Told of each event, with the variant that it belongs to; and often with None, so that it can interrupt.
Progress = Callable[[str, Event | None], None]


@dataclass
class Resolved:
    given: Settings
    complete: Settings


class Session:
    def __init__(self, plan: Plan, server: ForkServer, scratch: Path, progress: Progress) -> None:
        self.plan, self.server, self.scratch, self.progress = plan, server, scratch, progress
        self.settings: dict[str, Resolved] = {}
        self._folders = 0
        self._references: dict[str, Outcome] = {}

    def _new_folder(self) -> Path:
        self._folders += 1
        folder = self.scratch / str(self._folders)
        folder.mkdir()
        return folder

    def _watcher(self, name: str, tell: bool = True) -> Callable[[list[Event]], None]:
        def watch(events: list[Event]) -> None:
            for event in (*(events if tell else ()), None):
                self.progress(name, event)

        return watch

    def resolve(self) -> None:
        """Check every variant's settings, so that a typing mistake costs no training."""
        plan, options = self.plan, self.plan.options
        asking = [variant for variant in plan.variants if variant.given or variant is plan.variants[0]]
        tasks = [
            [plan.task("resolve", self._new_folder(), variant, {}, rank=0, extra={"given": variant.given})]
            for variant in asking
        ]
        given: dict[str, Settings] = {}
        unused: list[dict[str, str]] = []
        for variant, outcome in zip(asking, self.server.run(tasks, self._watcher("", tell=False))):
            if outcome.status:
                raise ProgdiffError(f"{variant.name}: {outcome.reason}")
            (event,) = outcome.reader.of_kind("resolved")
            given[variant.name] = event["settings"]
            unused.append(dict(event["unused"]))
        for key, message in unused[0].items():
            if all(key in keys for keys in unused):
                raise ProgdiffError(message.replace("this variant does not use", "no variant uses"))
        for variant in plan.variants:
            own = given.get(variant.name, {})
            self.settings[variant.name] = Resolved(
                own, layout.complete(variant.strategies, own, options.ranks, options.batch_size)
            )

    def run(self, variant: Variant, build_only: bool) -> Record:
        """Build or train one variant, and publish its folder whatever happens to the ranks."""
        plan, folder = self.plan, self._new_folder()
        task = plan.task("build" if build_only else "train", folder, variant, self.settings[variant.name].complete)
        task.extra["sample"] = plan.options.equivalence
        try:
            if build_only and plan.mode == "static":
                task.device = "cpu"
                (outcome,) = self.server.run(
                    [[replace(task, rank=rank) for rank in range(task.ranks)]], self._watcher(variant.name)
                )
            else:
                outcome = launch(plan.environment, task, plan.options.cluster, self._watcher(variant.name))
        except KeyboardInterrupt:
            outcome = Outcome(EventReader(folder), "interrupted", "the run was interrupted")
            outcome.reader.poll()
            if any(folder.glob("main_program.*")) and not plan.folder(variant).exists():
                self._publish(variant, task, outcome)
            raise
        return self._publish(variant, task, outcome)

    def _publish(self, variant: Variant, task: Task, outcome: Outcome) -> Record:
        plan, folder, target = self.plan, Path(task.folder), self.plan.folder(variant)
        job = load_dumps(folder)
        record = build_record(plan.environment, task, outcome, job)
        record |= {
            "variant": variant.name,
            "command": plan.command(variant.name),
        }
        first_rank = min((rank["rank"] for rank in record["ranks"]), default=0)
        if plan.options.cluster.nodes > 1 and first_rank:
            # Rank 0's node gathers the whole job. The nodes may share a file system.
            target = target.with_name(f"{target.name}.from-rank-{first_rank}")
            job_folder.check_target(target, overwrite=True)
        elif job is not None and outcome.status in (None, "built, not run"):
            record["strategies"]["without_effect"] = self._settings_without_effect(variant)
            if record["status"] == "trained" and plan.options.equivalence:
                record["equivalence"] = self._equivalence(variant, record, job, outcome.reader)
        judge(record, job)
        job_folder.publish(folder, target, record)
        self.progress(
            variant.name,
            {"kind": "published", "record": record, "folder": str(target), "has_programs": job is not None},
        )
        return record | {"folder": target.name}

    def _equivalence(self, variant: Variant, record: Record, job: Job, reader: EventReader) -> Record:
        if reason := equivalence.why_incomparable(record, job):
            return {"equal": None, "summary": f"not compared: {reason}"}
        plan, request = self.plan, equivalence.reference_request(reader)
        key = json.dumps(request, sort_keys=True)
        if key not in self._references:
            self.progress(variant.name, {"kind": "comparing"})
            size = request["samples"] * request["batches"] * request["merged_steps"]
            task = plan.task("reference", self._new_folder(), Variant(""), {}, ranks=1, batch_size=size, extra=request)
            watcher = self._watcher(variant.name, tell=False)
            if plan.device == "gpu":  # CUDA does not survive a fork
                self._references[key] = launch(plan.environment, task, Cluster(), watcher)
            else:
                (self._references[key],) = self.server.run([[replace(task, rank=0)]], watcher)
        reference = self._references[key]
        if reference.status:
            return {"equal": None, "summary": f"not compared: the one-process run failed ({reference.reason})"}
        return equivalence.compare(record, reader, reference.reader)

    def _settings_without_effect(self, variant: Variant) -> list[str]:
        """Build the first and last rank with each setting left out, and see whether the programs change."""
        plan, options, resolved = self.plan, self.plan.options, self.settings[variant.name]
        trials = {"": resolved.complete}
        for owner, values in resolved.given.items() if plan.mode != "eager" else ():
            for name in values:
                fewer = copy.deepcopy(resolved.given)
                del fewer[owner][name]
                try:
                    trials[f"{owner}.{name}"] = layout.complete(
                        variant.strategies, fewer, options.ranks, options.batch_size
                    )
                except ProgdiffError:
                    continue  # without it, the variant cannot even be laid out
                if trials[f"{owner}.{name}"] == resolved.complete:
                    # It repeats progdiff's own default, so Fleet's default is what to compare with.
                    del trials[f"{owner}.{name}"][owner][name]
        if len(trials) == 1:
            return []
        folders = {label: self._new_folder() for label in trials}
        groups = [
            [
                plan.task(
                    "build", folders[label], variant, settings, rank=rank, device="cpu", extra={"programs_only": True}
                )
                for rank in {0, options.ranks - 1}
            ]
            for label, settings in trials.items()
        ]
        outcomes = self.server.run(groups, self._watcher(variant.name, tell=False))
        jobs = {label: load_dumps(folders[label]) for label, outcome in zip(trials, outcomes) if not outcome.status}
        whole = jobs.pop("", None)
        return [label for label, job in jobs.items() if whole and job and compare(whole, job).same]


@contextmanager
def session(plan: Plan, progress: Progress) -> Iterator[Session]:
    scratch = job_folder.scratch_beside(Path(plan.options.out) / "any")
    try:
        with closing(ForkServer(plan.environment, plan.mode)) as server:
            started = Session(plan, server, scratch, progress)
            started.resolve()
            yield started
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def check_targets(plan: Plan) -> None:
    for variant in plan.variants:
        job_folder.check_target(plan.folder(variant), plan.options.overwrite)


def run(plan: Plan, progress: Progress) -> list[Record]:
    with session(plan, progress) as started:
        return [started.run(variant, plan.options.build_only) for variant in plan.variants]
