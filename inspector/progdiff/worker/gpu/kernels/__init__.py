"""Every eager op that has a GPU kernel and no CPU kernel is in this table: supplied, or refused by name.

A kernel is given the op's tensors in order and its attributes by name. It is one op in the trace.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

from progdiff.worker.compat import HAS_PLAIN_RMS_NORM, IS_PADDLE_3
from progdiff.worker.failures import CannotRun
from progdiff.worker.gpu.kernels import attention, experts, layers, parallel, routing, scaling

Kernel = Callable[..., Any]
#: For inference, quantisation, other hardware and newer GPUs, and fusions of whole blocks.
_REFUSED = """
add_group_norm_silu ap_facade ap_trivial_fusion_begin ap_trivial_fusion_end ap_variadic apply_per_channel_scale
batched_gemm blha_get_max_len block_multihead_attention_ block_multihead_attention_xpu block_multihead_attention_xpu_
calc_reduced_attn_scores conv2d_inception_fusion c_softmax_with_multi_label_cross_entropy
cross_entropy_with_softmax_bwd_w_downcast depthwise_conv2d_bias depthwise_conv3d_bias dgc dist_concat
embedding_grad_add_to embedding_grad_add_to_ flash_attn_v3 flash_attn_v3_varlen flash_attn_varlen_qkvpacked
flashmask_attention_v2 fp8_fp8_half_gemm_fused fp8_gemm_blockwise_ fp8_quant_blockwise fused_act_dequant fused_attention
fused_batch_norm_act fused_bn_add_activation fused_conv2d_add_act fused_dot_product_attention
fused_embedding_eltwise_layernorm fused_fc_elementwise_layernorm fused_feedforward fused_gate_attention
fused_multi_transformer fused_multi_transformer_ fused_multi_transformer_int8 fused_partial_rope fused_stack_quant
fused_stack_transpose_quant fused_swiglu_weighted_bwd fused_token_prune fused_transpose_split_quant
fused_transpose_wlch_split_quant fused_weighted_swiglu_act_quant fusion_group fusion_transpose_flatten_concat
gemm_epilogue llm_int8_linear masked_multihead_attention_ moe moe_combine_auto
moe_gate_dispatch_and_quant moe_gate_dispatch_auto multihead_matmul quant_linear
resnet_basic_block resnet_unit restrict_nonzero skip_layernorm sparse_attention top_p_sampling
variable_length_memory_efficient_attention weight_dequantize weight_only_linear yolo_box_head yolo_box_post
"""


def _refuse(op: str, *arguments: Any, **attrs: Any) -> NoReturn:
    raise CannotRun(f"{op} has only a GPU kernel, and no stand-in")


def _as_first(kernel: Kernel, results: int) -> Kernel:
    """For a release in which the op also gives what only its gradient needs."""
    return lambda *arguments, **attrs: (kernel(*arguments, **attrs), *[None] * (results - 1))


def _as_last(kernel: Kernel, results: int) -> Kernel:
    return lambda *arguments, **attrs: (*[None] * (results - 1), kernel(*arguments, **attrs))


def _named(*kernels: Kernel) -> dict[str, Kernel]:
    return {kernel.__name__: kernel for kernel in kernels}


KERNELS: dict[str, Kernel] = {
    **{op: partial(_refuse, op) for op in _REFUSED.split()},
    **_named(parallel.c_identity, parallel.mp_allreduce_sum, parallel.c_split, parallel.c_concat, parallel.barrier),
    **_named(parallel.all_reduce_, parallel.all_gather, parallel.reduce_scatter, parallel.sync_batch_norm_),
    **_named(parallel.c_softmax_with_cross_entropy, parallel.margin_cross_entropy),
    "c_allreduce_sum_": parallel.all_reduce_,
    "c_allgather": parallel.all_gather,
    **{f"{old}sync_{kind}_stream": parallel.has_no_streams for old in ("", "c_") for kind in ("calc", "comm")},
    **_named(experts.global_scatter, experts.global_gather, experts.number_count, experts.assign_pos),
    **_named(experts.limit_by_capacity, experts.prune_gate_by_capacity, experts.random_routing),
    **_named(routing.moe_gate_dispatch, routing.moe_gate_dispatch_permute, routing.moe_combine),
    **_named(routing.moe_gate_dispatch_partial_nosoftmaxtopk, routing.moe_combine_grad, routing.int_bincount),
    **_named(routing.moe_combine_no_weight, routing.moe_gate_dispatch_grad, routing.moe_permute, routing.moe_unpermute),
    **_named(routing.expand_modality_expert_id, routing.build_src_rank_and_local_expert_id, routing.cal_aux_loss),
    **_named(scaling.check_finite_and_unscale, scaling.check_finite_and_unscale_),
    **_named(attention.flash_attn, attention.flash_attn_qkvpacked, attention.flash_attn_unpadded),
    **_named(attention.flashmask_attention, attention.memory_efficient_attention),
    **_named(attention.fused_softmax_mask, attention.fused_softmax_mask_upper_triangle),
    **_named(attention.fused_rotary_position_embedding),
    **_named(layers.fast_ln, layers.fast_rms_norm, layers.fused_rms_norm_ext, layers.fused_bias_residual_layernorm),
    **_named(layers.fused_bias_act, layers.fused_dropout_add, layers.fused_linear_param_grad_add),
}
#: A test holds this to the gradient nodes in each wheel.
WITHOUT_GRADIENT = {"fused_bias_residual_layernorm", "fused_bias_act", *["rms_norm"] * (not IS_PADDLE_3)}
if IS_PADDLE_3:
    WITHOUT_GRADIENT |= {"moe_permute", "moe_unpermute"}
    KERNELS["fused_rms_norm_quant"] = lambda *arguments, **attrs: (*layers.residual_rms_norm(*arguments, **attrs), None)
    KERNELS["rms_norm"] = layers.rms_norm if HAS_PLAIN_RMS_NORM else KERNELS["fused_rms_norm_quant"]
    KERNELS["fused_gemm_epilogue"] = _as_first(layers.fused_gemm_epilogue, 2)
    KERNELS["fused_bias_dropout_residual_layer_norm"] = layers.dropout_residual_layer_norm
    KERNELS["max_with_index"] = partial(layers.with_index, "max")
    KERNELS["min_with_index"] = partial(layers.with_index, "min")
else:
    KERNELS["rms_norm"] = layers.residual_rms_norm
    KERNELS["fused_gemm_epilogue"] = layers.fused_gemm_epilogue
    KERNELS["fused_bias_dropout_residual_layer_norm"] = _as_last(layers.dropout_residual_layer_norm, 5)
