"""What lies beside the dumps: run.json, and the strategy table in a worker's log."""

import json
import re
from pathlib import Path
from typing import Any

from progdiff.errors import ProgdiffError
from progdiff.ir.job import Request
from progdiff.ir.run import RUN_SCHEMA, RunRecord
from progdiff.ir.values import damage_in
from progdiff.readers import source
from progdiff.readers.literals import parse_number
from progdiff.readers.migrations import migrate_run

_LOG_BYTES = 8 * 2**20
_SECTION = re.compile(r"\|\s*(\w+)=True <-> \w+\s*\|")
_ROW = re.compile(r"\|\s*(\w+)\s+(\S+)\s*\|")


def read_json(path: Path) -> Any:
    try:
        return json.loads(source.decode(source.read_bytes(str(path))))
    except (ValueError, RecursionError) as error:
        raise ProgdiffError(f"{path}: not valid JSON: {error}") from None


def read_run(path: Path) -> RunRecord:
    import msgspec

    document = read_json(path)
    if isinstance(document, dict) and document.get("schema", RUN_SCHEMA) != RUN_SCHEMA:
        raise ProgdiffError(f"{path}: schema {document['schema']!r} is not one that this progdiff reads; upgrade it")
    try:
        msgspec.convert(document, RunRecord)
    except msgspec.ValidationError as error:
        raise ProgdiffError(f"{path}: not a run record: {error}") from None
    run: RunRecord = document  # with any keys that a later release added
    for at, value in enumerate(run.get("values", ())):
        if damage := damage_in(value):
            raise ProgdiffError(f"{path}: not a run record: {damage} - at `$.values[{at}]`")
    migrate_run(run, path.parent)
    return run


def request_in_run(run: RunRecord) -> Request | None:
    strategies = run.get("strategies", {})
    if "requested" not in strategies:
        return None
    settings = strategies.get("settings", {})
    return Request({name: settings.get(name, {}) for name in strategies["requested"]}, "run.json")


def request_in_logs(folder: Path) -> Request | None:
    for path in sorted(path for pattern in ("workerlog.*", "log*/workerlog.*") for path in folder.glob(pattern))[:2]:
        if (request := request_in_log(path)) is not None:
            return request
    return None


def request_in_log(path: Path) -> Request | None:
    """The first `DistributedStrategy Overview` table in a log."""
    try:
        with path.open("rb") as file:
            text = source.decode(file.read(_LOG_BYTES))
    except OSError:
        return None
    _, title, table = text.partition("DistributedStrategy Overview")
    if not title:
        return None
    strategies: dict[str, dict[str, Any]] = {}
    settings: dict[str, Any] = {}
    for line in table.partition("Build Strategy")[0].partition(title)[0].splitlines():
        if section := _SECTION.search(line):
            settings = strategies.setdefault(section[1], {})
        elif "Environment Flags" in line:
            settings = {}
        elif row := _ROW.search(line):
            settings[row[1]] = parse_number(row[2])
            if row[1] == "fp16_allreduce" and row[2] == "True":
                strategies[row[1]] = {}
    return Request(strategies, path.name)
