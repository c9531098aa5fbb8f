"""Each rank's communication in the order that it runs, for the rules that set ranks side by side."""

from collections.abc import Iterator

from progdiff.analysis.communicators import Communicator, messages_by_ring
from progdiff.checks.context import Context
from progdiff.checks.rule import ONE_RANK, Occurrence, Skipped
from progdiff.ir.program import Program
from progdiff.ir.run import RunRecord
from progdiff.ir.traffic import Message, phase_order, runs_by_role


def on_ring(program: Program, ring: int) -> list[Message]:
    messages = messages_by_ring(program).get(ring, [])
    return sorted(messages, key=lambda message: phase_order(message.op)) if runs_by_role(program) else messages


def exchanges(context: Context) -> Iterator[tuple[Communicator, dict[int, Program]] | Skipped]:
    """Each communicator with its members' startup programs, and again with their main programs."""
    for programs in (context.startups, context.mains):
        communicators, unresolved = context.communicators.in_use(programs)
        if len(programs) == 1 and (communicators or unresolved):
            yield ONE_RANK
            continue
        if unresolved:
            yield Skipped(f"the dumps do not say who is on ring {', '.join(map(str, sorted(unresolved)))}")
        for communicator in communicators:
            present = {rank: programs[rank] for rank in communicator.ranks if rank in programs}
            if len(present) < len(communicator.members):
                yield Skipped(f"only {len(programs)} of {context.communicators.world_size} ranks' dumps are here")
            if communicator.assumed:
                yield Skipped("no dump lists the rings' members, so the ranks here are taken to be all of them")
            yield communicator, present


def describe(message: Message) -> str:
    size = "a dynamic size" if message.elements is None else f"{message.elements:,} × {message.dtype}"
    return f"{message.op.kind.value} of {size}"


def sizes_differ(a: Message, b: Message) -> bool:
    return None not in (a.elements, b.elements) and a.elements != b.elements


def dtypes_differ(a: Message, b: Message) -> bool:
    return None not in (a.dtype, b.dtype) and a.dtype != b.dtype


def was_outrun(run: RunRecord, occurrence: Occurrence) -> bool:
    """Whether an eager run got past what its traces say must hang. Ranks' traces may begin and end at different calls.

    The stand-in compares every call. NCCL does not, so after a run on GPUs only a certain hang is withdrawn.
    """
    effect = occurrence.fault.effect
    is_refutable = effect == "The job hangs." or (effect.startswith("The job hangs") and run.get("device") == "cpu")
    return is_refutable and run.get("mode") == "eager" and run.get("status") in ("trained", "ran")
