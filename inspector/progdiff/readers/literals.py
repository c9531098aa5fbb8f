"""Python's printed literals, read without running anything."""

import re
from sys import intern
from typing import Any

_STRING = r"""[ub]?(?:'[^'\\]*(?:\\.[^'\\]*)*'|"[^"\\]*(?:\\.[^"\\]*)*")"""
STRING = re.compile(_STRING)
_ITEM = re.compile(rf"""\s*({_STRING}|[^,'"\[\]()]+(?:\([^()]*(?:\([^()]*\))?\))?)\s*(?:,|$)""")
_PLAIN_STRINGS = re.compile(r"\['[^'\\]*'(?:, '[^'\\]*')*\]")
_INTEGER = re.compile(r"-?\d{1,30}L?")
_FLOAT = re.compile(r"-?(?:\d+\.\d*(?:e[-+]?\d+)?|\d+e[-+]?\d+|inf)|-?nan")
_SCALAR = re.compile(r"Scalar\((?:\w+\((.*)\)|(.*))\)")
_WORDS = {"True": True, "False": False, "true": True, "false": False}
_ESCAPE = re.compile(r"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U000[0-9a-fA-F]{5}|.)")
_NAMED_ESCAPES = {"n": "\n", "t": "\t", "r": "\r"}


def unquote(quoted: str) -> str:
    body = quoted.lstrip("ub")[1:-1]
    if "\\" not in body:
        return body
    return _ESCAPE.sub(lambda found: _unescape(found[1]), body)


def _unescape(code: str) -> str:
    return chr(int(code[1:], 16)) if len(code) > 1 else _NAMED_ESCAPES.get(code, code)


def parse_number(text: str) -> Any:
    """A bool, int or float if the text spells one, else the text. NaN stays text, so that it equals itself."""
    if text in _WORDS:
        return _WORDS[text]
    if _INTEGER.fullmatch(text):
        return int(text.rstrip("L"))
    if _FLOAT.fullmatch(text) and "nan" not in text:
        return float(text)
    return text


def parse_value(text: str) -> Any:
    """An attribute as `str(program)` prints it. Anything unrecognised is an unquoted string."""
    if _PLAIN_STRINGS.fullmatch(text):  # endpoints come in thousands
        return list(map(intern, text.split("'")[1::2]))
    if text.startswith("[") and text.endswith("]"):
        items, at, end = [], 1, len(text) - 1
        while at < end:
            found = _ITEM.match(text, at, end)
            if found is None:
                return text
            item = found[1].strip()
            items.append(unquote(item) if item.endswith(("'", '"')) else _parse_scalar(item))
            at = found.end()
        return items
    return _parse_scalar(text)


def _parse_scalar(text: str) -> Any:
    wrapped = _SCALAR.fullmatch(text)
    return parse_number((wrapped[1] or wrapped[2] or "") if wrapped else text)
