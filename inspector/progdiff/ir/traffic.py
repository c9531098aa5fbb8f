"""What each communication op carries, and the rings that a startup program creates."""

from dataclasses import dataclass

from progdiff.ir import operands
from progdiff.ir.flow import ENTRY, flow_of
from progdiff.ir.gradients import gradients_of
from progdiff.ir.kinds import COMMUNICATION, TRANSFERS, Kind
from progdiff.ir.lineage import lineage_of
from progdiff.ir.names import differentiated
from progdiff.ir.program import DTYPE_CODES, Op, Program, Var, derived, dtype_bytes, variables


@dataclass(frozen=True, slots=True)
class Message:
    """One communication op. Sizes are None where a shape is dynamic."""

    position: int
    op: Op
    ring: int
    tensor: str
    dtype: str | None
    elements: int | None

    @property
    def bytes(self) -> int | None:
        width = dtype_bytes(self.dtype)
        return None if self.elements is None or width is None else self.elements * width


@dataclass(frozen=True, slots=True)
class Ring:
    """A communicator as one rank creates it. `endpoints` is empty if the dump does not list them."""

    id: int
    place: int
    size: int
    endpoints: tuple[str, ...]
    op: Op


def _message(position: int, op: Op, known: dict[str, Var], members: dict[str, tuple[str, ...]]) -> Message:
    names = operands.data_outputs(op) if op.kind is Kind.RECV else operands.data_inputs(op)
    name = names[0] if names else ""
    parts = [known.get(part) or Var(part) for part in members.get(name) or (name,)]
    if op.kind is Kind.RECV and not op.attrs.get("dynamic_shape"):
        # A receive allocates from its attributes, whatever its output is declared as.
        shape, dtype = op.attrs.get("out_shape"), op.attrs.get("dtype")
        if isinstance(shape, list) and shape and all(isinstance(size, int) for size in shape):
            dtype = DTYPE_CODES.get(dtype) if isinstance(dtype, int) else dtype
            parts = [Var(name, dtype if isinstance(dtype, str) else parts[0].dtype, tuple(shape))]
    sizes = [part.elements for part in parts]
    elements = None if None in sizes else sum(filter(None, sizes))
    if elements and op.kind in TRANSFERS:
        elements //= operands.integer_attr(op, "num") or 1
    return Message(position, op, operands.ring_of(op), name, parts[0].dtype, elements)


@derived
def messages_of(program: Program) -> list[Message]:
    if len(program.blocks) == 1 and not any(op.kind is Kind.COALESCE for op in program.blocks[0].ops):
        # Startup programs differ on every rank, so it pays to leave their dataflow unbuilt.
        ops, members = program.blocks[0].ops, {}
    else:
        ops, members = flow_of(program).ops, flow_of(program).members
    known = variables(program)
    if program.dialect == "eager":  # a trace has a buffer's true size, which counts its padding
        members = {name: parts for name, parts in members.items() if name not in known or not known[name].elements}
    return [_message(at, op, known, members) for at, op in enumerate(ops) if op.kind in COMMUNICATION]


def parameters_in(program: Program, message: Message) -> tuple[str, ...]:
    """The parameters whose values or gradients a message holds, in buffer order."""
    if program.name == "startup":
        return (message.tensor,) if (var := variables(program).get(message.tensor)) and var.persistable else ()
    flow, gradients = flow_of(program), gradients_of(program)
    if program.dialect == "eager" and message.op.kind is Kind.REDUCE_SCATTER:  # each rank updates other slices of it
        return tuple(map(differentiated, flow.members.get(message.tensor, ())))
    if message.position in gradients.carried:
        return tuple(gradients.carried[message.position])
    roots = [lineage_of(program).root[value] for value in flow.reads[message.position][:1]]
    names = [flow.name[root] for root in roots if flow.producer[root] == ENTRY]
    return tuple(name for name in names if name in gradients.parameters or name in gradients.computed)


@derived
def rings_of(startup: Program) -> dict[int, Ring]:
    """The rings by id. Paddle keeps the first communicator made for an id."""
    made_by: dict[str, Op] = {}
    rings: dict[int, Ring] = {}
    for op in startup.blocks[0].ops:
        if op.kind is Kind.COMM_ID:
            made_by.update(dict.fromkeys(op.output_names, op))
        elif op.kind is Kind.COMM_INIT:
            place = operands.integer_attr(op, "rank") or 0
            size = operands.integer_attr(op, "nranks", "rank_ids", "ntrainers") or 0
            maker = made_by.get(next(iter(op.input_names), ""))
            others = maker.attrs.get("other_endpoints") if maker else None
            endpoints = []
            if maker and isinstance(others, list):
                endpoints = [str(other) for other in others]
                endpoints.insert(operands.integer_attr(maker, "rank") or 0, str(maker.attrs.get("endpoint")))
            rings.setdefault(operands.ring_of(op), Ring(operands.ring_of(op), place, size, tuple(endpoints), op))
    return rings


@derived
def model_parallel_rings(main: Program) -> set[int]:
    """Rings whose members split layers between them, and so work on the same batch."""
    flow = flow_of(main)
    marked = flow.of_kind(Kind.SPLIT_INPUT, *COMMUNICATION)
    rings = {operands.ring_of(flow.ops[at]) for at in marked if operands.is_model_parallel(flow.ops[at])}
    return rings | {operands.ring_of(flow.ops[at]) for at in marked if _completes_a_split_layer(main, at)}


def _completes_a_split_layer(main: Program, position: int) -> bool:
    flow = flow_of(main)
    op = flow.ops[position]
    if op.kind not in (Kind.ALL_REDUCE, Kind.ALL_GATHER, Kind.REDUCE_SCATTER) or op.phase != "forward":
        return False
    if op.kind is Kind.ALL_GATHER and main.dialect == "pir":
        return True  # PIR gathers a column-split layer's output, after its bias and activation
    if main.dialect == "eager":  # a script also gathers and sums its metrics
        users = (flow.ops[at].spec.forward for at in flow.users(position))
        return op.kind is not Kind.ALL_REDUCE and any(users) and any(var.distributed for var in flow.vars.values())
    return any(flow.ops[supplier].kind is Kind.MATMUL for supplier in flow.suppliers(position))


@derived
def context_exchanges(main: Program) -> list[int]:
    """What a trace exchanges among ranks that each have a stretch of the sequence.

    Fleet's `sep` group says so. Otherwise they hold the same parameters, and pass values and gradients round a ring.
    """
    flow = flow_of(main)
    if not main.traits.is_recorded:
        return []
    marked = [at for at in flow.of_kind(*COMMUNICATION) if flow.ops[at].attrs.get("sep")]
    transfers, gradients = flow.of_kind(*TRANSFERS), gradients_of(main)
    if marked or not transfers:
        return marked
    sums = (
        at
        for at in flow.of_kind(Kind.ALL_REDUCE)
        if flow.ops[at].attrs.get("ranks") == flow.ops[transfers[0]].attrs.get("ranks")
    )
    summed = {name for at in sums for name in gradients.carried.get(at, ())}
    goes_round = len({(flow.ops[at].kind, flow.ops[at].phase) for at in transfers}) >= 4
    return transfers if goes_round and summed.issuperset(route.parameter for route in gradients.routes) else []


@derived
def is_pipeline_stage(main: Program) -> bool:
    flow, others = flow_of(main), set(context_exchanges(main))
    phases = {flow.ops[at].phase for at in flow.of_kind(*TRANSFERS) if at not in others}
    if main.dialect == "eager" and flow.of_kind(Kind.UPDATE):
        return "backward" in phases  # a script may also swap samples or metrics
    return bool(phases)


def runs_by_role(program: Program) -> bool:
    """A static pipeline runs its ops phase by phase, whatever their order in the block."""
    return program.name == "main" and program.traits.is_reordered and is_pipeline_stage(program)


def phase_order(op: Op) -> int:
    """When such a pipeline runs an op: schedule, forward, backward, then the optimizer."""
    return {"lr": 0, "forward": 1, "backward": 2}.get(op.phase, 3)
