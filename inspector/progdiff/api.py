"""`progdiff.run`."""

import shutil
import sys
import tempfile
import weakref
from collections.abc import Mapping, Sequence
from os import PathLike
from typing import Any

from progdiff.errors import ProgdiffError, unknown_name
from progdiff.pins.result import RunResult
from progdiff.report import as_text
from progdiff.report.run_report import documents_of
from progdiff.runner import session
from progdiff.runner.gate import Gate
from progdiff.runner.plan import Options
from progdiff.runner.variant import AS_WRITTEN, read_variants

_OPTIONS = "steps python device mode timeout out overwrite in_place network build_only shapes_only equivalence one_card"
_OPTIONS += " resume_with resume_ranks"


def run(
    command: Sequence[str | PathLike[str]],
    variants: Sequence[str],
    ranks: int | None,
    switches: Mapping[str, str],
    gate: tuple[Any, Any, bool],
    chosen: dict[str, Any],
) -> RunResult:
    if isinstance(command, str) or isinstance(variants, str) or not command:
        raise ProgdiffError('the command and the variants are lists, as in run(["train.py"], variants=["gm"])')
    for name in chosen.keys() - _OPTIONS.split():
        raise unknown_name("option", name, _OPTIONS.split())
    chosen = {name: str(own) if isinstance(own, PathLike) else own for name, own in chosen.items()}
    switch = [f"{name}={arguments}" for name, arguments in switches.items()]
    named = read_variants(list(variants), None, [], AS_WRITTEN, switch)
    scratch = None if "out" in chosen else tempfile.mkdtemp(prefix="progdiff-")
    chosen.setdefault("out", scratch)
    flags = [part for text in switch for part in ("--switch", text)]
    options = Options(list(map(str, command)), ranks=ranks or 0, setting_flags=flags, **chosen)
    pin, against = (path and str(path) for path in gate[:2])
    result = Gate(options, named, lambda plan: session.run(plan, lambda name, event: None)).run(pin, against, gate[2])
    if not result.ok:
        report = "\n".join(as_text.render(document, 120, colour=False) for document in documents_of(result))
        print(f"{report}\nThe job folders are in {options.out}.", file=sys.stderr)
    elif scratch:
        weakref.finalize(result, shutil.rmtree, scratch, ignore_errors=True)
    return result
