"""The first op whose results differ in two logs, past any ops that only one side runs."""

from difflib import SequenceMatcher

from progdiff.artifacts.op_logs import OpLog
from progdiff.artifacts.result import DIFFERS, ONLY_A, ONLY_B, Difference, FileDiff
from progdiff.errors import ProgdiffError

#: So many ops may come in on one side, and so often.
_WINDOW, _MOST_GAPS = 1000, 200


def _are_alike(a: OpLog, in_a: int, b: OpLog, in_b: int) -> bool:
    return a.values[in_a] == b.values[in_b] and (a.names[in_a] == b.names[in_b] or a.key(in_a) == b.key(in_b))


def _inserted(own: OpLog, at: int, other: OpLog, start: int) -> int | None:
    """How many results `other` has before it goes on as `own` does, with the same values."""
    for later in range(start + 1, min(start + _WINDOW, len(other.names))):
        pairs = zip(range(at, min(at + 2, len(own.names))), range(later, len(other.names)))
        if all(_are_alike(own, first, other, second) for first, second in pairs):
            return later - start
    return None


def _gap(a: OpLog, in_a: int, b: OpLog, in_b: int) -> tuple[int, int]:
    """How many results to pass over on each side. None at all, if the same op has other values."""
    of_a, of_b = _inserted(b, in_b, a, in_a), _inserted(a, in_a, b, in_b)
    if of_a or of_b:
        return (of_a, 0) if of_a and of_a <= (of_b or _WINDOW) else (0, of_b or 0)
    if a.key(in_a) == b.key(in_b):
        return 0, 0
    keys = (
        [log.key(at) for at in range(start, min(start + _WINDOW // 4, len(log.names)))]
        for log, start in ((a, in_a), (b, in_b))
    )
    first = SequenceMatcher(None, next(keys), next(keys), autojunk=False).get_matching_blocks()[0]
    return first.a, first.b


def _lone(log: OpLog, start: int, count: int, how: str) -> list[Difference]:
    return [Difference(log.names[start], how, f"and the {count - 1:,} after it" * (count > 1))] if count else []


def _parting(a: OpLog, in_a: int, b: OpLog, in_b: int) -> Difference:
    told = [f"line {a.line_number(in_a):,} of A and {b.line_number(in_b):,} of B"]
    told += [f"where it is {b.names[in_b]}"] * (a.names[in_a] != b.names[in_b])
    told += [f"at {place}"] if (place := a.script_line(in_a) or b.script_line(in_b)) else []
    return Difference(a.names[in_a], DIFFERS, f"{', '.join(told)}. A has {a.values[in_a]}, and B {b.values[in_b]}")


def _first_not_finite(side: str, log: OpLog) -> list[str]:
    at = next((at for at, values in enumerate(log.values) if values.startswith("num_nan")), None)
    return [] if at is None else [f"{side} is first not finite in {log.names[at]}, on line {log.line_number(at):,}"]


def compare(a: OpLog, b: OpLog) -> FileDiff:
    if a.hashes and b.hashes and a.hashes != b.hashes:
        raise ProgdiffError(
            f"A has sums of {a.hashes} and B of {b.hashes}; set FLAGS_tensor_md5_checksum_use_binary_format alike"
        )
    diff, in_a, in_b, gaps = FileDiff(a.kind), 0, 0, 0
    while in_a < len(a.names) and in_b < len(b.names) and gaps < _MOST_GAPS:
        if _are_alike(a, in_a, b, in_b):
            in_a, in_b, diff.compared = in_a + 1, in_b + 1, diff.compared + 1
            continue
        of_a, of_b = _gap(a, in_a, b, in_b)
        if not (of_a or of_b):
            diff.differences.insert(0, _parting(a, in_a, b, in_b))
            break
        diff.differences += _lone(a, in_a, of_a, ONLY_A) + _lone(b, in_b, of_b, ONLY_B)
        in_a, in_b, gaps = in_a + of_a, in_b + of_b, gaps + 1
    diff.notes += [f"the ops differ in {gaps} places, and the rest was not compared"] * (gaps == _MOST_GAPS)
    for side, log, end in (("A", a, in_a), ("B", b, in_b)):
        diff.notes += [f"{side} holds several launches, and the last one counts"] * bool(log.skipped)
        diff.notes += [f"{side} goes on for {len(log.names) - end:,} more results"] * (
            diff.same and end < len(log.names)
        )
        diff.notes += _first_not_finite(side, log)
    diff.notes += ["equal sums mean values that are equal to three decimals"] * (a.hashes == "three decimals")
    return diff
