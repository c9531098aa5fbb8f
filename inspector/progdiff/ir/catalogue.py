"""What each op is, in every dialect. Only this table and the readers know Paddle's names for ops and their slots."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum
from functools import cache
from typing import Any

from progdiff.ir.kinds import COMMUNICATION, SYNCS, Kind
from progdiff.ir.local_ops import LOCAL_OPS


class Transfer(Enum):
    """How an op treats values that are spread over ranks."""

    #: Nonlinear, on whatever this rank has.
    LOCAL = "local"
    #: Nonlinear, and across the last dimension.
    NORMALISATION = "normalisation"
    #: Linear in its first operand.
    LINEAR = "linear"
    #: Linear, and it moves elements between dimensions.
    RESHAPE = "reshape"
    SLICE = "slice"
    #: Linear in all operands together.
    ADDITIVE = "additive"
    PRODUCT = "product"
    QUOTIENT = "quotient"
    #: Sums over a dimension that an input and a weight share.
    CONTRACTION = "contraction"
    #: Picks rows of a weight.
    LOOKUP = "lookup"
    #: These three turn many elements into few.
    SUM = "sum"
    MEAN = "mean"
    POOL = "pool"
    #: Reads no more than its operand's shape.
    SHAPE = "shape"
    #: Outside the catalogue.
    UNKNOWN = "unknown"

    __hash__ = object.__hash__  # Enum's own runs in Python


#: For each meaning, the input slots that may hold it. PIR's slots are positions.
_USUAL_OPERANDS: Mapping[str, tuple[str, ...]] = {
    "data": ("X", "x", "0", "Input", "Grad", "Logits"),
    "second": ("Y", "ScaleTensor", "1"),
    "parameter": ("Param", "Params", "0"),
    "gradient": ("Grad", "Grads", "1"),
    "rate": ("LearningRate", "2"),
    "master": ("MasterParam",),
    "gradient memory": ("Moment1", "Velocity", "Moment"),
    "step count": ("Beta1Pow",),
    "overflow": ("FoundInfinite", "SkipUpdate"),
    "loss scale": ("PrevLossScaling", "Scale"),
    "bad steps": ("InBadSteps",),
    "condition": ("Cond", "Condition", "0"),
    "seed": ("Seed", "seed_tensor"),
    "value": ("ValueTensor",),
    "reader": ("Reader",),
    "split": (),
    "table": ("W", "1"),
    "axis": (),
    "matrices": (),
}
#: The same for outputs. Hollow ones have a shape but no values.
RESULTS: Mapping[str, tuple[str, ...]] = {
    "data": ("Out", "out", "0", "Output", "Grad_out"),
    "main": ("Out", "out", "0", "Output", "Y", "Loss"),
    "members": ("Output",),
    "buffer": ("FusedOutput",),
    "mask": ("Mask",),
    "overflow": ("FoundInfinite", "1"),
    "hollow": ("XShape", "ReserveSpace"),
}


@dataclass(frozen=True)
class OpSpec:
    name: str
    kind: Kind = Kind.OTHER
    transfer: Transfer = Transfer.LOCAL
    #: Where its slots differ from the usual ones.
    operands: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    #: For a gradient op, the op that it differentiates.
    forward: "OpSpec | None" = None
    #: The name of its function in `operator`, or `increment`, if counters and conditions are made of it.
    operator: str | None = None
    is_random: bool = False
    #: The attributes that hold its dropout rates. With all of them 0 it draws nothing.
    rates: tuple[str, ...] = ()
    #: Its kind when it is given a ring of several ranks.
    kind_with_ring: Kind | None = None
    #: If its name says so.
    reduction: str | None = None
    has_root: bool = False
    is_model_parallel: bool = False
    #: Whether it gathers or splits along the last dimension, not the first.
    on_last_dimension: bool = False
    #: Whether each rank's share of the tensor is a fixed, equal one.
    is_even: bool = True
    #: Whether the executor makes its stream wait where needed, from Paddle 2.5 on.
    is_ordered_by_executor: bool = False
    #: For an update that combines the ranks' gradients itself.
    reduces_gradients: bool = False
    #: What it fills its output with, if its name says so.
    fills_with: float | None = None
    #: The strategy that puts it in place of the plain optimizer's op.
    strategy: str | None = None
    #: For a collective inside a layer, the one that its gradient passes.
    transposed: str | None = None
    #: Whether it is the root of a sum of squares, unless its `porder` is another.
    is_norm: bool = False
    is_softmax_loss: bool = False
    #: Whether it does no arithmetic, so that it works in half precision on any device.
    only_moves_values: bool = False
    #: Whether AMP leaves its weights and statistics in float32.
    keeps_float32_weights: bool = False
    #: Whether it reads or writes anything but its operands.
    has_side_effects: bool = False
    #: Whether its result has the elements of its operand, in another shape.
    keeps_elements: bool = False
    #: Whether its last operand says which rows its result has.
    picks_rows: bool = False
    #: Whether the executor lets its result overwrite an operand that nothing needs any more.
    may_overwrite: bool = False
    gradient_may_overwrite: bool = False
    #: Whether its gradient is computed from its result, and not from its operand.
    gradient_needs_result: bool = False
    #: How it multiplies: matrix, flattened, convolution, transposed, attention, a fused block, or `inside` if that is
    #: not counted.
    product: str | None = None
    #: How the dimensions of its results follow from those of its operands; see dimensions.py.
    dimensions: str | None = None
    #: How it combines the elements along the dimensions that it reduces: sum, mean, max or min.
    combines: str | None = None
    #: Whether it multiplies two operands, or else the two halves of one.
    is_gated: bool = False
    #: Whether it masks the columns after each row's own.
    is_causal: bool = False

    def slots(self, meaning: str) -> tuple[str, ...]:
        return self.operands.get(meaning) or _USUAL_OPERANDS[meaning]

    def kind_given(self, attrs: Mapping[str, Any]) -> Kind:
        has_ring = isinstance(ring := attrs.get("ring_id"), int) and ring >= 0 and attrs.get("nranks") != 1
        return self.kind_with_ring if self.kind_with_ring and has_ring else self.kind


#: The fields of each op's spec. A program needs few of the specs, so each is made when it is first asked for.
_TABLE: dict[str, dict[str, Any]] = {name: {} for name in LOCAL_OPS.split()}


def _define(names: str, kind: Kind | None = None, transfer: Transfer | None = None, **traits: Any) -> None:
    """A later line adds to what an earlier one said of an op."""
    traits |= {key: value for key, value in (("kind", kind), ("transfer", transfer)) if value}
    for name in names.split():
        known = _TABLE.setdefault(name, {})
        known |= traits | {"operands": known.get("operands", {}) | traits.get("operands", {})}


# Communication
for _how in ("sum", "max", "min", "prod", "avg"):
    _define(f"c_allreduce_{_how}", Kind.ALL_REDUCE, reduction=_how)
    _define(f"c_reduce_{_how}", Kind.REDUCE, reduction=_how, has_root=True)
_define("all_reduce allreduce", Kind.ALL_REDUCE)
_define("mp_allreduce_sum", Kind.ALL_REDUCE, reduction="sum", is_model_parallel=True)
_define("c_allreduce_sum", is_ordered_by_executor=True)
_define("reduce", Kind.REDUCE, has_root=True)
_define("c_broadcast broadcast", Kind.BROADCAST, has_root=True)
_define("c_allgather all_gather partial_allgather c_concat dist_concat", Kind.ALL_GATHER)
_define("c_reducescatter reduce_scatter", Kind.REDUCE_SCATTER)
_define("alltoall all_to_all global_scatter global_gather c_scatter", Kind.ALL_TO_ALL)
_define("c_scatter", has_root=True)
_define("c_gather", Kind.ALL_GATHER, has_root=True, is_even=False)
_define("barrier", Kind.BARRIER)
_define("send_v2 partial_send p_send p_send_array", Kind.SEND)
_define("recv_v2 partial_recv p_recv p_recv_array", Kind.RECV)
_define("global_scatter global_gather c_scatter partial_allgather partial_send partial_recv", is_even=False)
_define("p_send_array p_recv_array", is_even=False)
_define("c_sync_calc_stream c_wait_compute sync_calc_stream", Kind.SYNC_COMPUTE)
_define("c_sync_comm_stream c_wait_comm sync_comm_stream", Kind.SYNC_COMM)
_define("c_gen_nccl_id c_gen_bkcl_id c_gen_hccl_id c_gen_xccl_id c_gen_cncl_id", Kind.COMM_ID)
_define("c_comm_init c_comm_init_hccl c_comm_init_all c_comm_init_multitrainer comm_init_all", Kind.COMM_INIT)
_define("gen_nccl_id gen_bkcl_id", Kind.GRAPH_COMM_INIT)

# Split layers
_define("c_identity", Kind.SPLIT_INPUT, Transfer.LINEAR)
_define("c_split", Kind.SPLIT_INPUT, Transfer.SLICE)
_define("c_concat dist_concat c_split", on_last_dimension=True)
_define("c_concat", is_model_parallel=True)
_define("c_embedding c_embedding_grad", Kind.SPLIT_LAYER, Transfer.LOOKUP, operands={"split": ("W", "0")})
_define("c_softmax_with_cross_entropy c_softmax_with_multi_label_cross_entropy", Kind.SPLIT_LOSS)
_define("c_softmax_with_cross_entropy_grad c_softmax_with_multi_label_cross_entropy_grad", Kind.SPLIT_LAYER)
_define("margin_cross_entropy", transfer=Transfer.NORMALISATION, kind_with_ring=Kind.SPLIT_LOSS)
_define(
    "fused_attention fused_feedforward fused_multi_transformer fused_multi_transformer_int8 "
    "fused_multi_transformer_xpu fused_multi_transformer_int8_xpu class_center_sample",
    kind_with_ring=Kind.FUSED_COLLECTIVE,
)
_define("fused_attention", operands={"split": ("QKVW", "QKVBias", "OutLinearW", "3", "4", "7")})
_define("fused_feedforward", operands={"split": ("Linear1Weight", "Linear1Bias", "Linear2Weight", "3", "4", "5")})
for _one, _other in (("c_identity", "mp_allreduce_sum"), ("c_split", "c_concat"), ("global_scatter", "global_gather")):
    _define(_one, transposed=_other)
    _define(_other, transposed=_one)

# Updates
_define(
    "sgd momentum adam adamw adamax adagrad adadelta decayed_adagrad rmsprop ftrl lamb lars_momentum dgc_momentum "
    "dpsgd merged_adam merged_adamw merged_momentum fused_adam sparse_momentum nadam radam asgd rprop proximal_gd "
    "proximal_adagrad distributed_fused_lamb",
    Kind.UPDATE,
)
for _names, _gradient, _rate in (
    ("sgd", 2, 1),
    ("momentum merged_momentum lars_momentum dgc_momentum adagrad decayed_adagrad rprop", 1, 3),
    ("adadelta sparse_momentum", 1, 4),
    ("rmsprop", 2, 4),
    ("ftrl", 3, 4),
):
    _define(_names, operands={"gradient": ("Grad", str(_gradient)), "rate": ("LearningRate", str(_rate))})
_define("adam adamw", operands={"overflow": ("SkipUpdate", "9")})
_define("distributed_fused_lamb", reduces_gradients=True)
_define("distributed_fused_lamb_init", Kind.ALIAS)
_define("lamb", strategy="lamb")
_define("lars_momentum", strategy="lars")
_define("dgc_momentum", strategy="dgc")
_define("dgc dgc_clip_by_norm", Kind.COMPRESS)
_define("check_finite_and_unscale amp_check_finite_and_scale", Kind.UNSCALE, operands={"loss scale": ("Scale", "1")})
_define("update_loss_scaling", Kind.LOSS_SCALE_UPDATE, operands={"overflow": ("FoundInfinite", "1")})
_define("clip clip_by_norm", Kind.CLIP)

# Random numbers
_define(
    "uniform_random gaussian_random truncated_gaussian_random uniform gaussian randint randperm bernoulli multinomial "
    "uniform_random_batch_size_like gaussian_random_batch_size_like uniform_random_inplace uniform_inplace "
    "gaussian_inplace uniform_random_p exponential poisson binomial dirichlet standard_gamma",
    Kind.RANDOM,
    is_random=True,
)
_define("seed", Kind.SEED)
_define("dropout dropout_nd", Kind.DROPOUT, Transfer.LINEAR, operands={"seed": ("Seed", "seed_tensor", "1")})
_define("fused_dropout_add", Kind.DROPOUT, Transfer.ADDITIVE, operands={"seed": ("Seed", "seed_tensor", "2")})
for _names, _rates in (
    ("dropout dropout_nd fused_dropout_add", ("dropout_prob", "p")),
    ("rnn cudnn_lstm", ("dropout_prob",)),
    ("fused_attention fused_bias_dropout_residual_layer_norm", ("dropout_rate", "attn_dropout_rate")),
    ("fused_multi_transformer", ("dropout_rate",)),
    ("fused_feedforward", ("dropout1_rate", "dropout2_rate")),
    (
        "flash_attn flash_attn_unpadded flash_attn_qkvpacked flash_attn_varlen_qkvpacked flashmask_attention",
        ("dropout",),
    ),
    ("memory_efficient_attention", ("dropout_p",)),
    ("fused_dot_product_attention", ("dropout_probability",)),
    (
        "rrelu gumbel_softmax top_p_sampling nce class_center_sample shuffle_batch tdm_sampler pyramid_hash dpsgd "
        "sampling_id graph_sample_neighbors graph_khop_sampler weighted_sample_neighbors",
        (),
    ),
):
    _define(_names, is_random=True, rates=_rates)

# Arithmetic
_define("cast", Kind.CAST, Transfer.LINEAR)
_define("assign assign_out memcpy memcpy_d2h memcpy_h2d share_data share_buffer copy_to", Kind.COPY, Transfer.LINEAR)
_define("scale", Kind.SCALE, Transfer.LINEAR)
_define("elementwise_add sum add add_n grad_add", Kind.ADD, Transfer.ADDITIVE)
_define("elementwise_sub subtract", Kind.SUBTRACT, Transfer.ADDITIVE)
_define("concat stack", transfer=Transfer.ADDITIVE)
_define("elementwise_mul multiply", Kind.MULTIPLY, Transfer.PRODUCT)
_define("elementwise_div divide", Kind.DIVIDE, Transfer.QUOTIENT)
_define("matmul matmul_v2 mul", Kind.MATMUL)
_define(
    "matmul matmul_v2 mul matmul_with_flatten bmm linear linear_v2 fc fused_gemm_epilogue "
    "conv2d conv3d conv2d_transpose",
    transfer=Transfer.CONTRACTION,
)
_define("lookup_table lookup_table_v2 embedding", transfer=Transfer.LOOKUP)
_define("square", Kind.SQUARE)
_define("squared_l2_norm", Kind.SQUARE, Transfer.POOL)
_define("sqrt", Kind.SQRT)
_define("reduce_sum pd_op.sum", Kind.OTHER, Transfer.SUM)
_define("reduce_mean mean mean_all", transfer=Transfer.MEAN)
_define(
    "reduce_max reduce_min reduce_any reduce_all reduce_prod max min amax amin any all prod logsumexp p_norm "
    "frobenius_norm accuracy auc isfinite numel size",
    transfer=Transfer.POOL,
)
_define(
    "softmax log_softmax layer_norm rms_norm softmax_with_cross_entropy cross_entropy_with_softmax "
    "fused_rms_norm_ext fused_rms_norm_quant fast_rms_norm fast_ln fused_bias_residual_layernorm",
    transfer=Transfer.NORMALISATION,
)
_define("softmax_with_cross_entropy cross_entropy_with_softmax", is_softmax_loss=True)
_define(
    "reshape reshape2 transpose transpose2 flatten flatten2 flatten_contiguous_range squeeze squeeze2 unsqueeze "
    "unsqueeze2 expand expand_v2 expand_as expand_as_v2 tile view_shape view_slice split split_with_num unbind unstack "
    "gather gather_nd index_select flip roll cumsum merge_selected_rows get_tensor_from_selected_rows",
    transfer=Transfer.RESHAPE,
)
_define("slice strided_slice", transfer=Transfer.SLICE)
_define("shape shape64", transfer=Transfer.SHAPE)
_define("fill_constant full full_int_array assign_value", Kind.CONSTANT)
_define("fill_any_like fill_zeros_like full_like zeros_like ones_like fill_any fill", Kind.FILL, Transfer.SHAPE)
_define("set_value set_value_with_tensor", Kind.FILL)
_define("fill_zeros_like zeros_like", fills_with=0.0)
_define("ones_like", fills_with=1.0)
_define("batch_norm sync_batch_norm data_norm inplace_abn fused_bn_add_activation", Kind.BATCH_STATISTICS)
for _names, _operator in (
    ("equal", "eq"),
    ("not_equal", "ne"),
    ("greater_than", "gt"),
    ("greater_equal", "ge"),
    ("less_than", "lt"),
    ("less_equal", "le"),
    ("logical_not", "not_"),
    ("logical_and", "and_"),
    ("logical_or", "or_"),
    ("elementwise_mod remainder", "mod"),
    ("elementwise_floordiv", "floordiv"),
    ("elementwise_add add", "add"),
    ("elementwise_sub subtract", "sub"),
    ("elementwise_mul multiply", "mul"),
    ("increment", "increment"),
):
    _define(_names, operator=_operator)
_define("layer_norm batch_norm sync_batch_norm", keeps_float32_weights=True)
_define("p_norm frobenius_norm", is_norm=True)
_define("getitem", transfer=Transfer.RESHAPE)
_define("select_output read_from_array write_to_array", transfer=Transfer.LINEAR)
_define("setitem select_input", transfer=Transfer.ADDITIVE)
_define(
    "reshape flatten squeeze unsqueeze view_shape view_dtype slice strided_slice getitem setitem shape shape64 "
    "numel full_like empty_like set_value set_value_with_tensor",
    only_moves_values=True,
)

# Dimensions. tests/analysis/test_families.py holds each of these ops to its kernel.
_define(
    "abs cos elu erf exp gelu leaky_relu log mish pow relu rsqrt sigmoid silu sin softplus sqrt square swish tanh "
    "assign cast clip dropout scale add add_n divide maximum minimum multiply subtract where fused_dropout_add sum "
    "elementwise_add elementwise_div elementwise_max elementwise_min elementwise_mul elementwise_pow elementwise_sub "
    "equal greater_equal greater_than less_equal less_than not_equal",
    dimensions="elementwise",
)
_define("matmul matmul_v2 bmm linear linear_v2 fused_gemm_epilogue", dimensions="product")
_define("mul", dimensions="flattened product")
_define("lookup_table_v2 embedding c_embedding", dimensions="lookup")
_define("reduce_sum pd_op.sum", dimensions="reduction", combines="sum")
_define("reduce_mean mean mean_all", dimensions="reduction", combines="mean")
_define("reduce_max max", dimensions="reduction", combines="max")
_define("reduce_min min", dimensions="reduction", combines="min")
_define("p_norm logsumexp", dimensions="reduction")
_define(
    "softmax log_softmax softmax_with_cross_entropy cross_entropy_with_softmax cumsum fused_softmax_mask "
    "fused_softmax_mask_upper_triangle fused_rms_norm_ext fused_rms_norm_quant fast_rms_norm fast_ln rms_norm "
    "layer_norm fused_bias_residual_layernorm",
    dimensions="along an axis",
)
_define("flash_attn flashmask_attention memory_efficient_attention fused_rotary_position_embedding", dimensions="heads")
_define("transpose transpose2", dimensions="permutation")
_define("reshape reshape2 flatten flatten_contiguous_range", dimensions="reshape")
_define("squeeze squeeze2 unsqueeze unsqueeze2", dimensions="unit dimensions")
_define("slice strided_slice split split_with_num concat expand expand_v2 tile repeat_interleave", dimensions="pieces")
_define("swiglu", dimensions="pieces", is_gated=True)
_define("fused_softmax_mask_upper_triangle", is_causal=True)
_define("c_embedding", operands={"split": ("W", "0"), "table": ("W", "0")})
_define("pd_op.sum max min cumsum concat split_with_num squeeze unsqueeze mean", operands={"axis": ("1",)})
_define("split", operands={"axis": ("2",)})
_define("stack unbind unstack", dimensions="stack")

# Cost
_define("matmul matmul_v2 bmm linear linear_v2 fused_gemm_epilogue", product="matrix")
_define("mul matmul_with_flatten fc", product="flattened")
_define("conv2d conv3d depthwise_conv2d", product="convolution")
_define("conv2d_transpose conv3d_transpose depthwise_conv2d_transpose", product="transposed")
_define(
    "flash_attn flashmask_attention memory_efficient_attention fused_dot_product_attention flash_attn_qkvpacked",
    product="attention",
)
_define("fused_feedforward", product="block", operands={"matrices": ("Linear1Weight", "Linear2Weight", "3", "5")})
_define("fused_attention", product="attention block", operands={"matrices": ("QKVW", "OutLinearW", "3", "7")})
_define("fused_multi_transformer flash_attn_unpadded rnn cudnn_lstm einsum", product="inside")
_RESHAPES = "reshape reshape2 flatten flatten2 flatten_contiguous_range squeeze squeeze2 unsqueeze unsqueeze2"
_define(f"{_RESHAPES} transpose transpose2", keeps_elements=True)
_define("gather gather_nd index_select", picks_rows=True)
_BOTH_WAYS = (
    f"{_RESHAPES} elementwise_add elementwise_sub add subtract relu leaky_relu elu tanh sigmoid exp log sqrt rsqrt pow "
    "clip sin cos softmax_with_cross_entropy cross_entropy_with_softmax c_softmax_with_cross_entropy"
)
_define(f"{_BOTH_WAYS} scale softmax sum assign abs where c_allreduce_sum mp_allreduce_sum", may_overwrite=True)
_define(f"{_BOTH_WAYS} silu swish relu6 hard_swish hard_sigmoid mish square group_norm", gradient_may_overwrite=True)
_define(
    "relu relu6 tanh sigmoid exp sqrt rsqrt softmax log_softmax hardsigmoid cross_entropy_with_softmax "
    "c_softmax_with_cross_entropy",
    gradient_needs_result=True,
)

# Structure
_define("nop", Kind.KEEP_ALIVE)
_define("depend", Kind.DEPEND, Transfer.LINEAR)
_define("coalesce_tensor", Kind.COALESCE)
_define("builtin.combine", Kind.PACK)
_define("builtin.split builtin.slice", Kind.UNPACK)
_define("conditional_block conditional_block_infer if", Kind.BRANCH)
_define("while", Kind.LOOP)
_define("cf.yield py_layer")
# In a trace, values that got somewhere by a way that was not seen.
_define("untraced", Kind.UNTRACED, Transfer.UNKNOWN)
_define("pd_op.data builtin.parameter builtin.get_parameter builtin.constant", Kind.DECLARE)
_define("builtin.set_parameter builtin.shadow_output", Kind.PUBLISH, Transfer.LINEAR)
_define("feed read create_py_reader create_double_buffer_reader", Kind.FEED)
_define("read print assert save save_combine load load_combine", has_side_effects=True)
_define("cinn_op.broadcast", Kind.OTHER, Transfer.RESHAPE)


@cache
def plain_name(op_type: str) -> str:
    """The op's name without its dialect or the trailing mark of an in-place op."""
    return op_type.rpartition(".")[2].rstrip("_")


def is_namespaced(op_type: str) -> bool:
    """True in PIR and in traces."""
    return "." in op_type


@cache
def spec_of(op_type: str) -> OpSpec:
    name = plain_name(op_type)
    spellings = (op_type.rstrip("_"), name.removesuffix("_sr"))  # the latter is its form for selected rows
    spec = next((OpSpec(known, **_TABLE[known]) for known in spellings if known in _TABLE), None)
    if not name.endswith(("_grad", "_grad2")):
        return spec or OpSpec(name, transfer=Transfer.UNKNOWN)
    forward = spec_of(op_type.rpartition("_grad")[0].removesuffix("_double").removesuffix("_triple"))
    return OpSpec(name, spec.kind if spec else Kind.GRADIENT, forward.transfer, forward=forward)


def kind_of(op_type: str) -> Kind:
    return spec_of(op_type).kind


@cache
def family_of(op_type: str) -> str:
    """Ops of one family can be the same op in two programs, though releases spell them differently."""
    kind = kind_of(op_type)
    return kind.value if kind in COMMUNICATION or kind in SYNCS else plain_name(op_type)


#: What an eager op may do to the columns of a layer's output.
ONLY_MOVE_VALUES = frozenset(
    {"reshape", "transpose", "flatten", "squeeze", "unsqueeze", "view_shape", "getitem", "slice", "strided_slice"}
    | {"split", "split_with_num", "unbind", "unstack"}
)
CUT_IN_HALVES = frozenset({"swiglu"})
CUT_OUT_OF_SIGHT = frozenset({"custom", "fused_bias_act", "flash_attn_qkvpacked", "flash_attn_varlen_qkvpacked"})
#: What no gradient should pass on its way to the update.
ROUND_VALUES = frozenset({"round", "floor", "ceil", "trunc"})
REORDER_VALUES = frozenset({"transpose", "transpose2", "flip", "reverse", "roll"})
