"""Finds passwords and tokens in a command and in the environment, so that no job folder or report holds them."""

import json
import re
import shlex
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any
from urllib.parse import quote

from progdiff.protocol.secret_forms import COLOUR, is_secret, looks_random, secrets_in_text

#: A shorter one would be found by chance in a log, so it is masked only beside its name.
_SHORTEST_MASKED = 6
_BETWEEN = rf"(?:[\s=:\"'\\]|{COLOUR.pattern}|Bearer|Basic|[Tt]oken)*"
_LOGINS = ("-u", "--user", "--login", "--auth", "--proxy-user")


def _shell_name(name: str) -> str:
    return re.sub(r"\W+", "_", name).strip("_").upper() or "SECRET"


def _secrets_in(word: str, before: str) -> Iterable[tuple[str, str]]:
    """Each with its name. A suite's options may be `NAME VALUE`, with no dashes."""
    name, equals, value = word.partition("=")
    is_a_name = re.fullmatch(r"-[\w.-]+|\w+[._][\w.]+", before) and not before.endswith((".py", ".sh", ".yaml", ".yml"))
    if is_a_name and not word.startswith("--") and is_secret(before, word):
        yield word, before
    elif equals and re.fullmatch(r"[\w.-]+", name) and is_secret(name, value):
        yield value, name
    elif (before in _LOGINS or name in _LOGINS) and (login := re.fullmatch(r"[^:/]+:([^/].*)", word)):
        yield login[1], "password"
    else:
        yield from secrets_in_text(word)


def _as_printed(secret: str) -> set[str]:
    """A script may print it escaped, or a line at a time."""
    escaped = {repr(secret)[1:-1], repr(secret + "\"'")[1:-4], json.dumps(secret)[1:-1]}
    lines = {line for line in secret.splitlines() if len(line) >= 2 * _SHORTEST_MASKED}
    return {secret, quote(secret, safe="", errors="surrogateescape"), *escaped, *lines}


class Secrets:
    def __init__(self, words: list[str], environment: Mapping[str, str]) -> None:
        #: The shell variable for each secret.
        self._names: dict[str, str] = {}
        #: The short ones of the command, each with the word before it.
        self._short: list[tuple[str, str]] = []
        for before, word in zip(["", *words], words):
            for value, name in _secrets_in(word, before):
                if value not in self._names:
                    name = _shell_name(name)
                    self._names[value] = f"{name}_{len(self._names) + 1}" if name in self._names.values() else name
                if len(value) < _SHORTEST_MASKED:
                    self._short.append((before if word == value else word[: word.rindex(value)], value))
        #: The environment's variables that hold one.
        self.variables: set[str] = set()
        for name, value in environment.items():
            is_one = is_secret(name, value) or (looks_random(value) and value not in words)
            for secret in [value] if is_one else [secret for secret, _ in secrets_in_text(value)]:
                self.variables.add(name)
                if len(secret) >= _SHORTEST_MASKED:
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

    @cached_property
    def _printed(self) -> list[tuple[str, str]]:
        forms = {form: self._names[secret] for secret in self._masked for form in _as_printed(secret)}
        return sorted(forms.items(), key=lambda item: -len(item[0]))

    def in_text(self, text: str) -> str:
        """Without these secrets, and without any other that gives itself away."""
        for form, name in self._printed:
            text = text.replace(form, f"${name}")
        for before, secret in self._short:
            text = re.sub(rf"({re.escape(before)}[\"', ]*){re.escape(secret)}", r"\1***", text)
        for secret, name in sorted(set(secrets_in_text(text)), key=lambda found: (-len(found[0]), found)):
            if len(secret) >= _SHORTEST_MASKED:
                text = text.replace(secret, "***")
            else:
                text = re.sub(rf"({re.escape(name or 'password')}{_BETWEEN}){re.escape(secret)}", r"\1***", text)
                text = text.replace(f":{secret}@", ":***@")
        return text

    def in_json(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self.in_json(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.in_json(item) for item in value]
        return self.in_text(value) if isinstance(value, str) else value

    @property
    def as_bytes(self) -> list[bytes]:
        return [secret.encode(errors="surrogateescape") for secret in self._masked]
