"""Every send needs a receive of the same size and type, in the same order."""

from itertools import zip_longest

from progdiff.analysis.ranks import Place
from progdiff.checks.context import Context
from progdiff.checks.exchanges import describe, dtypes_differ, exchanges, on_ring, sizes_differ, was_outrun
from progdiff.checks.findings import ERROR
from progdiff.checks.rule import Fault, Occurrence, Reports, Rule, Skipped
from progdiff.ir import operands
from progdiff.ir.kinds import TRANSFERS, Kind
from progdiff.ir.program import Program
from progdiff.ir.traffic import Message

_FIX = "Cut the model into the same stages on every rank, with static shapes at the cuts."
NO_RECEIVE = Fault(
    ERROR, "On ring {ring}, rank {source} sends what rank {target} never receives", "The job hangs.", _FIX
)
NO_SEND = Fault(ERROR, "On ring {ring}, rank {target} waits for what rank {source} never sends", "The job hangs.", _FIX)
MISMATCH = Fault(
    ERROR,
    "On ring {ring}, rank {source}'s {sent} meets rank {target}'s {received}",
    "The job hangs, or the stage reads the wrong data.",
    _FIX,
)
BAD_PEER = Fault(
    ERROR,
    "On ring {ring}, the peer is {peer}, which is not another member of the ring",
    "The job hangs or crashes.",
    "Count the peer within the ring, not among all ranks.",
)


def _first_mismatch(
    ring: int, sender: Program, sends: list[Message], receiver: Program, receives: list[Message]
) -> Occurrence | None:
    words = {"ring": ring, "source": sender.rank, "target": receiver.rank}
    # Fleet gives a tensor the same name on both stages.
    sent_names, received_names = {send.tensor for send in sends}, {receive.tensor for receive in receives}
    names_tell = sender.traits.has_stable_names and (sent_names <= received_names or received_names <= sent_names)
    for send, receive in zip_longest(sends, receives):
        places = [
            Place(program.rank, program.name, message.op)
            for program, message in ((sender, send), (receiver, receive))
            if message
        ]
        if receive is None or (send and names_tell and send.tensor not in received_names):
            return NO_RECEIVE.at(places[:1], send.tensor, **words)
        if send is None or (names_tell and receive.tensor not in sent_names):
            return NO_SEND.at(places[-1:], receive.tensor, **words)
        if sizes_differ(send, receive) or dtypes_differ(send, receive):
            return MISMATCH.at(places, send.tensor, sent=describe(send), received=describe(receive), **words)
        if names_tell and send.tensor != receive.tensor:
            return MISMATCH.at(
                places, send.tensor, sent=f"send of {send.tensor}", received=f"recv of {receive.tensor}", **words
            )
    return None


def check(context: Context) -> Reports:
    if not any(group.is_stage for group in context.groups):
        return
    for exchange in exchanges(context):
        if isinstance(exchange, Skipped):
            yield exchange
            continue
        communicator, programs = exchange
        ring, members = communicator.ring, communicator.members
        channels: dict[tuple[int, int], tuple[list[Message], list[Message]]] = {}
        for rank, program in programs.items():
            for message in on_ring(program, ring):
                if message.op.kind not in TRANSFERS:
                    continue
                peer = operands.peer_of(message.op)
                if peer is None or not 0 <= peer < len(members) or members[peer] == rank:
                    yield BAD_PEER.at([Place(rank, program.name, message.op)], message.tensor, ring=ring, peer=peer)
                elif (other := members[peer]) is not None and other in programs:
                    is_send = message.op.kind is Kind.SEND
                    channels.setdefault((rank, other) if is_send else (other, rank), ([], []))[not is_send].append(
                        message
                    )
        for (source, target), (sends, receives) in channels.items():
            if mismatch := _first_mismatch(ring, programs[source], sends, programs[target], receives):
                yield mismatch


RULE = Rule("send-recv-mismatch", check, is_refuted=was_outrun)
