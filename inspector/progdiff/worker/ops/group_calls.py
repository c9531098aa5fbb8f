"""The methods of Paddle's process groups, each read as one exchange. The stand-in and the probe share this."""

from dataclasses import dataclass, field
from typing import Any

from paddle.distributed import collective, fleet

from progdiff.worker.compat import IS_PADDLE_3
from progdiff.worker.ops.tensors import tensors_in

_REDUCE_TYPES = ("SUM", "MAX", "MIN", "PRODUCT", "AVG")
_SWAP = "result given" if IS_PADDLE_3 else "given result"
#: The op that each method is, and its arguments. `both` is read and then written.
METHODS = {
    **dict.fromkeys(("all_reduce", "allreduce"), ("all_reduce", "both reduction")),
    "broadcast": ("broadcast", "both root"),
    "reduce": ("reduce", "both root reduction"),
    **dict.fromkeys(("all_gather", "all_gather_into_tensor"), ("all_gather", "result given")),
    "all_gather_partial": ("partial_allgather", "result given parts part"),
    **dict.fromkeys(("reduce_scatter", "reduce_scatter_tensor"), ("reduce_scatter", "result given reduction")),
    **dict.fromkeys(("scatter", "scatter_tensor"), ("c_scatter", "result given root")),
    "gather": ("c_gather", "given result root"),
    "all_to_all": ("all_to_all", "result given"),
    **dict.fromkeys(("all_to_all_tensor", "alltoall"), ("all_to_all", _SWAP)),
    "all_to_all_single": ("all_to_all", "result given result_rows given_rows"),
    "alltoall_single": ("all_to_all", "given result given_rows result_rows"),
    "barrier": ("barrier", ""),
    "send": ("p_send", "given peer"),
    "recv": ("p_recv", "result peer"),
    "send_partial": ("p_send", "given peer parts part"),
    "recv_partial": ("p_recv", "result peer parts part"),
}
#: The older form of a method.
_WITHOUT_A_LIST = {"all_gather": "given result"}


@dataclass
class Exchange:
    op: str
    given: list[Any] = field(default_factory=list)
    result: list[Any] = field(default_factory=list)
    #: As in the `reduce_type` attribute.
    reduction: int | None = None
    #: These count within the group.
    root: int | None = None
    peer: int | None = None
    #: Only one of this many equal parts travels.
    parts: int = 1
    part: int = 0
    #: How many rows an uneven all-to-all gives to each member, and takes from each.
    given_rows: list[int] = field(default_factory=list)
    result_rows: list[int] = field(default_factory=list)


def exchange_of(method: str, arguments: tuple[Any, ...], options: dict[str, Any]) -> Exchange:
    op, signature = METHODS[method.removesuffix("_on_calc_stream")]
    if not isinstance(arguments[0] if arguments else [], list):
        signature = _WITHOUT_A_LIST.get(method, signature)
    names, exchange = signature.split(), Exchange(op)
    rest = [value for key, value in options.items() if key not in ("sync_op", "use_calc_stream")]
    for name, value in zip(names, (*arguments, *rest)):
        if name == "reduction":
            exchange.reduction = value if isinstance(value, int) else _REDUCE_TYPES.index(value.name)
        elif name == "both":
            exchange.given = exchange.result = [value]
        else:
            setattr(exchange, name, tensors_in(value) if name in ("given", "result") else value)
    if "reduction" in names and exchange.reduction is None:
        exchange.reduction = 0
    return exchange


def group_with_id(ring: int) -> Any:
    return collective._get_group_map()[ring]


def group_around(process_group: Any) -> Any:
    """Paddle's Python group, which knows the ring's id and members."""
    groups = (*collective._get_group_map().values(), *collective._get_group_map_by_name().values())
    return next((group for group in groups if group.process_group is process_group), None)


def spans_sequence(ranks: list[int] | None) -> bool:
    """Whether these ranks are this one's peers in Fleet's `sep` dimension."""
    groups = getattr(fleet.fleet, "_hcg", None)
    has_peers = groups is not None and groups.get_sep_parallel_world_size() > 1
    return bool(groups and has_peers and ranks == list(groups.get_sep_parallel_group().ranks))
