"""The ops of a compared step by their lines, with the Python numbers that they are given."""

from collections import Counter
from collections.abc import Callable

from progdiff.recording.compared import OpSeen
from progdiff.worker.ops.dispatch import Arguments

#: Of one op in one step, the recording keeps this many different calls' numbers.
_MOST_KEPT = 3
#: It is given an op's place, which call this is and its numbers, and returns the numbers to go on with.
Exchange = Callable[[str, int, list[float]], list[float]]


class OpsSeen:
    def __init__(self, exchange: Exchange) -> None:
        self._exchange, self._calls = exchange, Counter[str]()
        self.ops: dict[tuple[str, str], OpSeen] = {}
        self._pending: list[OpSeen] = []

    def see(self, op: str, line: str, arguments: Arguments, is_differentiated: bool) -> Arguments:
        if (seen := self.ops.get((op, line))) is None:
            self._pending.append(seen := self.ops.setdefault((op, line), OpSeen(op, line, "")))
        seen.is_differentiated |= is_differentiated
        places = [at for at, value in enumerate(arguments) if isinstance(value, float) or type(value) is int]
        if not places:
            return arguments
        numbers = self._exchange(seen.place, self._calls[seen.place], [arguments[at] for at in places])
        self._calls[seen.place] += 1
        if numbers not in seen.numbers and len(seen.numbers) < _MOST_KEPT:
            seen.numbers.append(list(map(float, numbers)))
        given = dict(zip(places, numbers))
        return tuple(given.get(at, value) for at, value in enumerate(arguments))

    def lead_to(self, what: str) -> None:
        for seen in self._pending:
            seen.before = what
        self._pending = []
