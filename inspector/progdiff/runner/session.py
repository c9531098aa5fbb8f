"""Carries out a plan: one job folder for each variant."""

import json
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from progdiff import __version__
from progdiff.cost.estimate import largest_cost
from progdiff.errors import OwnFailure, ProgdiffError, Refusal
from progdiff.ir.job import Job
from progdiff.ir.run import Outside, RunRecord
from progdiff.judge import run as judge
from progdiff.judge.starts import Starts
from progdiff.judge.verdict import add_verdict
from progdiff.protocol.digests import digest
from progdiff.protocol.events import EventReader
from progdiff.protocol.task import Task, work_folder
from progdiff.recording import files
from progdiff.recording.records import Facts
from progdiff.runner import job_folder, kept_files, resolution
from progdiff.runner.experiments import Experiments
from progdiff.runner.fit import add_fit
from progdiff.runner.plan import Plan
from progdiff.runner.processes import Outcome
from progdiff.runner.record import add_what_was_applied, load_dumps, rank_records, start_record
from progdiff.runner.setting import setting_of
from progdiff.runner.variant import Switches, Variant
from progdiff.runner.workers import Progress, Workers
from progdiff.runner.written import Written

_MAY_QUOTE_THE_SCRIPT = (
    "reason",
    "notes",
    "problems",
    "warnings",
    "equivalence",
    "resume",
    "provoked",
    "written",
    "outside",
)
_JOURNALED = ("looked_for", "answered", "denied_outside", "signals")


def _cut_short_by(trouble: BaseException) -> str:
    if isinstance(trouble, KeyboardInterrupt):
        return "the job trained, but its comparisons were interrupted. Run it again to finish them"
    return f"the job trained, but progdiff could not finish its comparisons: {trouble}"


def _outside(journal: dict[str, list[Any]]) -> Outside | None:
    def listed(kind: str) -> list[str]:
        return list(dict.fromkeys(journal[kind]))[: kept_files.MOST_LISTED]

    outside = Outside(answered=listed("answered"), denied=listed("denied_outside"), signals=listed("signals"))
    return outside if any(outside.values()) else None


def plan_digest(plan: Plan, variant: Variant, salt: str) -> str:
    """Of all that a result depends on, but the files and variables that its ranks read."""
    options = plan.options
    decided = [plan.command(variant.name, build_only=False), variant.strategies, variant.given, plan.model]
    decided.append(plan.secrets.in_words(plan.script_of(variant)))
    return digest(json.dumps([*decided, plan.environment.packages, __version__, options.equivalence]).encode(), salt)


class Session:
    def __init__(self, plan: Plan, claim: job_folder.Claim, workers: Workers) -> None:
        self.plan, self.claim, self.workers = plan, claim, workers
        self._written: dict[tuple[str, ...], Written | None] = {}
        self._resolved: dict[str, resolution.Resolved] = {}

    def survey(self, switches: Switches) -> Written | None:
        """What the script asks of Paddle, given these of its own arguments."""
        if tuple(switches) not in self._written:
            self._written[tuple(switches)] = None
            with suppress(Refusal):  # the run is refused too, and keeps its logs
                self._written[tuple(switches)] = resolution.survey(self.workers, switches)
        return self._written[tuple(switches)]

    def surveyed(self, variant: Variant) -> Written | None:
        return self._written.get(tuple(variant.switches))

    def resolve(self, variants: list[Variant]) -> None:
        alike: dict[tuple[str, ...], list[Variant]] = {}
        for variant in variants:
            alike.setdefault(tuple(variant.switches), []).append(variant)
        for group in alike.values():
            if self.plan.options.script and any(
                found.strategies or found.given or not found.keeps_written for found in group
            ):
                self.survey(group[0].switches)
            self._resolved |= resolution.resolve(self.workers, group, self.surveyed(group[0]))

    def _task(self, action: str, name: str) -> Task:
        resolved = self._resolved[name]
        return self.plan.task(action, self.claim.new_folder(), resolved.variant, resolved.complete)

    def run(self, variant: Variant, build_only: bool) -> RunRecord:
        """Build or train one variant, and publish its folder whatever happens to the ranks."""
        action, outcome = "build" if build_only else "train", None
        task = self._task(action, variant.name)
        try:
            if build_only and task.mode in ("static", "auto") and self.plan.options.device != "gpu":
                task.device = "cpu"
                (outcome,) = self.workers.alone([task], list(range(task.ranks)), variant.name)
                if outcome.reader.of_kind("needs peers"):
                    task, outcome = self._task(action, variant.name), None
            outcome = outcome or self.workers.together(task, variant.name)
        except KeyboardInterrupt:
            outcome = Outcome(EventReader(task.folder), "interrupted", "the run was interrupted")
            outcome.reader.poll()
            if any(Path(task.folder).glob("main_program.*")) and not (self.claim.parent / variant.name).exists():
                self._publish(variant, task, outcome)
            raise
        except OwnFailure as failure:
            reason = f"the script is not at fault, but progdiff could not go on: {failure}"
            raise OwnFailure(self._with_logs(variant, task, reason)) from None
        except Refusal as refusal:
            raise Refusal(self._with_logs(variant, task, str(refusal))) from None
        if outcome.journal.get("denied_outside") and "Permission denied" in (outcome.reason or ""):
            outcome.status = "interrupted"
            raise ProgdiffError(f"{outcome.reason}. The logs are in {self._publish(variant, task, outcome)['folder']}")
        return self._publish(variant, task, outcome)

    def _with_logs(self, variant: Variant, task: Task, reason: str) -> str:
        outcome = Outcome(EventReader(task.folder), "interrupted", reason)
        try:
            outcome.reader.poll()
            return f"{reason}. The logs are in {self._publish(variant, task, outcome)['folder']}"
        except (OSError, ValueError):  # the disk is full
            return reason

    def _record_of(self, variant: Variant, task: Task, outcome: Outcome) -> tuple[RunRecord, Job | None]:
        """With its dumps, and without any judgement."""
        plan, facts = self.plan, outcome.reader.recording.facts
        record = start_record(plan, task, outcome, facts)
        record |= RunRecord(variant=variant.name, command=plan.command(variant.name))
        if any(found.switches for found in plan.variants):
            record["switches"] = list(variant.switches)
        job, strategies = load_dumps(Path(task.folder), record), record["strategies"]
        if job and len(outcome.reader.of_kind("built")) >= len(job.ranks) and outcome.status != "build failed":
            add_what_was_applied(strategies, job, facts)
        if job and not any(program.partial for program in job.programs) and (cost := largest_cost(job)):
            record["cost"] = cost.as_record()
        record["ranks"] = rank_records(outcome.reader, job, strategies["settings"])
        record["setting"] = setting_of(plan, task, facts.variables_read)
        add_fit(record, plan.options.gpu_memory)
        journal = {kind: plan.prepared.journal.get(kind, []) + outcome.journal.get(kind, []) for kind in _JOURNALED}
        if task.salt and not task.in_place:  # in place, the guard sees no file
            record["inputs"] = {"salt": task.salt, "plan": plan_digest(plan, variant, task.salt)}
            record["inputs"] |= {"files": dict(journal["looked_for"]), "variables": dict(facts.variables)}
        if outside := _outside(journal):
            record["outside"] = outside
        return record, job

    def _starts_of(self, task: Task, outcome: Outcome, is_whole: bool) -> Starts:
        """`is_whole` unless this node has only some of the ranks' records."""
        options, main = self.plan.options, outcome.recording_of(task)
        if task.action == "train":
            can_restart = options.cluster.nodes == 1 and task.has_private_files and bool(kept_files.paths_written(task))
            asked = Facts(is_to_be_compared=options.equivalence and is_whole, has_left_checkpoint=can_restart)
            main.add(
                replace(
                    asked,
                    is_built_in=not options.script,
                    resumes_in_other_layout=bool(options.resume_as or options.resume_ranks),
                    resumes_by_arguments=bool(options.resume_with.strip()),
                )
            )
        return Starts([main])

    def _resumed(self, variant: Variant, main: Task) -> Task | None:
        options = self.plan.options
        if options.resume_as and options.resume_as.name not in self._resolved:
            self.resolve([options.resume_as])
        if not (options.resume_as or options.resume_ranks):
            return None
        task = self._task("train", options.resume_as.name) if options.resume_as else main
        return replace(task, ranks=options.resume_ranks or main.ranks)

    def _try_settings(self, variant: Variant, record: RunRecord, facts: Facts) -> None:
        options, resolved = self.plan.options, self._resolved[variant.name]
        own = {} if options.records_inputs or options.is_capture else facts.written_settings or {}
        idle = resolution.settings_without_effect(self.workers, resolved, self.surveyed(variant), own)
        # What Paddle applied outside the programs leaves no mark in them.
        record["strategies"]["without_effect"] = [key for key in idle if key.split(".")[0] not in (facts.applied or ())]

    def _publish(self, variant: Variant, task: Task, outcome: Outcome) -> RunRecord:
        plan, folder, name = self.plan, Path(task.folder), variant.name
        record, job = self._record_of(variant, task, outcome)
        first_rank = min((rank["rank"] for rank in record["ranks"]), default=0)
        if plan.options.cluster.nodes > 1:
            # Rank 0's node gathers the whole job. The nodes may share a file system.
            name += f".from-rank-{first_rank}" * bool(first_rank)
            self.claim.add([name])
            job_folder.check_target(self.claim.parent / name, plan.options.overwrite or bool(first_rank))
        starts = self._starts_of(task, outcome, is_whole=job is not None and not first_rank)
        facts, trouble = starts.main.facts, None
        judge.measure(starts, record)
        try:
            if job and not first_rank and outcome.status in (None, "built, not run") and record["mode"] != "eager":
                self._try_settings(variant, record, facts)
            if record["status"] == "trained" and facts.is_to_be_compared:
                self.workers.progress(variant.name, {"kind": "comparing"})
            Experiments(self.workers, task, starts, self._resumed(variant, task)).until_answered(
                partial(judge.compare, starts, record)
            )
        except (KeyboardInterrupt, OwnFailure, OSError) as error:
            trouble = error
        add_verdict(record, job, facts, _cut_short_by(trouble) if trouble else None)
        for path in work_folder(folder).glob("tape.*"):  # the disk may be full
            path.unlink()
        if task.has_private_files:
            record["written"] = kept_files.collect(task, outcome.journal, plan.secrets)
        for log in folder.glob("workerlog.*"):
            kept_files.mask(log, plan.secrets)
        files.write(folder, list(starts.recordings.values()), plan.secrets.in_json)
        record |= plan.secrets.in_json({key: record[key] for key in _MAY_QUOTE_THE_SCRIPT if key in record})  # type: ignore[literal-required]
        target = self.claim.publish(folder, name, record)
        if target.name != name:
            record["notes"].append(f"{self.claim.parent / name} keeps its earlier results; this run is in {target}")
        published = {"kind": "published", "record": record, "folder": str(target), "has_programs": job is not None}
        self.workers.progress(variant.name, published)
        if isinstance(trouble, KeyboardInterrupt):
            raise trouble
        return record | RunRecord(folder=str(target))


@contextmanager
def session(plan: Plan, progress: Progress) -> Iterator[Session]:
    # Which node writes a variant's folder is known only once its ranks have numbers.
    names = [variant.name for variant in plan.variants] if plan.options.cluster.nodes == 1 else []
    with (
        job_folder.claim(Path(plan.options.out), names) as claim,
        closing(Workers(plan, claim, progress)) as workers,
    ):
        try:
            yield Session(plan, claim, workers)
        except ProgdiffError as error:
            raise type(error)(plan.secrets.in_json(str(error))) from None


def run(plan: Plan, progress: Progress) -> list[RunRecord]:
    with session(plan, progress) as started:
        for variant in plan.variants:
            job_folder.check_target(started.claim.parent / variant.name, plan.options.overwrite)
        started.resolve(plan.variants)
        return [started.run(variant, plan.options.build_only) for variant in plan.variants]
