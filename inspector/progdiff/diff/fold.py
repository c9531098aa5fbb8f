"""Stage 4: fold what repeats per layer or per parameter into one line with a count."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field

from progdiff.diff.result import Change, Diff, Entry, ProgramDiff
from progdiff.ir.flow import flow_of
from progdiff.ir.kinds import COMMUNICATION, SYNCS, Kind
from progdiff.ir.program import Op, Program, derived


@dataclass
class Fold:
    """Entries of one status and cause that differ in the same way."""

    status: str
    cause: str | None
    what: str
    entries: list[Entry] = field(default_factory=list)
    #: PIR ops that only supply a constant to one of the entries.
    constants: list[Entry] = field(default_factory=list)

    @property
    def origin(self) -> str | None:
        """Its cause, or else the recorded pass that made its entries."""
        return self.cause or self.entries[0].made_by

    @property
    def types(self) -> Counter[str]:
        return Counter(entry.op.type for entry in self.entries)


@dataclass(frozen=True)
class Filter:
    """Each field that is given must admit an op of the entry."""

    roles: Collection[str] = ()
    types: Collection[str] = ()
    causes: Collection[str | None] = ()
    blocks: Collection[int] = ()
    communication_only: bool = False

    def __bool__(self) -> bool:
        return bool(self.roles or self.types or self.causes or self.blocks or self.communication_only)

    def admits_op(self, op: Op) -> bool:
        from fnmatch import fnmatchcase

        return (
            (not self.roles or op.phase in self.roles)
            and (not self.blocks or op.block in self.blocks)
            and (
                not self.types
                or any(fnmatchcase(op.type, f"{prefix}{pattern}") for pattern in self.types for prefix in ("", "*."))
            )
            and (not self.communication_only or op.kind in COMMUNICATION or op.kind in SYNCS)
        )

    def admits(self, entry: Entry) -> bool:
        causes = {entry.cause, *(change.cause for change in entry.changes if change.cause)}
        has_cause = not self.causes or (entry.status != "same" and not causes.isdisjoint(self.causes))
        return has_cause and any(map(self.admits_op, entry.a + entry.b))


def filtered(diff: Diff, keep: Filter) -> Diff:
    if not keep:
        return diff
    programs = [ProgramDiff(found.a, found.b, list(filter(keep.admits, found.entries))) for found in diff.programs]
    return Diff(diff.a, diff.b, programs, diff.strategies_a, diff.strategies_b)


@derived
def constant_users(program: Program) -> dict[Op, Op]:
    """In PIR, each op that only supplies a constant, with its first user."""
    flow = flow_of(program)
    constants = flow.of_kind(Kind.CONSTANT) if program.traits.has_constant_operands else []
    return {flow.ops[at]: flow.ops[users[0]] for at in constants if (users := flow.users(at))}


def _headline(changes: tuple[Change, ...], cause: str | None) -> Change:
    return next(change for change in changes if change.cause == cause or change is changes[-1])


def fold(diff: ProgramDiff) -> list[Fold]:
    """Larger folds first."""
    users = {op: user for program in (diff.a, diff.b) if program for op, user in constant_users(program).items()}
    folds: dict[tuple[str, str | None, str, str | None], Fold] = {}
    fold_of: dict[Op, Fold] = {}
    constants = []

    def add(entry: Entry, what: str) -> Fold:
        key = (entry.status, entry.cause, what, None if entry.cause else entry.made_by)
        folds.setdefault(key, Fold(*key[:3])).entries.append(entry)
        return folds[key]

    for entry in diff.entries:
        if entry.status == "same":
            continue
        if entry.op in users and not entry.changes:
            constants.append(entry)
            continue
        what = entry.purpose
        if entry.changes:
            change = entry.changes[0] if entry.status == "moved" else _headline(entry.changes, entry.cause)
            what = f"constant for {users[entry.op].type}: {change.summary}" if entry.op in users else change.summary
        elif entry.status in ("fused", "split"):
            what = entry.op.type
        fold_of[entry.op] = add(entry, what)
    for entry in constants:
        home = fold_of.get(users[entry.op])
        if home is not None and home.status == entry.status:
            home.constants.append(entry)
        else:
            add(entry, "constants")
    return sorted(folds.values(), key=lambda found: -len(found.entries))


def group_ranks(diff: Diff) -> list[tuple[ProgramDiff, list[int]]]:
    """One program diff for each set of ranks whose diffs say the same."""
    groups: dict[object, tuple[ProgramDiff, list[int]]] = {}
    signatures: dict[int, object] = {}
    for found in diff.programs:
        if id(found.entries) not in signatures:
            signatures[id(found.entries)] = (
                len(found.entries),
                tuple((e.status, e.cause, e.op.type, _told(e)) for e in found.entries if e.status != "same"),
                tuple(found.renames.items()),
                repr(found.var_changes),
            )
        key = (found.program.name, found.a is None, found.b is None, signatures[id(found.entries)])
        groups.setdefault(key, (found, []))[1].append(found.program.rank)
    names = list(dict.fromkeys(found.program.name for found in diff.programs))
    return sorted(groups.values(), key=lambda group: names.index(group[0].program.name))


def _told(entry: Entry) -> str:
    return repr([change[:4] for change in entry.changes]) if entry.changes else ""
