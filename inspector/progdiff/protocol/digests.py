"""Digests of what a result depends on. They are salted, since job folders get shared."""

import hashlib
import os
from pathlib import Path

from progdiff.protocol.secrets import is_secret_name

_HASHED_BYTES = 16 * 2**20


def digest(data: bytes, salt: str) -> str:
    return hashlib.sha256(salt.encode() + data).hexdigest()[:16]


def file_digest(path: str, salt: str) -> str:
    """Of the contents; for a file too large to read each time, of its size and time."""
    try:
        status = os.stat(path)
        is_small = status.st_size <= _HASHED_BYTES
        return digest(Path(path).read_bytes() if is_small else f"{status.st_size} {status.st_mtime_ns}".encode(), salt)
    except OSError:
        return "absent"


def variable_digest(name: str, value: str | None, salt: str) -> str:
    """Even a salted digest lets a short password be guessed, so of a secret it says only that it is set."""
    if value is None:
        return "absent"
    return "set" if is_secret_name(name) else digest(os.fsencode(value), salt)
