"""Carries out the starts that the judge asks for, after a main run."""

import shlex
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from progdiff.ir.run import USUAL_STEPS
from progdiff.judge.starts import Needed, Starts
from progdiff.protocol.task import Task
from progdiff.recording.experiments import ONE_CARD, REPLICAS, RESTART, UNTOUCHED, Experiment
from progdiff.recording.records import Step
from progdiff.runner import kept_files
from progdiff.runner.processes import Outcome
from progdiff.runner.scratch import clear_away
from progdiff.runner.variant import Variant
from progdiff.runner.workers import Workers


class Experiments:
    def __init__(self, workers: Workers, main: Task, starts: Starts, resumed: Task | None = None) -> None:
        """`resumed` is the job in the layout in which it is to be restarted, if that is another."""
        self._resumed = resumed
        self._workers, self._main, self._starts = workers, main, starts
        self._tasks = {Experiment(): main}

    def _again(self, experiment: Experiment) -> Task:
        """The job, on its ranks."""
        job = self._resumed if self._resumed and experiment.kind == RESTART else self._main
        task = replace(
            job, experiment=experiment, steps=experiment.steps, waits_for_updates=False, spare_seconds=0, salt=""
        )
        task = replace(
            task, folder=str(self._workers.new_folder()), profile=False, equivalence=experiment.job == experiment
        )
        if experiment.kind != RESTART:
            return task
        saver, arguments = self._tasks[experiment.job], shlex.split(self._workers.plan.options.resume_with)
        checkpoint = kept_files.paths_written(saver)
        return replace(task, script=task.script + arguments, files_from=saver.folder, checkpoint_files=checkpoint)

    def _static_card(self, experiment: Experiment) -> Task:
        plan, main = self._workers.plan, self._main
        # Split layers are whole, and the data is all there, only in a script that runs on one rank.
        is_alone = experiment.rung == UNTOUCHED or self._starts.main.facts.split != 1
        task = plan.task("reference", self._workers.new_folder(), Variant(""), {}, ranks=1 if is_alone else main.ranks)
        if plan.options.script:
            return replace(task, script=main.script)
        samples = main.settings.get("pipeline", {}).get("micro_batch_size", plan.options.batch_size)
        return replace(task, script=plan.shipped_script("static", Variant(""), {}, batch_size=samples))

    def _eager_card(self, experiment: Experiment) -> Task:
        """It keeps AMP, as one card would. A PIR program's AMP is a pass, and one card does without."""
        main = self._main
        return replace(
            main,
            action="reference",
            folder=str(self._workers.new_folder()),
            mode="eager",
            strategies=["amp"] if main.keeps_written or "amp" in main.strategies else [],
            keeps_written=False,
            ranks=len(experiment.groups) if experiment.rung == REPLICAS else 1,
        )

    def _card(self, experiment: Experiment) -> Task:
        job = self._starts[experiment.job]
        task = self._static_card(experiment) if job.facts.mode == "static" else self._eager_card(experiment)
        scheduled = [step.step for step in job.of(Step) if "learning_rate" in step.metrics]
        goes_on = experiment.rung == UNTOUCHED and not experiment.nudge  # to show the rest of a schedule
        return replace(
            task,
            script=task.script + shlex.split(self._workers.plan.options.one_card),
            experiment=experiment,
            steps=max(
                experiment.steps,
                experiment.evaluates_within,
                min(max(scheduled, default=0), USUAL_STEPS) if goes_on else 0,
            ),
            tape_from=self._tasks[experiment.job].folder,
            salt="",
            waits_for_updates=False,
            spare_seconds=0,
        )

    def _add(self, task: Task, outcome: Outcome) -> None:
        self._tasks[task.experiment] = task
        self._starts.recordings[task.experiment] = outcome.recording_of(task)

    def _carry_out(self, experiments: list[Experiment]) -> None:
        for experiment in (own for own in experiments if own.kind != ONE_CARD):
            task = self._again(experiment)
            self._add(task, self._workers.together(task))
        if cards := [self._card(own) for own in experiments if own.kind == ONE_CARD]:
            for task, outcome in zip(cards, self._workers.on_one_card(cards)):
                self._add(task, outcome)
                clear_away(outcome.reader.folder)

    def until_answered(self, question: Callable[[], None]) -> None:
        try:
            while True:
                try:
                    return question()
                except Needed as needed:
                    self._carry_out(needed.experiments)
        finally:
            for task in list(self._tasks.values())[1:]:
                clear_away(Path(task.folder))
