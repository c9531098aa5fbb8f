"""The catalogue of op kinds: the only place that knows what Paddle calls each op."""

from enum import Enum
from functools import cache


class Kind(str, Enum):
    ALL_REDUCE = "all-reduce"
    REDUCE = "reduce"
    BROADCAST = "broadcast"
    ALL_GATHER = "all-gather"
    REDUCE_SCATTER = "reduce-scatter"
    ALL_TO_ALL = "all-to-all"
    BARRIER = "barrier"
    SPLIT_LOSS = "split-loss"
    SEND = "send"
    RECV = "recv"
    SYNC_COMPUTE = "sync-compute"
    SYNC_COMM = "sync-comm"
    KEEP_ALIVE = "keep-alive"
    DEPEND = "depend"
    COMM_ID = "comm-id"
    COMM_INIT = "comm-init"
    GRAPH_COMM_INIT = "graph-comm-init"
    SPLIT_INPUT = "split-input"
    SPLIT_LAYER = "split-layer"
    COALESCE = "coalesce"
    UPDATE = "update"
    COMPRESS = "compress"
    UNSCALE = "unscale"
    LOSS_SCALE_UPDATE = "loss-scale-update"
    CAST = "cast"
    COPY = "copy"
    PACK = "pack"
    UNPACK = "unpack"
    SCALE = "scale"
    ADD = "add"
    SUBTRACT = "subtract"
    MULTIPLY = "multiply"
    DIVIDE = "divide"
    MATMUL = "matmul"
    SQUARE = "square"
    SQRT = "sqrt"
    CLIP = "clip"
    CONSTANT = "constant"
    FILL = "fill"
    RANDOM = "random"
    SEED = "seed"
    DROPOUT = "dropout"
    BATCH_STATISTICS = "batch-statistics"
    BRANCH = "branch"
    LOOP = "loop"
    DECLARE = "declare"
    PUBLISH = "publish"
    FEED = "feed"
    GRADIENT = "gradient"
    OTHER = "other"

    # Enum hashes in Python, and kinds are looked up in sets for every op.
    __hash__ = str.__hash__


_NAMES = {
    Kind.ALL_REDUCE: "c_allreduce_sum c_allreduce_max c_allreduce_min c_allreduce_prod c_allreduce_avg "
    "mp_allreduce_sum all_reduce allreduce",
    Kind.REDUCE: "c_reduce_sum c_reduce_max c_reduce_min c_reduce_prod c_reduce_avg reduce",
    Kind.BROADCAST: "c_broadcast broadcast",
    Kind.ALL_GATHER: "c_allgather all_gather partial_allgather c_concat",
    Kind.REDUCE_SCATTER: "c_reducescatter reduce_scatter",
    Kind.ALL_TO_ALL: "alltoall all_to_all global_scatter global_gather c_scatter",
    Kind.BARRIER: "barrier",
    Kind.SPLIT_LOSS: "c_softmax_with_cross_entropy",
    Kind.SEND: "send_v2 partial_send p_send",
    Kind.RECV: "recv_v2 partial_recv p_recv",
    Kind.SYNC_COMPUTE: "c_sync_calc_stream c_wait_compute sync_calc_stream",
    Kind.SYNC_COMM: "c_sync_comm_stream c_wait_comm sync_comm_stream",
    Kind.KEEP_ALIVE: "nop",
    Kind.DEPEND: "depend",
    Kind.COMM_ID: "c_gen_nccl_id c_gen_bkcl_id c_gen_hccl_id c_gen_xccl_id c_gen_cncl_id",
    Kind.COMM_INIT: "c_comm_init c_comm_init_hccl c_comm_init_all c_comm_init_multitrainer",
    Kind.GRAPH_COMM_INIT: "gen_nccl_id gen_bkcl_id",
    Kind.SPLIT_INPUT: "c_identity c_split",
    Kind.SPLIT_LAYER: "c_embedding c_embedding_grad c_softmax_with_cross_entropy_grad",
    Kind.COALESCE: "coalesce_tensor",
    Kind.UPDATE: "sgd momentum adam adamw adamax adagrad adadelta decayed_adagrad rmsprop ftrl lamb lars_momentum "
    "dgc_momentum dpsgd merged_adam merged_adamw merged_momentum fused_adam sparse_momentum nadam radam asgd rprop "
    "proximal_gd proximal_adagrad distributed_fused_lamb",
    Kind.COMPRESS: "dgc dgc_clip_by_norm",
    Kind.UNSCALE: "check_finite_and_unscale amp_check_finite_and_scale",
    Kind.LOSS_SCALE_UPDATE: "update_loss_scaling",
    Kind.CAST: "cast",
    Kind.COPY: "assign assign_out memcpy memcpy_d2h memcpy_h2d share_data share_buffer",
    Kind.PACK: "builtin.combine",
    Kind.UNPACK: "builtin.split builtin.slice",
    Kind.SCALE: "scale",
    Kind.ADD: "elementwise_add sum add add_n grad_add",
    Kind.SUBTRACT: "elementwise_sub subtract",
    Kind.MULTIPLY: "elementwise_mul multiply",
    Kind.DIVIDE: "elementwise_div divide",
    Kind.MATMUL: "matmul matmul_v2 mul",
    Kind.SQUARE: "square squared_l2_norm",
    Kind.SQRT: "sqrt",
    Kind.CLIP: "clip clip_by_norm",
    Kind.CONSTANT: "fill_constant full full_int_array assign_value",
    Kind.FILL: "fill_any_like fill_zeros_like full_like fill_any fill set_value set_value_with_tensor",
    Kind.RANDOM: "uniform_random gaussian_random truncated_gaussian_random uniform gaussian randint randperm "
    "bernoulli multinomial uniform_random_batch_size_like gaussian_random_batch_size_like",
    Kind.SEED: "seed",
    Kind.DROPOUT: "dropout dropout_nd fused_dropout_add",
    Kind.BATCH_STATISTICS: "batch_norm sync_batch_norm data_norm inplace_abn fused_bn_add_activation",
    Kind.BRANCH: "conditional_block conditional_block_infer if",
    Kind.LOOP: "while",
    Kind.DECLARE: "pd_op.data builtin.parameter builtin.get_parameter builtin.constant",
    Kind.PUBLISH: "builtin.set_parameter builtin.shadow_output",
    Kind.FEED: "feed read create_py_reader create_double_buffer_reader",
}
_KINDS = {name: kind for kind, names in _NAMES.items() for name in names.split()}
# These share a name with an op of another dialect that does something else.
_KINDS |= {"pd_op.sum": Kind.OTHER, "cinn_op.broadcast": Kind.OTHER}

COLLECTIVES = frozenset(
    {
        Kind.ALL_REDUCE,
        Kind.REDUCE,
        Kind.BROADCAST,
        Kind.ALL_GATHER,
        Kind.REDUCE_SCATTER,
        Kind.ALL_TO_ALL,
        Kind.BARRIER,
        Kind.SPLIT_LOSS,
    }
)
REDUCTIONS = frozenset({Kind.ALL_REDUCE, Kind.REDUCE, Kind.REDUCE_SCATTER})
TRANSFERS = frozenset({Kind.SEND, Kind.RECV})
COMMUNICATION = COLLECTIVES | TRANSFERS
SYNCS = frozenset({Kind.SYNC_COMPUTE, Kind.SYNC_COMM})
SETUP = frozenset({Kind.COMM_ID, Kind.COMM_INIT, Kind.GRAPH_COMM_INIT})
CONTROL = frozenset({Kind.BRANCH, Kind.LOOP})
#: Ops that name variables without using or changing their contents.
MARKERS = SYNCS | {Kind.KEEP_ALIVE}
#: Ops whose output is still "the same tensor": converted, moved or combined over ranks.
CARRIERS = frozenset(
    {Kind.CAST, Kind.COPY, Kind.DEPEND, Kind.SPLIT_INPUT, Kind.ALL_REDUCE, Kind.REDUCE, Kind.BROADCAST}
)
#: Ops for which the order inside an input list means nothing.
UNORDERED = frozenset({Kind.ADD, Kind.UNSCALE, Kind.LOSS_SCALE_UPDATE, Kind.DEPEND, Kind.UPDATE})

#: What the ops of counters and conditions compute, by the name of the function in `operator`.
SCALAR_OPERATORS = {
    "equal": "eq",
    "not_equal": "ne",
    "greater_than": "gt",
    "greater_equal": "ge",
    "less_than": "lt",
    "less_equal": "le",
    "logical_not": "not_",
    "logical_and": "and_",
    "logical_or": "or_",
    "elementwise_mod": "mod",
    "remainder": "mod",
    "elementwise_floordiv": "floordiv",
    "elementwise_add": "add",
    "add": "add",
    "elementwise_sub": "sub",
    "subtract": "sub",
    "elementwise_mul": "mul",
    "multiply": "mul",
}


@cache
def plain_name(op_type: str) -> str:
    """The op's name without its dialect or the trailing mark of an in-place op."""
    return op_type.rpartition(".")[2].rstrip("_")


@cache
def kind_of(op_type: str) -> Kind:
    name = plain_name(op_type)
    kind = _KINDS.get(op_type) or _KINDS.get(name)
    if kind is not None:
        return kind
    return Kind.GRADIENT if name.endswith(("_grad", "_grad2")) else Kind.OTHER


@cache
def family_of(op_type: str) -> str:
    """Ops of one family can be the same op in two programs, though releases spell them differently."""
    kind = kind_of(op_type)
    return kind.value if kind in COMMUNICATION or kind in SYNCS else plain_name(op_type)
