"""Runs the stages over two jobs."""

from collections.abc import Collection
from dataclasses import replace

from progdiff.diff.alike import adapted
from progdiff.diff.attributes import AttributeView
from progdiff.diff.causes import Causes
from progdiff.diff.classify import classify
from progdiff.diff.fingerprint import Side
from progdiff.diff.match import match
from progdiff.diff.passes import with_passes
from progdiff.diff.result import Diff, ProgramDiff
from progdiff.diff.values import between_runs
from progdiff.errors import ProgdiffError
from progdiff.ir.job import Job
from progdiff.ir.program import Block, Program
from progdiff.readers.load import require_single
from progdiff.strategies.marks import Marks, detect, marks_in

_RANKS_REMEMBERED = 32


def compare(a: Job, b: Job, ignore_attrs: Collection[str] = (), exact: bool = False) -> Diff:
    result = Diff(require_single(a), require_single(b), [], detect(a), detect(b))
    comparer = _Comparer(result, ignore_attrs)
    result.programs = [comparer.compare(*pair) for pair in _program_pairs(a, b)]
    result.programs = [with_passes(result, program, comparer.only_a | comparer.only_b) for program in result.programs]
    if a.run and b.run and a.run is not b.run:
        result.values = between_runs(a.run, b.run, exact)
    if exact and not (result.values.tensors or result.values.later or result.values.unlike):
        raise ProgdiffError("--exact compares the values of two runs, and these two have none in common")
    return result


def _program_pairs(a: Job, b: Job) -> list[tuple[Program | None, Program | None]]:
    if len(a.programs) == len(b.programs) == 1:
        return [(a.programs[0], b.programs[0])]
    if len(a.programs) == 1 and not a.is_folder:
        return [(a.programs[0], _counterpart(a.programs[0], b))]
    if len(b.programs) == 1 and not b.is_folder:
        return [(_counterpart(b.programs[0], a), b.programs[0])]
    if len(a.ranks) == len(b.ranks) == 1:
        names = sorted({program.name for program in a.programs + b.programs}, key=_main_first)
        return [(a.program(name, a.ranks[0]), b.program(name, b.ranks[0])) for name in names]
    in_a, in_b = ({(program.rank, program.name): program for program in job.programs} for job in (a, b))
    places = sorted(in_a.keys() | in_b.keys(), key=lambda place: (place[0], _main_first(place[1])))
    return [(in_a.get(place), in_b.get(place)) for place in places]


def _main_first(name: str) -> tuple[bool, bool, str]:
    return name != "main", name != "startup", name


def _counterpart(program: Program, job: Job) -> Program:
    found = job.program(program.name, program.rank)
    if found is None:
        raise ProgdiffError(f"{job.name}: has no {program.name} program of rank {program.rank} to compare with")
    return found


class _Comparer:
    def __init__(self, result: Diff, ignore_attrs: Collection[str]) -> None:
        self.result, self.ignore_attrs = result, ignore_attrs
        in_a, in_b = result.strategies_a, result.strategies_b
        self.only_a, self.only_b = (
            {
                name
                for name in own
                if name not in other or any(other[name].get(key, value) != value for key, value in own[name].items())
            }
            for own, other in ((in_a, in_b), (in_b, in_a))
        )
        self._mains = (result.a.named("main"), result.b.named("main"))
        self.worked_out: list[ProgramDiff] = []
        self.done: dict[tuple[int, int], ProgramDiff] = {}
        #: The names that the latest main programs gave each other; their startup programs use the same.
        self.main_names: dict[str, str] = {}

    def compare(self, a: Program | None, b: Program | None) -> ProgramDiff:
        key = (id(a and a.cache), id(b and b.cache))
        if key not in self.done:
            self.done[key] = self._from_another_rank(a, b) or self._compare(a, b)
        return replace(self.done[key], a=a, b=b)

    def _from_another_rank(self, a: Program | None, b: Program | None) -> ProgramDiff | None:
        if a is None or b is None or a.format != b.format:
            return None
        view, mains = AttributeView(a, b, self.ignore_attrs), self._mains_of(a, b)
        candidates = (
            known for known in self.worked_out[-_RANKS_REMEMBERED:] if self._mains_of(known.a, known.b) == mains
        )
        return next(filter(None, (adapted(known, a, b, view) for known in candidates)), None)

    def _mains_of(self, a: Program | None, b: Program | None) -> list[int | None]:
        """A startup program's causes come from its main program."""
        mains = (found and self._mains[side].get(found.rank) for side, found in enumerate((a, b)))
        return [id(main.cache) if main else None for main in mains]

    def _compare(self, given_a: Program | None, given_b: Program | None) -> ProgramDiff:
        present = given_a or given_b
        assert present is not None
        nothing = Program([Block(0, -1)], present.format, present.name)
        a, b = given_a or nothing, given_b or nothing
        view = AttributeView(a, b, self.ignore_attrs)
        side_a, side_b = (
            Side(program, Marks() if program is nothing else marks_in(job, program), view)
            for job, program in ((self.result.a, a), (self.result.b, b))
        )
        whole = given_a is not None and given_b is not None
        # Between two ranks, a strategy that both have is what tells them apart.
        is_one_rank = whole and a.rank == b.rank
        alike = (self.result.strategies_a.keys() & self.result.strategies_b.keys()) - self.only_a - self.only_b
        alike = alike if is_one_rank else set()
        causes = Causes(side_a, side_b, self.only_a if whole else set(), self.only_b if whole else set(), alike)
        side_a.names_are_settled = side_b.names_are_settled = present.name == "startup" and bool(self.main_names)
        attempts = []
        for names in self._name_guesses(side_a, side_b):
            pairing = match(side_a, side_b, names)
            attempts.append((classify(pairing, view, causes), pairing))
        best, pairing = min(attempts, key=lambda attempt: _cost(attempt[0]))
        if present.name == "main":
            self.main_names = pairing.names()
        self.worked_out.append(best)
        return best

    def _name_guesses(self, a: Side, b: Side) -> list[dict[str, str]]:
        """Names usually identify variables. Where generated names may have shifted, dataflow alone is tried too."""
        shared = {name: name for name in a.flow.entry if name in b.flow.entry and not name.startswith("%")}
        if a.program.name == "startup" and any(name_a != name_b for name_a, name_b in self.main_names.items()):
            taken = set(self.main_names.values())
            rest = {name: name for name in shared if name not in self.main_names and name not in taken}
            return [self.main_names | rest]
        inputs = {name: name for name in shared if name not in a.flow.persistent}
        if a.parameter_order == b.parameter_order or not a.parameters & b.parameters:
            return [shared] if a.parameters & b.parameters or not a.parameters else [shared, inputs]
        is_share_of = any(name in self.only_a | self.only_b for name in ("sharding", "pipeline", "tensor_fusion"))
        return (
            [shared]
            if is_share_of and (a.parameters <= b.parameters or b.parameters <= a.parameters)
            else [shared, inputs]
        )


def _cost(diff: ProgramDiff) -> float:
    """How much there is to explain. Renaming a parameter costs less than rewiring the ops that use it."""
    changed = sum(len(entry.changes) or 1 for entry in diff.entries if entry.status != "same")
    return changed + len(diff.var_changes) + len(diff.renamed_parameters) / 2
