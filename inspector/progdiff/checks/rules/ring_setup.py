"""Every ring in use must be created first, by all of its members alike."""

from progdiff.analysis.communicators import Communicator
from progdiff.analysis.ranks import Place
from progdiff.checks.context import Context
from progdiff.checks.findings import ERROR
from progdiff.checks.rule import NO_STARTUP, Fault, Reports, Rule
from progdiff.ir import operands
from progdiff.ir.kinds import COMMUNICATION, Kind
from progdiff.ir.program import Op, Program, derived
from progdiff.ir.traffic import Ring, rings_of

_FIX = (
    "Run the startup program that Fleet rewrote together with this main program, and give every "
    "rank the same endpoints."
)
NEVER_CREATED = Fault(
    ERROR, "Ring {ring} is used but {when} created", "The op finds no communicator, and the job crashes.", _FIX
)
NOT_JOINED = Fault(
    ERROR, "Rank {rank} creates ring {ring} with rank {other}, which {problem}", "The job hangs at startup.", _FIX
)
INCONSISTENT = Fault(ERROR, "Ring {ring} is created as {problem}", "The job hangs or crashes at startup.", _FIX)


@derived
def _first_uses(program: Program) -> dict[int, Op]:
    uses: dict[int, Op] = {}
    for op in program.live_ops():
        if op.kind in COMMUNICATION or op.kind is Kind.SYNC_COMM:
            uses.setdefault(operands.ring_of(op), op)
    return uses


def _check_members(context: Context, rank: int, ring: Ring, agreed: set[Communicator | None]) -> Reports:
    place, rank_at = Place(rank, "startup", ring.op), context.communicators.rank_at
    if ring.size != len(ring.endpoints):
        yield INCONSISTENT.at([place], ring=ring.id, problem=f"{ring.size} ranks at {len(ring.endpoints)} endpoints")
    elif not 0 <= ring.place < ring.size or rank_at.get(ring.endpoints[ring.place]) != rank:
        yield INCONSISTENT.at([place], ring=ring.id, problem=f"member {ring.place}, which is another rank's place")
    own = context.communicators.of(rank, ring.id)
    if own in agreed:
        return
    for other in (rank_at.get(endpoint, rank) for endpoint in ring.endpoints):
        theirs = rings_of(context.startups[other]).get(ring.id)
        if theirs is None:
            yield NOT_JOINED.at([place], rank=rank, ring=ring.id, other=other, problem="never creates it")
            return
        if context.communicators.of(other, ring.id) is not own and other > rank:
            places = [place, Place(other, "startup", theirs.op)]
            yield NOT_JOINED.at(places, rank=rank, ring=ring.id, other=other, problem="lists other members for it")
            return
    agreed.add(own)


def check(context: Context) -> Reports:
    agreed: set[Communicator | None] = set()
    for rank in context.job.ranks:
        main, startup = context.mains.get(rank), context.startups.get(rank)
        if any(program and not program.traits.is_set_up_by_startup for program in (main, startup)):
            continue  # PIR and eager mode create their process groups in Python
        if startup is None:
            if main and _first_uses(main):
                yield NO_STARTUP
            continue
        rings = rings_of(startup)
        for program in filter(None, (startup, main)):
            for ring, op in _first_uses(program).items():
                too_early = program is startup and ring in rings and not op.block and op.index < rings[ring].op.index
                if (too_early or ring not in rings) and not context.communicators.made_in_python(rank, ring):
                    when = "only later" if too_early else "never"
                    yield NEVER_CREATED.at(
                        [Place(rank, program.name, op)], next(iter(op.input_names), None), ring=ring, when=when
                    )
        for created in rings.values():
            if created.endpoints:
                yield from _check_members(context, rank, created, agreed)


RULE = Rule("ring-setup", check)
