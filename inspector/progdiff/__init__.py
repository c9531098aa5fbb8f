"""Build, run, diff and check the programs that PaddlePaddle's Fleet writes. docs/api.md lists what is public."""

from __future__ import annotations

from collections.abc import Collection
from importlib import import_module
from typing import TYPE_CHECKING, Any

from progdiff.errors import ProgdiffError

if TYPE_CHECKING:
    from progdiff.checks.findings import CheckResult
    from progdiff.diff.result import Diff
    from progdiff.ir.job import Job

# The function `diff` takes the subpackage's name here, so the subpackage has to be imported first.
import_module("progdiff.diff")

__all__ = ["ProgdiffError", "check", "diff", "load", "to_json"]
__version__ = "0.1.0"


def load(source: Any, *, partial: bool = False, batch_size: int | None = None) -> Job:
    """Read a dump, a job folder or a live Paddle Program. With `partial`, keep what there is of a damaged dump."""
    from progdiff.readers.load import Loader

    return Loader(partial, batch_size=batch_size).load(source)


def diff(a: Any, b: Any, *, ignore_attrs: Collection[str] = ()) -> Diff:
    """Compare two jobs, or anything that `load` takes."""
    from progdiff.diff.compare import compare

    return compare(load(a), load(b), ignore_attrs)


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


def to_json(result: Job | Diff | CheckResult) -> dict[str, Any]:
    """The document that `--format json` prints for this result."""
    from progdiff.report.as_json import document_for

    return document_for(result)
