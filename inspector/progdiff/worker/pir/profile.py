"""Says which op of the dump each op that the executor runs stands for."""

from difflib import SequenceMatcher
from typing import Any

from progdiff.ir.catalogue import kind_of
from progdiff.ir.kinds import Kind
from progdiff.worker.profiling import Expected


def places_in_dump(main: Any, programs: list[Any]) -> dict[int, tuple[int, int]]:
    """By op id. A pipeline runs jobs that are cut from the main program."""
    dumped = [op.name() for op in main.global_block().ops]
    places: dict[int, tuple[int, int]] = {}
    for program in programs:
        ops = program.global_block().ops
        matcher = SequenceMatcher(None, dumped, [op.name() for op in ops], autojunk=False)
        runs = [(0, 0, len(ops))] if program is main else matcher.get_matching_blocks()
        places |= {ops[own + at].id(): (0, start + at) for start, own, size in runs for at in range(size)}
    return places


def expected_in(programs: list[Any], places: dict[int, tuple[int, int]]) -> list[Expected]:
    """The executor has no instruction for the ops that only name or pack values."""
    ops = (op for program in programs for op in program.global_block().ops if op.id() in places)
    run = (op for op in ops if kind_of(op.name()) not in (Kind.DECLARE, Kind.PUBLISH, Kind.PACK, Kind.UNPACK))
    return [Expected(op.name(), places[op.id()]) for op in run]
