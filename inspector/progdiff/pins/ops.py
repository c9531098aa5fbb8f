"""Which layers' ops differ from a pin's. A change that many layers have alike is told once."""

from collections.abc import Iterator

from progdiff.ir.job import Job
from progdiff.ir.operands import in_short, source_line
from progdiff.pins.pin import Pinned, counts_in, ops_by_layer

_MOST_LISTED = 3


def _listed(texts: list[str]) -> str:
    texts = list(dict.fromkeys(texts))
    return ", ".join(texts[:_MOST_LISTED]) + ", …" * (len(texts) > _MOST_LISTED)


def _without_mark(described: str) -> str:
    return described.partition(" #")[0]


def _settings_in(described: str, pinned: Pinned) -> dict[str, str]:
    listed = pinned.marks.get(described.rpartition(" ")[2], "")
    return {name: value for name, _, value in (setting.partition("=") for setting in listed.split())}


def _other_settings(old: str, new: str, before: Pinned, now: Pinned) -> list[str]:
    was, has, op = _settings_in(old, before), _settings_in(new, now), new.partition(" ")[0]
    told = []
    for name in (name for name in was if name in has and was[name] != has[name]):
        is_number = "#" not in was[name] + has[name]
        told.append(f"{op}'s {name}" + f" from {was[name]} to {has[name]}" * is_number)
    return told or [f"{op}'s settings"]


def _in_words(lost: list[str], gained: list[str], before: Pinned, now: Pinned) -> str:
    changed, added, removed = [], [], list(lost)
    for new in gained:
        if old := next((old for old in removed if _without_mark(old) == _without_mark(new)), None):
            removed.remove(old)
            changed += _other_settings(old, new, before, now)
        else:
            added.append(_without_mark(new))
    parts = {"changes": changed, "gains": added, "loses": list(map(_without_mark, removed))}
    return " and ".join(f"{verb} {_listed(texts)}" for verb, texts in parts.items() if texts)


def _by_place(before: Pinned, now: Pinned, job: Job) -> dict[str, tuple[str, str | None]]:
    """For each phase and layer that differs: how, and its line. The lowest rank counts."""
    found: dict[str, tuple[str, str | None]] = {}
    for rank in sorted(before.ops.keys() | now.ops.keys()):
        # A rank that is not listed has the program of one that is. Which one matters only if the lists differ.
        earlier, later = (side.ops.get(rank) or next(iter(side.ops.values()), {}) for side in (before, now))
        main = job.program("main", rank)
        for place in [place for place in {**later, **earlier} if place not in found]:
            old, new = counts_in(earlier.get(place, "")), counts_in(later.get(place, ""))
            if old != new:
                gained, ops = list(new - old), ops_by_layer(main).get(place, {}) if main else {}
                line = next((source_line(op) for text in (*gained, *ops) for op in ops.get(text, ())[:1]), None)
                found[place] = _in_words(list(old - new), gained, before, now), in_short(line)
    return found


def changed_ops(before: Pinned, now: Pinned, job: Job) -> Iterator[tuple[str, str, str, str | None]]:
    """Each change in words, with its first layer, its phase and its line."""
    alike: dict[tuple[str, str], list[tuple[str, str | None]]] = {}
    for place, (how, line) in _by_place(before, now, job).items():
        phase, _, layer = place.partition(" ")
        alike.setdefault((phase, how), []).append((layer, line))
    for (phase, how), ((layer, line), *others) in alike.items():
        more = f", as in {len(others):,} more layer{'s' * (len(others) > 1)}" if others else ""
        yield f"the {phase} phase of {layer} {how}{more}", layer, phase, line
