"""What a diff found, as plain data."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from progdiff.diff.values import ValueDiff
from progdiff.ir.job import Job
from progdiff.ir.program import Op, Program

STATUSES = ("same", "changed", "moved", "added", "removed", "fused", "split")


class Change(NamedTuple):
    """One way in which a paired op differs."""

    #: type, role, attribute, input, variable, block or order
    aspect: str
    #: The attribute, slot or property concerned.
    subject: str
    before: Any
    after: Any
    #: The change in words that name no single variable, so that like changes fold together.
    summary: str
    cause: str | None = None


@dataclass(slots=True, eq=False)
class Entry:
    """Ops of A and B that belong together. Every live op is in exactly one entry."""

    status: str
    a: tuple[Op, ...]
    b: tuple[Op, ...]
    cause: str | None = None
    #: What an inserted op is for.
    purpose: str = ""
    changes: tuple[Change, ...] = ()
    #: The forward op that a recomputed copy repeats, on the copy's own side.
    original: Op | None = None
    matcher: str | None = None
    #: The pass, where both jobs have a record of theirs.
    made_by: str | None = None

    @property
    def op(self) -> Op:
        return (self.b or self.a)[0]


class VarChange(NamedTuple):
    name: str
    property: str
    before: Any
    after: Any


@dataclass(eq=False)
class ProgramDiff:
    """Two programs compared. `a` or `b` is None where only one job has the program."""

    a: Program | None
    b: Program | None
    entries: list[Entry] = field(repr=False)
    #: A's name -> B's name, for parameters and for optimizer state.
    renamed_parameters: dict[str, str] = field(default_factory=dict)
    renamed_state: dict[str, str] = field(default_factory=dict)
    var_changes: list[VarChange] = field(default_factory=list)
    renamed_inputs: dict[str, str] = field(default_factory=dict)
    #: The attributes and properties that only one side's format shows.
    not_compared: list[str] = field(default_factory=list)

    @property
    def program(self) -> Program:
        found = self.b or self.a
        assert found is not None
        return found

    @cached_property
    def counts(self) -> dict[str, int]:
        """Entries by status."""
        return dict.fromkeys(STATUSES, 0) | Counter(entry.status for entry in self.entries)

    @cached_property
    def _place_of(self) -> dict[Op, list[int]]:
        found: dict[Op, list[int]] = {}
        for at, entry in enumerate(self.entries):
            for op in (*entry.a, *entry.b):
                found.setdefault(op, []).append(at)
        return found

    def entries_with(self, ops: Iterable[Op]) -> set[int]:
        return {at for op in ops for at in self._place_of.get(op, ())}

    @property
    def renames(self) -> dict[str, str]:
        return self.renamed_parameters | self.renamed_state | self.renamed_inputs

    @property
    def same(self) -> bool:
        has_var_changes = self.renames or self.var_changes
        return self.counts["same"] == len(self.entries) and not has_var_changes and None not in (self.a, self.b)


@dataclass(eq=False)
class Diff:
    """Two jobs compared, program by program, in order of rank with main first."""

    a: Job
    b: Job
    programs: list[ProgramDiff]
    #: Each side's strategies, with the settings that its programs reveal.
    strategies_a: dict[str, dict[str, Any]]
    strategies_b: dict[str, dict[str, Any]]
    #: Of two runs.
    values: ValueDiff = field(default_factory=ValueDiff)

    @property
    def has_same_programs(self) -> bool:
        return all(program.same for program in self.programs)

    @property
    def same(self) -> bool:
        return self.has_same_programs and not self.values.is_a_difference
