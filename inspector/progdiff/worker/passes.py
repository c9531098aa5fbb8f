"""Takes a program on entering and on leaving each of Paddle's passes. What changes belongs to the innermost one."""

import gzip
import inspect
import json
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any, NamedTuple

from progdiff.ir.passes import FORMAT, SCRIPT, VERSION, Pass, PassOp, as_runs
from progdiff.worker.failures import own_work
from progdiff.worker.rank import Rank


class Seen(NamedTuple):
    """One op of the live program."""

    identity: int
    #: That of the op that it is a copy of, or else its own.
    original: int
    #: It changes whenever the op does.
    content: Hashable
    describe: Callable[[int], PassOp]


#: A copy is known by its original, or else by what it does, or else by its type and its first result.
_LIKENESSES: tuple[Callable[[int, PassOp], Hashable], ...] = (
    lambda original, op: (original, op.type),
    lambda original, op: (op.type, op.text),
    lambda original, op: (op.type, *op.text.partition("→")[2].split()[:1]),
)


def place_in_paddle(path: str, line: int) -> str:
    return f"paddle/{path.rpartition('/paddle/')[2]}:{line}"


def source_of(function: Any) -> str | None:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return code and place_in_paddle(code.co_filename, code.co_firstlineno)


class PassRecorder:
    def __init__(self, rank: Rank) -> None:
        self._rank = rank
        #: It lists the ops of the program that is being rewritten. None while there is none.
        self.look: Callable[[], list[Seen]] | None = None
        self._running: list[tuple[str, str | None]] = [(SCRIPT, None)]
        self._passes: list[Pass] = []
        self._numbers = count()
        #: By identity: its number, its original and its content.
        self._ops: dict[int, tuple[int, int, Hashable]] = {}
        self._texts: dict[int, PassOp] = {}

    def _numbered(self, seen: list[Seen]) -> list[tuple[int, Seen]]:
        """A pass may put a copy in an op's place, as when it moves it to another block or rebuilds the program."""
        numbers = {op.identity: self._ops[op.identity][0] for op in seen if op.identity in self._ops}
        gone = {number: original for identity, (number, original, _) in self._ops.items() if identity not in numbers}
        new = [(op, op.describe(0)) for op in seen if op.identity not in numbers] if gone else []
        for likeness in _LIKENESSES:
            alike: dict[Hashable, deque[int]] = {}
            for number, original in gone.items():
                alike.setdefault(likeness(original, self._texts[number]), deque()).append(number)
            for op, described in new:
                if op.identity not in numbers and (earlier := alike.get(likeness(op.original, described))):
                    del gone[earlier[0]]
                    numbers[op.identity] = earlier.popleft()
        return [(numbers[op.identity] if op.identity in numbers else next(self._numbers), op) for op in seen]

    @own_work
    def take(self, is_leaving: bool = False) -> None:
        """A pass that has changed nothing is listed once."""
        if self.look is None:
            return
        numbered, (name, source) = self._numbered(self.look()), self._running[-1]
        news = (
            op.describe(number) for number, op in numbered if self._ops.get(op.identity, (0, 0, None))[2] != op.content
        )
        written = [op for op in news if op.number not in self._texts or op[:-1] != self._texts[op.number][:-1]]
        self._ops = {op.identity: (number, op.original, op.content) for number, op in numbered}
        self._texts |= {op.number: op for op in written}
        order = as_runs([number for number, _ in numbered])
        is_idle = not written and order == (self._passes[-1].order if self._passes else [])
        if is_idle and not (is_leaving and all(one.name != name for one in self._passes)):
            return
        if self._passes and self._passes[-1].name == name:
            written = list({op.number: op for op in (*self._passes.pop().ops, *written)}.values())
        place = {number: at for at, (number, _) in enumerate(numbered)}
        kept = sorted((op for op in written if op.number in place), key=lambda op: place[op.number])
        self._passes.append(Pass(name, source, kept, order))

    @contextmanager
    def inside(self, name: str, source: str | None) -> Iterator[None]:
        self.take()
        self._running.append((name, source))
        try:
            yield
            self.take(is_leaving=True)
        finally:
            self._running.pop()

    def write(self) -> None:
        self.take()
        self.look = None
        if self._passes:
            text = json.dumps({"format": FORMAT, "version": VERSION, "passes": list(map(vars, self._passes))})
            self._rank.write("passes.json.gz", gzip.compress(text.encode(), 3, mtime=0))
