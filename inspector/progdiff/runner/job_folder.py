"""A job folder is filled under a hidden name and then renamed, so nobody sees half of one."""

import json
import math
import shutil
import tempfile
from pathlib import Path
from typing import Any

from progdiff.errors import ProgdiffError
from progdiff.runner.protocol import write_whole


def check_target(target: Path, overwrite: bool) -> None:
    if not target.exists() or (target.is_dir() and not any(target.iterdir())):
        return
    if not overwrite:
        raise ProgdiffError(f"{target} already exists; choose another --out, or pass --overwrite")
    if not (target / "run.json").is_file():
        raise ProgdiffError(
            f"{target} exists and has no run.json, so progdiff did not write it and will not replace it"
        )


def scratch_beside(target: Path) -> Path:
    try:
        target.absolute().parent.mkdir(parents=True, exist_ok=True)
        scratch = Path(tempfile.mkdtemp(prefix=".progdiff-", dir=target.absolute().parent))
    except OSError as error:
        raise ProgdiffError(f"{target.parent}: cannot be written: {(error.strerror or '').lower()}") from None
    scratch.chmod(target.absolute().parent.stat().st_mode & 0o777)
    return scratch


def json_safe(value: Any) -> Any:
    """JSON has no NaN or infinity: they become null."""
    if isinstance(value, dict):
        return {key: json_safe(item) for key, item in value.items()}
    if isinstance(value, list):
        return [json_safe(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def publish(scratch: Path, target: Path, record: dict[str, Any]) -> None:
    shutil.rmtree(scratch / "work", ignore_errors=True)
    for partial in scratch.glob(".*.partial"):
        partial.unlink()
    write_whole(scratch / "run.json", json.dumps(json_safe(record), indent=1) + "\n")
    replaced = scratch.with_name(scratch.name + "-replaced")
    if target.exists():
        target.absolute().rename(replaced)
    scratch.rename(target.absolute())
    shutil.rmtree(replaced, ignore_errors=True)
