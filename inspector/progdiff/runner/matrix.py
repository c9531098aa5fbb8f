"""Tries every combination of some strategies, and shrinks each failure to its smallest set."""

from itertools import combinations

from progdiff.errors import ProgdiffError
from progdiff.readers.records import read_run
from progdiff.runner import job_folder
from progdiff.runner.plan import Plan
from progdiff.runner.record import Record
from progdiff.runner.session import Progress, session
from progdiff.runner.variant import Variant


def combinations_of(parts: list[str], largest: int | None) -> list[str]:
    """The baseline, then the combinations from small to large."""
    if len(set(parts)) < len(parts) or "baseline" in parts:
        raise ProgdiffError("name each strategy once, and leave out baseline: the matrix always has it")
    sizes = range(1, min(largest or len(parts), len(parts)) + 1)
    return ["baseline", *("+".join(chosen) for size in sizes for chosen in combinations(parts, size))]


def _finished(plan: Plan, variant: Variant) -> Record | None:
    """The record of a combination that an earlier, interrupted matrix completed."""
    folder = plan.folder(variant)
    if plan.options.overwrite or not (folder / "run.json").is_file():
        job_folder.check_target(folder, plan.options.overwrite)
        return None
    record = read_run(folder / "run.json")
    same_run = record.get("command", "").removesuffix(" --build-only") == plan.command(variant.name).removesuffix(
        " --build-only"
    )
    if not same_run or record.get("paddle") != plan.environment.paddle.partition(".post")[0]:
        raise ProgdiffError(f"{folder} is from a run with other options; choose another --out, or pass --overwrite")
    return None if record.get("status") == "interrupted" else record


def run_matrix(plan: Plan, progress: Progress) -> list[Record]:
    """Build and check everything first, which is quick. Then train whatever has no known problem."""
    records = {variant.name: record for variant in plan.variants if (record := _finished(plan, variant))}

    def needs_training(variant: Variant) -> bool:
        record = records[variant.name]
        return not plan.options.build_only and record["status"] == "built" and record["verdict"] == "ok"

    if len(records) < len(plan.variants) or any(map(needs_training, plan.variants)):
        with session(plan, progress) as started:
            for variant in plan.variants:
                if variant.name not in records:
                    records[variant.name] = started.run(
                        variant, build_only=plan.options.build_only or plan.mode == "static"
                    )
            for variant in filter(needs_training, plan.variants):
                records[variant.name] = started.run(variant, build_only=False)
    return [records[variant.name] for variant in plan.variants]
