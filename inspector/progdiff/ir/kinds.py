"""The kinds of op that the rest of progdiff tells apart. catalogue.py says which op is which."""

from enum import Enum


class Kind(str, Enum):
    ALL_REDUCE = "all-reduce"
    REDUCE = "reduce"
    BROADCAST = "broadcast"
    ALL_GATHER = "all-gather"
    REDUCE_SCATTER = "reduce-scatter"
    ALL_TO_ALL = "all-to-all"
    BARRIER = "barrier"
    SPLIT_LOSS = "split-loss"
    #: A whole layer that communicates inside.
    FUSED_COLLECTIVE = "fused-collective"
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
    #: Moves tensors into buffers of its own, and keeps their values.
    ALIAS = "alias"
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
    UNTRACED = "untraced"
    GRADIENT = "gradient"
    OTHER = "other"

    # Enum hashes in Python, and kinds are looked up in sets for every op.
    __hash__ = str.__hash__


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
        Kind.FUSED_COLLECTIVE,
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
