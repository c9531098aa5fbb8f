"""Digests of what a result depends on. They are salted, since job folders get shared."""

import hashlib
import os
import stat
from pathlib import Path

from progdiff.protocol.secret_forms import is_secret

_HASHED_BYTES = 16 * 2**20


def digest(data: bytes, salt: str) -> str:
    return hashlib.sha256(salt.encode() + data).hexdigest()[:16]


def file_digest(path: str, salt: str) -> str:
    """Of the contents; of a large file's size and time; or, with a final slash, of a folder's listing."""
    try:
        if path.endswith("/"):
            names = (name for name in os.listdir(os.fsencode(path)) if not name.startswith(b".progdiff-"))
            return digest(b"/".join(sorted(names)), salt)
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            return "no file"
        is_small = status.st_size <= _HASHED_BYTES
        return digest(Path(path).read_bytes() if is_small else f"{status.st_size} {status.st_mtime_ns}".encode(), salt)
    except OSError:
        return "absent"


def variable_digest(name: str, value: str | None, salt: str) -> str:
    """Even a salted digest lets a short password be guessed, so of a secret it says only that it is set."""
    if value is None:
        return "absent"
    return "set" if is_secret(name, value) else digest(os.fsencode(value), salt)
