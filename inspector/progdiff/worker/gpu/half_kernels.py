"""The ops that have a GPU kernel for float32 and none for half precision, so that AMP runs them in float32.

They are read from the kernel table of Paddle 2.6.2's GPU wheel, and a test holds them to it.
"""

_NEITHER = """
affine_grid all amax amin any as_complex auc bilinear bincount box_coder c_sync_comm_stream cholesky cholesky_solve
complex crop cummax cummin deformable_conv depthwise_conv2d_transpose diag_embed distribute_fpn_proposals
edit_distance eigh eigvalsh equal_all fft_r2c fold frobenius_norm fusion_transpose_flatten_concat generate_proposals
get_tensor_from_selected_rows grid_sample histogram i0 i0e i1 i1e increment inverse is_empty kldiv_loss log_loss lstsq
lu lu_unpack matrix_power matrix_rank matrix_rank_tol merge_selected_rows multiclass_nms3 multiplex mv nextafter
nll_loss nms polygamma prior_box psroi_pool qr renorm reverse rnn roi_align roi_pool searchsorted sequence_mask
sigmoid_cross_entropy_with_logits slogdet solve spectral_norm svd triangular_solve truncated_gaussian_random
unique_consecutive unpool unpool3d viterbi_decode warpctc warprnnt yolo_box
"""
_NO_FLOAT16 = """
expand_as repeat_interleave repeat_interleave_with_tensor_index
"""
_NO_BFLOAT16 = """
allclose bce_loss c_reduce_sum c_sync_calc_stream cross_entropy_with_softmax det fc fill_diagonal fused_attention
fused_batch_norm_act fused_bias_dropout_residual_layer_norm fused_conv2d_add_act fused_embedding_eltwise_layernorm
fused_fc_elementwise_layernorm fused_feedforward gumbel_softmax isclose maxout mean_all multihead_matmul npu_identity
send_u_recv send_ue_recv send_uv skip_layernorm top_p_sampling
"""
WITHOUT_GPU_KERNEL = {
    "float16": frozenset((_NEITHER + _NO_FLOAT16).split()),
    "bfloat16": frozenset((_NEITHER + _NO_BFLOAT16).split()),
}
