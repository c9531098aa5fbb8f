"""What a job folder keeps of the files that a script wrote. People attach it to bug reports, so it gets no secret."""

import contextlib
import filecmp
import mmap
import os
import pickle
import re
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from progdiff.ir.run import WrittenFiles
from progdiff.protocol.secrets import Secrets
from progdiff.protocol.task import Task, work_folder
from progdiff.runner.scratch import files_in, make_removable
from progdiff.sandbox.view import STORE, View

#: In a job folder: what the script wrote under its working folder, and inside that, what it wrote anywhere else.
FILES, ELSEWHERE = "files", "_root_"
MOST_LISTED = 100
_NO_CHECKPOINT = (".pyc", ".log", ".txt", ".csv", ".lock", ".so", ".py", ".yaml", ".yml", ".json", ".npy")
_CREDENTIALS = re.compile(
    r"[._]netrc|\.env(\..*)?|.*\.(env|pem|key|p12|pfx)|\.(pgpass|pypirc|npmrc|git-credentials|s3cfg|boto)"
    r"|id_(rsa|ecdsa|ed25519)|\.?(credentials?|secrets?|cookies?|token)(\.\w+)?"
)
_CACHE_VARIABLE = re.compile(r"(PPNLP|PFORMERS|HF|PADDLE\w*|MODELSCOPE|AISTUDIO\w*|XDG_\w+)_(HOME|CACHE|DIR)\w*")
_TEXT_AT_ONCE = 2**20


def stored_files(task: Task) -> Iterator[tuple[Path, Path]]:
    """Each file that the script left, with the path that it gave it."""
    store = work_folder(task.folder) / STORE
    make_removable(store)
    for stored in list(files_in(store)):
        if not stored.is_symlink() and not os.access(stored, os.R_OK):
            stored.chmod(0o600)
        yield stored, "/" / stored.relative_to(store)


def _may_be_a_checkpoint(stored: Path) -> bool:
    if stored.suffix:
        return stored.suffix not in _NO_CHECKPOINT
    if stored.is_symlink():
        return False
    with stored.open("rb") as file:
        return file.read(1) == pickle.PROTO  # `paddle.save` writes a pickle, and a marker such as `latest` is text


def paths_written(task: Task) -> list[str]:
    """Those that could be a checkpoint's, as the script names them."""
    return [str(path) for stored, path in stored_files(task) if _may_be_a_checkpoint(stored)]


def is_of_the_account(path: Path, task: Task) -> bool:
    """Whether it is among the user's settings and caches, and so no result of the job's."""
    home = Path(os.path.realpath(os.path.expanduser("~")))
    folders = [Path(value).resolve() for name, value in os.environ.items() if value and _CACHE_VARIABLE.fullmatch(name)]
    if path.is_relative_to(home) and (first := path.relative_to(home).parts[0]).startswith("."):
        folders.append(home / first)
    return any(
        path.is_relative_to(folder) and not Path(task.directory or "/").is_relative_to(folder) for folder in folders
    )


def _is_text(path: Path) -> bool:
    try:
        with path.open(encoding="utf-8") as file:
            return not any("\0" in piece for piece in iter(lambda: file.read(_TEXT_AT_ONCE), ""))
    except UnicodeDecodeError:
        return False


def _holds_any(path: Path, secrets: list[bytes]) -> bool:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return any(content.find(secret) >= 0 for secret in secrets)


def mask(path: Path, secrets: Secrets) -> None:
    """In a text file or a log."""
    masked = path.with_name(f".{path.name}.partial")
    form: dict[str, Any] = {"encoding": "utf-8", "errors": "surrogateescape", "newline": ""}
    with path.open(**form) as source, masked.open("w", **form) as target:
        while lines := source.readlines(_TEXT_AT_ONCE):
            target.write(secrets.in_text("".join(lines)))
    shutil.copystat(path, masked)
    masked.replace(path)


def _is_unchanged(stored: Path, original: str) -> bool:
    """A file that is opened for writing may only be read, as a mapped array or a database is."""
    with contextlib.suppress(OSError):
        return not stored.is_symlink() and filecmp.cmp(stored, original, shallow=False)
    return False


def collect(task: Task, journal: Mapping[str, list[Any]], secrets: Secrets) -> WrittenFiles:
    """Move what the script changed into the task's folder."""
    project, kept, withheld, size = Path(task.directory or work_folder(task.folder)), list[str](), list[str](), 0
    before = View.ended(str(work_folder(task.files_from))).real if task.files_from else str

    def shown(path: Path) -> str:
        return str(path.relative_to(project) if path.is_relative_to(project) else path)

    for stored, path in stored_files(task):
        if "__pycache__" in path.parts or is_of_the_account(path, task) or _is_unchanged(stored, before(str(path))):
            continue
        is_text = not stored.is_symlink() and _is_text(stored)
        is_binary = not (is_text or stored.is_symlink())
        if _CREDENTIALS.fullmatch(path.name) or (is_binary and _holds_any(stored, secrets.as_bytes)):
            withheld.append(shown(path))
            continue
        name = secrets.in_text(shown(path))
        target = Path(task.folder, FILES, name if path.is_relative_to(project) else ELSEWHERE + name)
        target.parent.mkdir(parents=True, exist_ok=True)
        size += stored.lstat().st_size
        stored.rename(target)
        if is_text:
            mask(target, secrets)
        kept.append(name)
    kept.sort(key=lambda name: name.startswith("/"))
    return {
        "count": len(kept),
        "bytes": size,
        "paths": kept[:MOST_LISTED],
        "withheld": withheld[:MOST_LISTED],
        "removed": [shown(Path(path)) for path in journal.get("removed", [])[:MOST_LISTED]],
        "denied": list(dict.fromkeys(journal.get("denied_files", ())))[:MOST_LISTED],
    }
