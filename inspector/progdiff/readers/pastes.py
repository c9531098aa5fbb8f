"""Undoes what terminals, loggers and notebooks do to printed text."""

import json
import re
from typing import Any

from progdiff.readers.limits import DamagedDump

#: The start of a line from glog, from Python's logging or warnings, or from the launcher.
LOG_RECORD = re.compile(
    r"[IWEF]\d{4} \d\d:\d\d:\d\d|\[?\d{4}-\d\d-\d\d[ T]\d\d:\d\d|(?:LAUNCH |\[)?(?:INFO|WARNING|DEBUG|ERROR)[]: ]"
    r"|\S+\.py:\d+: \w*Warning: |warnings\.warn\("
)
_WIDEST_TERMINAL = 400


def prefix_pattern(prefix: str) -> re.Pattern[str] | None:
    """What the log or quote prefix of one line looks like on the others, where its numbers differ."""
    pieces = re.findall(r"\d+|\s+|.", prefix.strip())
    if not pieces:
        return None
    parts = [r"\d+" if piece.isdigit() else r"\s*" if piece.isspace() else re.escape(piece) for piece in pieces]
    return re.compile(r"\s*" + "".join(parts))


def without_prefix(line: str, prefix: re.Pattern[str] | None) -> str:
    found = prefix.match(line) if prefix else None
    return (line[found.end() :] if found else line).strip()


def unwrap(lines: list[str]) -> None:
    """Join the indented lines that a terminal broke at its edge. The pieces leave blank lines, so numbers stay."""
    width = max(map(len, lines))
    if width > _WIDEST_TERMINAL:
        return
    for start in [at for at, line in enumerate(lines) if len(line) == width and line.startswith("  ")]:
        end = start + 1
        while end < len(lines) and len(lines[end - 1]) == width and _is_remainder(lines, start, end):
            end += 1
        lines[start:end] = ["".join(lines[start:end]), *[""] * (end - start - 1)]


def _is_remainder(lines: list[str], start: int, at: int) -> bool:
    if (line := lines[at]).startswith("}"):
        return sum(piece.count("{") - piece.count("}") for piece in lines[start:at]) > 0 and line.rstrip() != "}"
    return not (line.startswith("  ") or LOG_RECORD.match(line))


def is_notebook(text: str) -> bool:
    return text[:100].lstrip().startswith("{") and '"nbformat"' in text and '"cells"' in text


def notebook_outputs(text: str) -> str:
    def joined(printed: Any) -> str:
        return printed if isinstance(printed, str) else "".join(printed)

    parts: list[str] = []
    try:
        for cell in json.loads(text)["cells"]:
            # A stream comes in chunks that end anywhere, with the other stream's in between.
            streams: dict[object, list[str]] = {}
            for at, output in enumerate(cell.get("outputs", ())):
                printed = output.get("text") or output.get("data", {}).get("text/plain", "")
                streams.setdefault(output.get("name", at), []).append(joined(printed))
            parts += map(joined, streams.values())
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise DamagedDump("", f"the notebook is truncated or corrupt ({error})") from None
    return "\n".join(parts)
