"""What lies beside the dumps: run.json, and the strategy table in a worker's log."""

import json
import re
from pathlib import Path
from typing import Any

from progdiff.errors import ProgdiffError
from progdiff.ir.job import Request
from progdiff.readers import source
from progdiff.readers.literals import parse_number

RUN_SCHEMA = 1
_LOG_BYTES = 8 * 2**20
_SECTION = re.compile(r"\|\s*(\w+)=True <-> \w+\s*\|")
_ROW = re.compile(r"\|\s*(\w+)\s+(\S+)\s*\|")
_NUMBER = (int, float, type(None))
_TEXT = (str, type(None))
#: What the rest of progdiff relies on in run.json. Every key may be absent.
_RUN_SHAPE: dict[str, Any] = {
    **dict.fromkeys(("paddle", "device", "backend", "status", "reason", "model", "mode", "optimizer"), _TEXT),
    **dict.fromkeys(("replica_drift", "batch_size", "world_size"), _NUMBER),
    "strategies": {"requested": [str], "applied": [str], "dropped": [{"name": str, "reason": str}], "settings": dict},
    "ranks": [
        {
            "rank": int,
            "loss": [_NUMBER],
            "step_seconds": [(int, float)],
            "peak_memory_bytes": _NUMBER,
            "metrics": dict,
            "op_seconds": [{"block": int, "index": int, "seconds": (int, float)}],
        }
    ],
}


def _misfit(value: Any, shape: Any, where: str) -> str | None:
    """Where a document first departs from a shape."""
    if isinstance(shape, dict) and isinstance(value, dict):
        found = (_misfit(value[key], inner, f"{where}.{key}") for key, inner in shape.items() if key in value)
    elif isinstance(shape, list) and isinstance(value, list):
        found = (_misfit(item, shape[0], f"{where}[{at}]") for at, item in enumerate(value))
    else:
        return None if isinstance(shape, (type, tuple)) and isinstance(value, shape) else where or "the top level"
    return next(filter(None, found), None)


def read_json(path: Path) -> Any:
    try:
        return json.loads(source.decode(source.read_bytes(str(path))))
    except (ValueError, RecursionError) as error:
        raise ProgdiffError(f"{path}: not valid JSON: {error}") from None


def read_run(path: Path) -> dict[str, Any]:
    run: dict[str, Any] = read_json(path)
    if isinstance(run, dict) and run.get("schema", RUN_SCHEMA) != RUN_SCHEMA:
        raise ProgdiffError(f"{path}: schema {run['schema']} is not one that this progdiff reads; upgrade it")
    if where := _misfit(run, _RUN_SHAPE, ""):
        raise ProgdiffError(f"{path}: {where.lstrip('.')} has the wrong type for a run record")
    return run


def request_in_run(run: dict[str, Any]) -> Request | None:
    strategies = run.get("strategies", {})
    if "requested" not in strategies:
        return None
    settings = {name: given for name, given in strategies.get("settings", {}).items() if isinstance(given, dict)}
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
