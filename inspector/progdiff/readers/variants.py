"""From the paths that a user names to the jobs that they mean to compare."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from progdiff.errors import ProgdiffError
from progdiff.ir.job import Job
from progdiff.ir.run import RunRecord
from progdiff.readers import folder, records
from progdiff.readers.load import Loader


def only_rank(job: Job, rank: int) -> Job:
    if rank not in job.ranks:
        raise ProgdiffError(f"{job.name}: has no rank {rank}; its ranks are {', '.join(map(str, job.ranks[:16]))}")
    programs = [program for program in job.programs if program.rank == rank]
    return replace(job, programs=programs, name=f"{job.name} rank {rank}", run=None, request=None, launch=None)


def steps_of(sequence: Job) -> list[Job]:
    """Each program of a log as a job of its own."""
    return [
        Job(
            [program],
            f"{sequence.name}#{at}" + f" ({program.label})" * bool(program.label),
            batch_size=sequence.batch_size,
        )
        for at, program in enumerate(sequence.programs, 1)
    ]


def variant_records(path: str) -> list[RunRecord]:
    """The run.json of each variant in a folder that `run` or `matrix` wrote, with its `folder` added."""
    found = [variant for variant in folder.variant_folders(Path(path)) if (variant / "run.json").is_file()]
    return [
        RunRecord(variant=variant.name) | records.read_run(variant / "run.json") | RunRecord(folder=str(variant))
        for variant in found
    ]


def load_all(
    paths: Sequence[str],
    partial: bool = False,
    on_file: Callable[[str], object] | None = None,
    batch_size: int | None = None,
) -> list[Job]:
    """One job for each path; a single folder of variants gives those of them that have programs."""
    if list(paths).count("-") > 1:
        raise ProgdiffError("standard input can be only one of the inputs")
    variants = folder.variant_folders(Path(paths[0])) if len(paths) == 1 else []
    loader = Loader(partial, on_file, batch_size)
    return [loader.load(path) for path in [variant for variant in variants if folder.has_dumps(variant)] or paths]
