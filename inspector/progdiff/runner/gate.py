"""A run, with its pin written, or held to a pin, an earlier job or a revision."""

import os
import re
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from progdiff.diff.values import switched_off
from progdiff.errors import ProgdiffError
from progdiff.ir.job import Job
from progdiff.ir.run import FAILURES, USUAL_STEPS, RunRecord
from progdiff.pins import compare, files
from progdiff.pins.files import Pin
from progdiff.pins.pin import pin_of
from progdiff.pins.result import RunResult
from progdiff.readers.load import attach_callstacks
from progdiff.readers.variants import load_all
from progdiff.runner import revision
from progdiff.runner.plan import Options, Plan, carry_out
from progdiff.runner.record import load_dumps
from progdiff.runner.variant import Variant

Train = Callable[[Plan], list[RunRecord]]
_UNSEEDED = "two starts of the script differ from each other. Give it fixed seeds"


def job_of(record: RunRecord) -> Job:
    return load_dumps(Path(record["folder"])) or Job([], record["folder"], record)


@dataclass
class Gate:
    options: Options
    variants: list[Variant]
    train: Train

    def _pin_of(self, jobs: list[Job]) -> Pin:
        return {(job.run or {}).get("variant", ""): pin_of(job, self.options.steps or USUAL_STEPS) for job in jobs}

    def _aside(self, scratch: Path, options: Options, variants: list[Variant]) -> list[Job]:
        """A run whose job folders are not kept."""
        options = replace(options, out=str(scratch / "runs"), in_place=False, network=False, profile=False)
        return list(map(job_of, carry_out(options, variants, self.train)))

    def _of_revision(self, name: str, scratch: Path) -> Pin:
        top, tree = revision.take_out(name, scratch)
        directory = tree / Path.cwd().resolve().relative_to(top)
        directory.mkdir(parents=True, exist_ok=True)
        # A Python that lies in the checkout stays where it is.
        inside = re.compile(rf"{re.escape(str(top))}(?![^/:\s])(?!\S*/python[\d.]*$)")
        path = [f"PYTHONPATH={os.environ['PYTHONPATH']}"] if "PYTHONPATH" in os.environ and self.options.script else []
        script = [inside.sub(lambda found: str(tree), word) for word in (*path, *self.options.script)]
        jobs = self._aside(scratch, replace(self.options, script=script, directory=str(directory)), self.variants)
        for job in jobs:
            if job.run and job.run["status"] in FAILURES:
                raise ProgdiffError(f"--against {name}: the job fails at that revision: {job.run['reason']}")
            self._require_own_code(job, top, name)
        return self._pin_of(jobs)

    @staticmethod
    def _require_own_code(job: Job, top: Path, name: str) -> None:
        for main in job.programs[:1]:
            attach_callstacks(job, main)
            for frame in {frame for op in main.live_ops() for frame in op.callstack}:
                if f'File "{top}/' in frame and "-packages/" not in frame:
                    raise ProgdiffError(
                        f"--against {name}: that revision ran {frame.split(chr(34))[1]} of the checkout, as it is "
                        "installed from there or is not in git. Pin that revision instead"
                    )

    def _baseline(self, against: str) -> Pin:
        if os.path.isfile(against):
            return files.read(Path(against))
        if os.path.isdir(against):
            jobs = load_all([against])
            if not all(job.run for job in jobs):
                raise ProgdiffError(f"{against}: is no job folder of `progdiff run`")
            return self._pin_of(jobs)
        with tempfile.TemporaryDirectory(prefix="progdiff-") as scratch:
            return self._of_revision(against, Path(scratch).resolve())

    def _differs_from_itself(self, variant: Variant, now: Pin, exact: bool) -> bool:
        first = now[variant.name]
        options = self.options if switched_off(first.as_run) else replace(self.options, equivalence=False)
        with tempfile.TemporaryDirectory(prefix="progdiff-") as scratch:
            second = self._pin_of(self._aside(Path(scratch), options, [variant]))[variant.name]
        return bool(second.values) and compare.values_change(first, second, exact) is not None

    def run(self, pin: str | None, against: str | None, exact: bool) -> RunResult:
        if exact and not against:
            raise ProgdiffError("--exact goes with --against")
        if pin:
            files.require_writable(Path(pin))
        before = self._baseline(against) if against else {}
        if len(before) == len(self.variants) == 1:
            before = {self.variants[0].name: next(iter(before.values()))}
        if against and (lacking := [own.name for own in self.variants if own.name not in before]):
            raise ProgdiffError(f"{against}: has no variant {lacking[0]}, only {', '.join(before)}")
        records = carry_out(self.options, self.variants, self.train)
        result = RunResult(records, list(map(job_of, records)), against)
        now = self._pin_of(result.jobs) if pin or against else {}
        for variant, job in zip(self.variants, result.jobs) if against else ():
            for main in job.distinct_mains():
                attach_callstacks(job, main)
            result.held.append(
                held := compare.compare(variant.name, before[variant.name], now[variant.name], job, exact)
            )
            others = [change for change in held.changes if change.kind != "values"]
            if others != held.changes and self._differs_from_itself(variant, now, exact):
                held.changes, held.doubt = others, _UNSEEDED
        if pin and not any(record["status"] in FAILURES for record in records):
            files.write(Path(pin), now)
            result.pinned = f"Pinned in {pin}."
        elif pin:
            result.pinned = f"{pin} was not written, as the job did not get to its end."
        return result
