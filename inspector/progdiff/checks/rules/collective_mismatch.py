"""Every member of a communicator must run the same collectives in the same order."""

from itertools import zip_longest

from progdiff.analysis.ranks import Place
from progdiff.checks.context import Context
from progdiff.checks.exchanges import (
    describe,
    dtypes_differ,
    exchanges,
    on_ring,
    sizes_differ,
    was_outrun,
)
from progdiff.checks.findings import ERROR, rank_list
from progdiff.checks.rule import Fault, Occurrence, Reports, Rule, Skipped
from progdiff.ir import operands
from progdiff.ir.kinds import COLLECTIVES, Kind
from progdiff.ir.program import Program, variables
from progdiff.ir.traffic import Message, parameters_in, runs_by_role

_FIX = (
    "Build the same model with the same strategy on every rank; `progdiff diff JOB --ranks {first} "
    "{second}` shows where they part."
)
_HANGS = "The job hangs, or NCCL combines unrelated memory."
MISSING = Fault(ERROR, "On ring {ring}, {one} runs {a} that {other} never joins", "The job hangs.", _FIX)
DIFFERENT = Fault(
    ERROR, "On ring {ring}, collective {turn} differs in {aspect}: {a} on {one}, {b} on {other}", _HANGS, _FIX
)
CROSSED = DIFFERENT._replace(effect="The ranks silently exchange the wrong values, and the replicas drift.")
BAD_ROOT = Fault(
    ERROR,
    "On ring {ring}, a collective's root is {root}, but the ring has {size} members",
    "NCCL rejects the call and the job crashes.",
    "Count the root within the ring, not among all ranks.",
)


def _collectives(program: Program, ring: int) -> list[Message]:
    return [message for message in on_ring(program, ring) if message.op.kind in COLLECTIVES]


def _timing(context: Context, program: Program, message: Message) -> tuple[object, str]:
    if runs_by_role(program):
        per_micro_batch = message.op.phase in ("forward", "backward")
        if per_micro_batch:
            return "micro-batch", "every micro-batch"
    if program.name != "main":
        return 1, "once"
    schedule = context.group_of[program.rank].schedules[message.op.block]
    # Over horizons of different lengths, the first few steps and the period tell schedules apart.
    return 1 if schedule.period == 1 else (schedule.period, (schedule.steps or ())[:4]), schedule.description


def _difference(
    context: Context, programs: tuple[Program, Program], a: Message, b: Message
) -> tuple[Fault, str, str, str] | None:
    if a.op.kind is not b.op.kind:
        return DIFFERENT, "kind", describe(a), describe(b)
    if dtypes_differ(a, b) or (sizes_differ(a, b) and a.op.kind is not Kind.ALL_TO_ALL):
        return DIFFERENT, "size" if sizes_differ(a, b) else "dtype", describe(a), describe(b)
    for fault, aspect, read in ((DIFFERENT, "root", operands.root_of), (CROSSED, "reduction", operands.reduction_of)):
        if read(a.op) != read(b.op):
            return fault, aspect, str(read(a.op)), str(read(b.op))
    (when_a, words_a), (when_b, words_b) = _timing(context, programs[0], a), _timing(context, programs[1], b)
    if when_a != when_b and (context.startups.keys() >= {programs[0].rank, programs[1].rank} or 1 in (when_a, when_b)):
        return DIFFERENT, "when it runs", words_a, words_b
    for name_a, name_b in zip(parameters_in(programs[0], a), parameters_in(programs[1], b)):
        # Names may differ by rank. They prove a mix-up only if one rank knows both.
        is_named = not (name_a.startswith("%") or name_b.startswith("%"))
        if is_named and name_a != name_b and (name_a in variables(programs[1]) or name_b in variables(programs[0])):
            return CROSSED, "tensor", name_a, name_b
    return None


def _compare(
    context: Context, ring: int, programs: tuple[Program, Program], ranks: list[list[int]]
) -> Occurrence | None:
    lists = [_collectives(program, ring) for program in programs]
    words = {"ring": ring, "first": programs[0].rank, "second": programs[1].rank}
    for turn, pair in enumerate(zip_longest(*lists), 1):
        if None not in pair and (difference := _difference(context, programs, *pair)) is None:
            continue
        places = [
            Place(rank, program.name, message.op)
            for program, message, alike in zip(programs, pair, ranks)
            if message
            for rank in alike
        ]
        if len(lists[0]) != len(lists[1]):
            longer = int(len(lists[1]) > len(lists[0]))
            surplus = len(lists[longer]) - len(lists[1 - longer])
            resumed = lists[longer][turn - 1 + surplus :][:1]
            if None in pair or (
                resumed
                and not _difference(context, (programs[longer], programs[1 - longer]), resumed[0], pair[1 - longer])
            ):
                places.sort(key=lambda place: place.rank not in ranks[longer])
                one, other = rank_list(ranks[longer]), rank_list(ranks[1 - longer])
                return MISSING.at(
                    places,
                    pair[longer].tensor,
                    one=one,
                    other=other,
                    a=f"a collective ({describe(pair[longer])})",
                    **words,
                )
        assert difference is not None
        fault, aspect, a, b = difference
        one, other = map(rank_list, ranks)
        return fault.at(places, pair[0].tensor, turn=turn, aspect=aspect, a=a, b=b, one=one, other=other, **words)
    return None


def check(context: Context) -> Reports:
    for exchange in exchanges(context):
        if isinstance(exchange, Skipped):
            yield exchange
            continue
        communicator, programs = exchange
        alike: dict[object, list[int]] = {}
        for rank in programs:
            alike.setdefault(context.group_of.get(rank, rank), []).append(rank)
        # The majority is the reference, so that the odd rank is named first.
        groups = sorted(alike.values(), key=len, reverse=True)
        for ranks in groups[1:]:
            pair = (programs[ranks[0]], programs[groups[0][0]])
            if mismatch := _compare(context, communicator.ring, pair, [ranks, groups[0]]):
                yield mismatch
                break
    for group in context.groups:
        for program in filter(None, (group.main, group.startup)):
            yield from _check_roots(context, program, group.ranks)


def _check_roots(context: Context, program: Program, ranks: list[int]) -> Reports:
    for op in program.live_ops():
        if op.kind in (Kind.BROADCAST, Kind.REDUCE):
            root, size = operands.root_of(op) or 0, context.communicators.size(ranks[0], operands.ring_of(op))
            if size is not None and not 0 <= root < size:
                places = [Place(rank, program.name, op) for rank in ranks]
                yield BAD_ROOT.at(
                    places, next(iter(op.input_names), None), ring=operands.ring_of(op), root=root, size=size
                )


RULE = Rule("collective-mismatch", check, is_refuted=was_outrun)
