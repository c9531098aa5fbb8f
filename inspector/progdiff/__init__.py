"""Build, run, diff and check the programs that PaddlePaddle's Fleet writes. docs/api.md lists what is public."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from importlib import import_module
from os import PathLike, fspath
from typing import TYPE_CHECKING, Any

from progdiff.errors import ProgdiffError
from progdiff.garbage import collecting_seldom

if TYPE_CHECKING:
    from progdiff.artifacts.result import FileDiff
    from progdiff.checks.findings import CheckResult
    from progdiff.diff.result import Diff
    from progdiff.ir.job import Job
    from progdiff.pins.result import RunResult

# The function `diff` takes the subpackage's name here, so the subpackage has to be imported first.
import_module("progdiff.diff")

__all__ = ["ProgdiffError", "check", "diff", "load", "run", "to_json"]
__version__ = "0.1.0"


@collecting_seldom()
def load(source: Any, *, partial: bool = False, batch_size: int | None = None) -> Job:
    """Read a dump, a job folder or a live Paddle Program. With `partial`, keep what there is of a damaged dump."""
    from progdiff.readers.load import Loader

    return Loader(partial, batch_size=batch_size).load(source)


@collecting_seldom()
def diff(a: Any, b: Any, *, ignore_attrs: Collection[str] = (), exact: bool = False) -> Diff | FileDiff:
    """Compare two jobs, anything that `load` takes, or two logs or checkpoints."""
    from progdiff.artifacts.either import programs_or_files
    from progdiff.diff.compare import compare

    paths = [fspath(side) for side in (a, b) if isinstance(side, (str, PathLike))]
    return programs_or_files(paths, lambda: compare(load(a), load(b), ignore_attrs, exact))


def run(
    command: Sequence[str | PathLike[str]],
    *,
    variants: Sequence[str] = (),
    ranks: int | None = None,
    switches: Mapping[str, str] | None = None,
    pin: str | PathLike[str] | None = None,
    against: str | PathLike[str] | None = None,
    exact: bool = False,
    **options: Any,
) -> RunResult:
    """Do what `progdiff run` does. If the result is not `ok`, the report is printed, where pytest shows it."""
    from progdiff import api

    return api.run(command, variants, ranks, switches or {}, (pin, against, exact), options)


@collecting_seldom()
def check(
    job: Any, *, expect: str | None = None, select: Collection[str] = (), ignore: Collection[str] = ()
) -> CheckResult:
    """Look for faults in a job, or anything that `load` takes. `expect` is the variant that was asked for."""
    from progdiff.checks.run import check, expected
    from progdiff.judge.run import judge_again
    from progdiff.readers.load import Loader

    loaded = Loader().load(job, logs_suffice=True)
    judge_again(loaded)
    return check(loaded, expected(expect), select, ignore)


def to_json(result: Job | Diff | FileDiff | CheckResult | RunResult) -> dict[str, Any]:
    """The document that `--format json` prints for this result."""
    from progdiff.artifacts.result import FileDiff
    from progdiff.pins.result import RunResult
    from progdiff.report import as_json, files_report, run_report

    if isinstance(result, FileDiff):
        return {"schema": as_json.SCHEMA, **files_report.as_record(result)}
    if isinstance(result, RunResult):
        return {"schema": as_json.SCHEMA, **run_report.as_record(result)}
    return as_json.document_for(result)
