"""Tries every combination of some strategies, and shrinks each failure to its smallest set."""

import os
from collections.abc import Callable
from itertools import combinations

from progdiff.errors import ProgdiffError
from progdiff.ir.run import RunRecord
from progdiff.judge.verdict import UNFINISHED
from progdiff.protocol.digests import file_digest, variable_digest
from progdiff.readers.folder import FAILED_SUFFIX
from progdiff.runner import job_folder
from progdiff.runner.fit import add_fit
from progdiff.runner.plan import Plan
from progdiff.runner.session import Session, plan_digest, session
from progdiff.runner.variant import AS_WRITTEN, Variant
from progdiff.runner.workers import Progress


def combinations_of(parts: list[str], largest: int | None, first: str = "baseline") -> list[str]:
    """The one with no part, then the combinations from small to large."""
    if len(set(parts)) < len(parts) or "baseline" in parts:
        raise ProgdiffError("name each strategy once, and leave out baseline: the matrix always has it")
    sizes = range(1, min(largest or len(parts), len(parts)) + 1)
    return [first, *("+".join(chosen) for size in sizes for chosen in combinations(parts, size))]


def _combinations_in_script(started: Session, largest: int | None) -> list[str]:
    written = started.survey({})
    if written is None or not written.strategies:
        return [AS_WRITTEN]
    parts = [name for name in written.strategies if name != "tensor_parallel" or written.split == 1]
    # A named variant gets checkpoints that the script lacks, so none of them would be the script itself.
    differs = "recompute" in parts and not written.has_checkpoints
    return combinations_of(parts, largest) + [AS_WRITTEN] * differs


def _what_changed(plan: Plan, variant: Variant, record: RunRecord) -> str | None:
    if record["status"] == "interrupted":
        return "it was interrupted"
    if any(problem["key"] == UNFINISHED for problem in record.get("problems", ())):
        return "its comparison was cut short"
    if "inputs" not in record:
        return "its inputs are not recorded"
    salt, variables = record["inputs"]["salt"], record["inputs"]["variables"]
    if record["inputs"]["plan"] != plan_digest(plan, variant, salt):
        return "its settings have changed, or the installed packages have"
    if record["device"] not in (None, plan.device) and not plan.options.build_only:
        return "it ran on another device"
    changed = [path for path, known in record["inputs"]["files"].items() if file_digest(path, salt) != known]
    changed += [name for name, known in variables.items() if variable_digest(name, os.environ.get(name), salt) != known]
    return f"{changed[0]} has changed" if changed else None


def _reusable(started: Session, variant: Variant, progress: Progress) -> RunRecord | None:
    """The record that an earlier matrix made from the same inputs."""
    plan, folder = started.plan, started.claim.parent / variant.name
    if job_folder.record_in(failed := folder.with_name(folder.name + FAILED_SUFFIX)):
        folder = failed
    if plan.options.overwrite or (record := job_folder.record_in(folder)) is None:
        job_folder.check_target(started.claim.parent / variant.name, plan.options.overwrite)
        return None
    commands = [plan.command(variant.name, build_only) for build_only in (False, True)]
    if record.get("command") not in commands or record["paddle"] != plan.environment.paddle.partition(".post")[0]:
        raise ProgdiffError(f"{folder} is from a run with other options; choose another --out, or pass --overwrite")
    if change := _what_changed(plan, variant, record):
        progress(variant.name, {"kind": "outdated", "reason": change})
        return None
    add_fit(record, plan.options.gpu_memory)
    return record | RunRecord(folder=str(folder), reused=True)


def run_matrix(
    plan: Plan, progress: Progress, largest: int | None, read: Callable[[list[str]], list[Variant]]
) -> list[RunRecord]:
    """Build and check everything first, which is quick. Then train whatever has no known problem.

    A plan with no variants gets those of the script's own strategies, through `read`.
    """
    options = plan.options
    with session(plan, progress) as started:
        variants = plan.variants or read(_combinations_in_script(started, largest))
        if not plan.variants:
            started.claim.add([variant.name for variant in variants])
        records = {variant.name: found for variant in variants if (found := _reusable(started, variant, progress))}

        def needs_training(variant: Variant) -> bool:
            record = records[variant.name]
            was_only_built = record["status"] == "built" and not (record["device"] and record["mode"] == "static")
            return not options.build_only and was_only_built and record["verdict"] in ("ok", "inconclusive")

        if len(records) < len(variants) or any(map(needs_training, variants)):
            started.resolve(variants)
        for variant in variants:
            if variant.name not in records:
                # A build must not take the place of trained results, or a failure in training would cost them.
                was_trained = (job_folder.record_in(started.claim.parent / variant.name) or {}).get(
                    "status"
                ) == "trained"
                written = started.surveyed(variant)
                is_eager = written.is_eager if written else any(found.switches for found in variants)
                builds_first = plan.mode in ("static", "auto") and not was_trained and not is_eager
                records[variant.name] = started.run(variant, options.build_only or builds_first)
        for variant in filter(needs_training, variants):
            records[variant.name] = started.run(variant, build_only=False)
    return [records[variant.name] for variant in variants]
