"""Finds passwords and tokens in a command and in the environment, so that no job folder or report holds them."""

import re
import shlex
from collections.abc import Iterable, Mapping
from typing import Any

_SECRET_WORDS = {"secret", "secrets", "password", "passwd", "pass", "passphrase", "credential", "credentials"}
_LAST_WORDS = {"token", "key", "apikey", "auth", "authorization", "cookie", "pwd", "pat", "ak", "sk", "dsn", "webhook"}
#: Before `token` or `key`, these make it one of a vocabulary or of a data set.
_HARMLESS_WORDS = {"eos", "bos", "pad", "unk", "mask", "sep", "cls", "start", "end", "stop", "special", "per", "max"}
_HARMLESS_WORDS |= {"label", "text", "input", "output", "image", "sort", "data", "metric", "target", "source", "prompt"}
_NO_SECRETS = re.compile(r"true|false|yes|no|none|null|\d{0,3}", re.IGNORECASE)
#: What gives itself away wherever it stands: a password or a token in a URL, and the tokens of common services.
_SECRET_VALUES = re.compile(
    r"://[^/\s:@]*:([^/\s]+)@|://([\w-]{20,})@"
    r"|\b(hf_[A-Za-z0-9]{20,}|sk-[\w-]{20,}|gh[opsu]_\w{20,}|glpat-[\w-]{20,}|AKIA[A-Z0-9]{16}|bce-v3/[\w/-]{20,})"
)
_ASSIGNMENT = re.compile(r"""([\w.-]+)["']?(?:=|["']: ?)["']?([^\s&,;"']+)""")
#: A shorter one would be found by chance in logs and checkpoints.
_SHORTEST_MASKED = 6


def is_secret_name(name: str) -> bool:
    words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    if not words or name in ("PWD", "OLDPWD") or words[-1] in ("file", "path", "dir"):
        return False
    if words[-1] in _LAST_WORDS or words[-2:] == ["key", "id"]:
        return _HARMLESS_WORDS.isdisjoint(words[-2:-1])
    return words[-1] in _SECRET_WORDS or "secret" in words or "password" in words


def _shell_name(name: str) -> str:
    return re.sub(r"\W+", "_", name).strip("_").upper()


def _secrets_in(word: str, before: str) -> Iterable[tuple[str, str]]:
    """Each with the name of the shell variable that stands for it."""
    if before.startswith("-") and "=" not in before and is_secret_name(before) and not word.startswith("--"):
        yield word, _shell_name(before)
        return
    name, equals, value = word.partition("=")
    if equals and re.fullmatch(r"[\w.-]+", name) and is_secret_name(name):
        yield value, _shell_name(name)
        return
    for start in (0, len(name) + 1):
        for name, value in _ASSIGNMENT.findall(word, start):
            if is_secret_name(name):
                yield value, _shell_name(name)
    for groups in _SECRET_VALUES.findall(word):
        yield "".join(groups), "SECRET"


class Secrets:
    def __init__(self, words: list[str], environment: Mapping[str, str]) -> None:
        #: The shell variable for each secret.
        self._names: dict[str, str] = {}
        for before, word in zip(["", *words], words):
            for value, name in _secrets_in(word, before):
                if not _NO_SECRETS.fullmatch(value) and value not in self._names:
                    is_taken = name in self._names.values()
                    self._names[value] = f"{name}_{len(self._names) + 1}" if is_taken else name
        for name, value in environment.items():
            inside = [secret for secret, _ in _secrets_in(value, "")]
            for secret in [value] if is_secret_name(name) else inside:
                if len(secret) > _SHORTEST_MASKED:
                    self._names.setdefault(secret, name)
        self._masked = sorted((value for value in self._names if len(value) >= _SHORTEST_MASKED), key=len, reverse=True)

    def _pieces(self, word: str, before: str) -> list[str]:
        """Plain text and secrets in turn."""
        found = {value for value, _ in _secrets_in(word, before) if value in self._names}
        found.update(value for value in self._masked if value in word)
        return (
            re.split(f"({'|'.join(map(re.escape, sorted(found, key=len, reverse=True)))})", word) if found else [word]
        )

    def in_words(self, words: list[str]) -> list[str]:
        """With `$NAME` for each secret."""
        return [
            "".join(
                f"${self._names[piece]}" if at % 2 else piece for at, piece in enumerate(self._pieces(word, before))
            )
            for before, word in zip(["", *words], words)
        ]

    def as_command(self, words: list[str]) -> str:
        """For a shell in which the secrets' variables are set."""
        quoted = []
        for before, word in zip(["", *words], words):
            pieces = enumerate(self._pieces(word, before))
            parts = [f'"${self._names[piece]}"' if at % 2 else shlex.quote(piece) for at, piece in pieces if piece]
            quoted.append("".join(parts) or "''")
        return " ".join(quoted)

    def in_json(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self.in_json(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.in_json(item) for item in value]
        for secret in self._masked if isinstance(value, str) else ():
            value = value.replace(secret, f"${self._names[secret]}")
        return value

    @property
    def as_bytes(self) -> list[bytes]:
        return [secret.encode(errors="surrogateescape") for secret in self._masked]
