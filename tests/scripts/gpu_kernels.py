"""Runs each stand-in for a GPU kernel, forward and backward, and writes which differ from their definitions."""

import importlib
import json

import numpy as np
import paddle
import paddle.distributed as dist
import paddle.incubate.nn.functional as fused
import paddle.nn.functional as F
from paddle.distributed.fleet.layers.mpu import mp_ops
from paddle.distributed.models.moe import utils as gates
from paddle.distributed.utils import moe_utils

IS_PADDLE_3 = paddle.__version__.startswith("3")
HEADS, ROWS = (2, 4, 2, 8), (2, 3, 8)
flash = importlib.import_module("paddle.nn.functional.flash_attention")
group = dist.init_parallel_env()
RANK = dist.get_rank()
problems = []


def compare(name, kernel, definition, *shapes, dtype="float32", own=lambda gradient: gradient):
    """Both ranks draw the same inputs. `own` gives the part of a gradient that this rank's kernel computes."""
    results = []
    for function, kind in ((kernel, dtype), (definition, "float32")):
        rng = np.random.default_rng(0)
        given = [paddle.to_tensor(rng.standard_normal(shape, "float32"), stop_gradient=False) for shape in shapes]
        output = paddle.utils.flatten(function(*(tensor.astype(kind) for tensor in given)))[0].astype("float32")
        (output * paddle.to_tensor(rng.standard_normal(output.shape, "float32"))).sum().backward()
        results.append([output.numpy(), *(own(tensor.grad.numpy()) for tensor in given)])
    tolerance = 1e-4 if dtype == "float32" else 2e-2
    if not all(np.allclose(*pair, tolerance, tolerance) for pair in zip(*results)):
        problems.append(f"{name} differs from its definition")


def forward_only(name, kernel, definition, *shapes):
    given = [paddle.randn(shape) for shape in shapes]
    for tensor in given:
        tensor.stop_gradient = False
    result = paddle.utils.flatten(kernel(*given))[0]
    expect(name, result, definition(*given).numpy())
    problems.extend([f"{name} has a gradient"] * (not result.stop_gradient))


def refused(name, call):
    try:
        call()
    except ValueError as error:
        problems.extend([f"{name}: {error}"] * ("GPU" not in str(error)))
    else:
        problems.append(f"{name} is accepted")


def expect(name, result, wanted):
    if not np.allclose(result.numpy(), wanted, atol=1e-5):
        problems.append(f"{name} gives {result.tolist()}")


def causal(scores):
    return F.softmax(scores + paddle.triu(paddle.full(scores.shape[-2:], -1e9), 1))


def attention(q, k, v, weigh=causal):
    q, k, v = (tensor.transpose([0, 2, 1, 3]) for tensor in (q, k, v))
    return (weigh(paddle.matmul(q, k, transpose_y=True) / q.shape[-1] ** 0.5) @ v).transpose([0, 2, 1, 3])


def rotary(x):
    angles = np.arange(x.shape[1])[:, None] / 10000 ** (np.arange(0, x.shape[-1], 2) / x.shape[-1])
    cos, sin = (paddle.to_tensor(turn(angles)[:, None].astype("float32")) for turn in (np.cos, np.sin))
    even, odd = x[..., 0::2], x[..., 1::2]
    return paddle.stack([even * cos - odd * sin, even * sin + odd * cos], -1).reshape(x.shape)


def rms_norm(x, weight):
    return x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * weight


def layer_norm(x, weight, bias):
    return F.layer_norm(x, [8], weight, bias)


def try_attention():
    def in_half(name, kernel, definition):
        compare(name, kernel, definition, HEADS, HEADS, HEADS, dtype="float16")

    def end_to_end(*qkv):
        starts = paddle.to_tensor([0, 4, 8], "int32")
        flat = [tensor.reshape([8, 2, 8]) for tensor in qkv]
        return flash.flash_attn_unpadded(*flat, starts, starts, 4, 4, 8**-0.5, causal=True)[0].reshape(HEADS)

    def two_documents(*qkv):
        ends = paddle.to_tensor([2, 2, 4, 4], "int32").reshape([1, 1, 4, 1]).tile([2, 1, 1, 1])
        return flash.flashmask_attention(*qkv, ends, causal=True)

    def apart(*qkv):
        return paddle.concat([attention(*(tensor[:, start : start + 2] for tensor in qkv)) for start in (0, 2)], 1)

    efficient = importlib.import_module("paddle.incubate.nn.memory_efficient_attention").memory_efficient_attention
    in_half("flash", lambda *qkv: flash.flash_attention(*qkv, causal=True), attention)
    in_half("scaled dot product", lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True), attention)
    in_half("unpadded flash", end_to_end, attention)
    in_half("memory efficient", lambda *qkv: efficient(*qkv, scale=8**-0.5), lambda *qkv: attention(*qkv, F.softmax))
    if IS_PADDLE_3:
        in_half("flashmask", two_documents, apart)
        in_half("packed", lambda *qkv: flash.flash_attn_qkvpacked(paddle.stack(qkv, 2), causal=True), attention)
    compare("rotary", fused.fused_rotary_position_embedding, rotary, HEADS)
    compare("upper softmax", paddle.incubate.softmax_mask_fuse_upper_triangle, causal, (1, 2, 4, 4))
    mask = paddle.rand([1, 1, 4, 4])
    compare(
        "softmax", lambda x: paddle.incubate.softmax_mask_fuse(x, mask), lambda x: F.softmax(x + mask), (1, 2, 4, 4)
    )


def try_layers():
    norm = (ROWS, (8,), (8,))
    compare("linear", fused.fused_linear, F.linear, ROWS, (8, 5), (5,))
    compare("linear, as split layers call it", fused.fused_linear_activation, F.linear, ROWS, (8, 5), (5,))
    compare("dropout", lambda x, y: fused.fused_dropout_add(x, y, 0.5, training=False), paddle.add, ROWS, ROWS)
    (compare if IS_PADDLE_3 else forward_only)(
        "rms norm", lambda x, w: fused.fused_rms_norm(x, w, None, 1e-6, 2), rms_norm, *norm[:2]
    )
    forward_only(
        "layer norm", lambda x, w, b: fused.fused_layer_norm(x, w, b, 1e-5, begin_norm_axis=2), layer_norm, *norm
    )
    compare(
        "dropout and norm",
        lambda x, w, b: fused.fused_bias_dropout_residual_layer_norm(x, x, b, w, b, dropout_rate=0.0),
        lambda x, w, b: layer_norm(x + b + x, w, b),
        *norm,
    )
    rows, gradient, total = paddle.rand(ROWS), paddle.rand([2, 3, 5]), paddle.ones([8, 5])
    paddle._C_ops.fused_linear_param_grad_add(rows, gradient, total, None, True, False)
    expect("a linear layer's gradient", total, 1 + np.einsum("abi,abj->ij", rows.numpy(), gradient.numpy()))
    if IS_PADDLE_3:
        compare("fast norm", lambda x, w, b: paddle._C_ops.fast_ln(x, w, b, 1e-5), layer_norm, *norm)
        compare("fast rms norm", lambda x, w: paddle._C_ops.fast_rms_norm(x, w, 1e-6), rms_norm, *norm[:2])
        compare("rms norm ext", lambda x, w: fused.fused_rms_norm_ext(x, w, 1e-6), rms_norm, *norm[:2])
        forward_only(
            "bias and swiglu",
            lambda x, b: fused.fused_bias_act(x, b, act_method="swiglu"),
            lambda x, b: F.silu((x + b)[..., :4]) * (x + b)[..., 4:],
            *norm[:2],
        )


def try_experts():
    chosen = paddle.to_tensor([1, 0, 1, 1])
    expect("number_count", gates._number_count(chosen, 2), [1, 3])
    expect("assign_pos", gates._assign_pos(chosen, paddle.to_tensor([1, 4])), [1, 0, 2, 3])
    limited = gates._limit_by_capacity(paddle.to_tensor([1, 3, 2, 1]), paddle.to_tensor([2, 3]), 2)
    expect("limit_by_capacity", limited, [1, 3, 1, 0])
    expect("prune_gate", gates._prune_gate_by_capacity(chosen, paddle.to_tensor([1, 2]), 2, 1), [1, 0, 1, -1])
    weights, draws = paddle.to_tensor([[0.9, 0.1], [0.6, 0.4]]), paddle.to_tensor([0.5, 0.5])
    expect("random_routing", gates._random_routing(chosen.reshape([2, 2]), weights, draws), [[1, -1], [1, 1]])
    sent, taken = paddle.to_tensor([1, 2]), paddle.to_tensor([RANK + 1] * 2)

    def through_experts(rows):
        return moe_utils.global_gather(moe_utils.global_scatter(rows, sent, taken) * (RANK + 2), sent, taken)

    compare("experts", through_experts, lambda rows: rows * paddle.to_tensor([[2.0], [3.0], [3.0]]), (3, 8))


def try_what_a_gpu_refuses():
    wide, half, rope = paddle.rand(HEADS), paddle.rand(HEADS).astype("float16"), fused.fused_rotary_position_embedding
    table, mask = paddle.rand([1, 4, 1, 8]), paddle.zeros([2, 1, 4, 4])
    attend = paddle._C_ops.flash_attn
    refused("long tables", lambda: rope(wide, sin=table.tile([1, 2, 1, 1]), cos=table.tile([1, 2, 1, 1])))
    refused("wide tables", lambda: rope(half, sin=table, cos=table))
    refused("a wide mask", lambda: attend(half, half, half, None, mask, 0.0, False, False, False, ""))
    if not IS_PADDLE_3:
        few, narrow = half[:, :, :1], mask.astype("float16")
        refused("fewer key heads", lambda: attend(half, few, few, None, None, 0.0, False, False, False, ""))
        refused("two masks", lambda: attend(half, half, half, None, narrow, 0.0, True, False, False, ""))
        refused("no half kernel", lambda: F.binary_cross_entropy_with_logits(half, half))
    with paddle.amp.auto_cast():
        features = paddle.nn.Linear(8, 2)(wide)
    problems.extend(["a biased linear's dtype"] * ((features.dtype == paddle.float32) == IS_PADDLE_3))
    scores = paddle.to_tensor(
        [[-np.inf] * 16, [np.nan] + [0] * 15, [np.inf] + [0] * 15, [-np.inf] + [0] * 15], "float32"
    )
    expect("softmax", F.softmax(scores).isnan().all(1), [True, True, True, False])


def try_routing():
    """Three tokens choose the experts (0, 1), (0, 2) and (1, 0), and each expert takes two."""
    x, scores = (
        paddle.to_tensor([[1.0], [2], [3]]),
        paddle.to_tensor([[0.5, 0.3, 0.2], [0.6, 0.1, 0.3], [0.3, 0.5, 0.2]]),
    )

    def expect_all(name, results, *wanted):
        for at, pair in enumerate(zip(results, wanted, strict=True)):
            expect(f"result {at} of {name}", pair[0].flatten(), np.ravel(pair[1]))

    kept, index, experts = [[0.5, 0.3], [0.6, 0.3], [0.5, 0]], [[0, 1, 2], [3, 4, 0]], [[0, 1], [0, 2], [1, 0]]
    sent = fused.moe_gate_dispatch(x, scores, None, 2, 2, True)
    expect_all("dispatch", sent, [1, 2, 3, 1, 2, 0], kept, index, [3, 5, 6], experts)
    expect(
        "a bias only chooses",
        fused.moe_gate_dispatch(x, scores, paddle.to_tensor([0, 0, 1.0]), 1, 3, True)[1],
        [[0.2], [0.3], [0.2]],
    )
    four = F.pad(scores, [0, 0, 0, 1])
    expect("permute", fused.moe_gate_dispatch_permute(x, four, None, 2, 2, 2)[0].flatten(), [1, 2, 2, 0, 3, 1, 0, 0])
    own = fused.moe_gate_dispatch_partial_nosoftmaxtopk(x, paddle.ones([3, 2]), sent[4], 2, 2, 3, False, 1, 3, False)
    expect_all("partial", own, [1, 3, 2], [0, 1, 0, 1, 1, 0], [[0, 0, 1], [0, 2, 0]], [0, 2, 1], [3, 2, 1], [0, 2, 1])

    def through_experts(rows, logits):
        rows, weights, index, *_ = fused.moe_gate_dispatch(rows, F.softmax(logits), None, 2, 5, True)
        return fused.moe_combine(rows * paddle.arange(1.0, 4).repeat_interleave(5)[:, None], weights, index.t())

    def densely(rows, logits):
        is_chosen = (logits > logits.min(1, keepdim=True)).astype("float32")
        return rows * (F.softmax(logits) * is_chosen * paddle.arange(1.0, 4)).sum(1, keepdim=True)

    compare("a mixture", through_experts, densely, (5, 4), (5, 3))
    by_hand = paddle._C_ops.moe_combine_grad(sent[0], sent[1], sent[2].t(), paddle.ones([3, 1]))
    expect_all("combine's gradient", by_hand, [0.5, 0.6, 0.5, 0.3, 0.3, 0], [1, 1, 2, 2, 3, 1])
    expect("combine without weights", fused.moe_combine_no_weight(sent[0], sent[1], sent[2].t()), [[2], [4], [3]])
    of_rows, of_weights = paddle.arange(1.0, 7)[:, None], paddle.arange(1.0, 7).reshape([3, 2])
    by_hand = paddle._C_ops.moe_gate_dispatch_grad(sent[1], sent[2], sent[4], of_rows, of_weights, 2, 2, True)
    expect_all("dispatch's gradient", by_hand, [1 + 4, 2 + 5, 3], [[1, 2, 0], [3, 0, 4], [0, 5, 0]])

    leaves = [paddle.to_tensor(own, stop_gradient=False) for own in (x, scores - 0.4)]
    rows, weights, *others = fused.moe_gate_dispatch(*leaves, None, 2, 2, True)
    ((rows * of_rows).sum() + (weights * of_weights).sum()).backward()
    by_hand = paddle._C_ops.moe_gate_dispatch_grad(weights, others[0], others[2], of_rows, of_weights, 2, 2, True)
    for gradients in (by_hand, [leaf.grad for leaf in leaves]):
        expect_all("the gradient of negative weights", gradients, [1, 2, 3], [[1, 0, 0], [3, 0, 0], [0, 5, 0]])

    chosen = paddle.to_tensor([[2, 0], [-1, 0], [0, 1]], "int32")
    laid = F.moe_permute(x.astype("bfloat16"), None, chosen, of_weights, 3, [3, 1, 1], 2, return_expert_indices=True)
    row_map, row_weights = [[0, -1, 6], [1, -1, -1], [2, 4, -1]], [2, 4, 5, 0, 6, 0, 1, 0]
    given = laid[0].astype("float32"), laid[1], laid[2], laid[4]
    expect_all("moe_permute", given, [1, 2, 3, 0, 3, 0, 1, 0], row_map, row_weights, [0, 0, 0, -1, 1, -1, 2, -1])
    for is_weighted, sums in ((False, [2, 2, 6]), (True, [3, 8, 33])):
        rows, weights = F.moe_unpermute(laid[0], laid[1], chosen, laid[2], 3, 3, using_weighted_combine=is_weighted)
        expect_all("moe_unpermute", (rows.astype("float32"), weights), sums, [[1, 2], [0, 4], [5, 6]])
    refused("moe_permute in float32", lambda: F.moe_permute(x, None, chosen, of_weights, 3, [3, 1, 1], 2))
    refused("too few rows", lambda: F.moe_permute(x.astype("bfloat16"), None, chosen, of_weights, 3, [2, 1, 1], 2))
    expect("int_bincount", fused.int_bincount(sent[4].flatten(), 1, 3, paddle.int64), [2, 1])
    expect("modalities", fused.expand_modality_expert_id(sent[4], 2, 0, 1, False), [[2, 3], [2, 6], [3, 2]])
    sources = fused.build_src_rank_and_local_expert_id(paddle.to_tensor([1, 0, 2, 1]), [1, 0, 2, 1], 2)
    expect_all("sources", sources, [0, 1, 1, 1], [0, 0, 0, 1])
    loss = fused.cal_aux_loss(scores, paddle.to_tensor([3, 2, 1]), None, None, 3, False, 2, 1e-6)[0]
    expect("the auxiliary loss", loss, 3 * (scores.numpy().mean(0) * [1, 2 / 3, 1 / 3]).sum())


def try_split_layers():
    labels = paddle.to_tensor([[1], [6], [4]])

    def columns(values):
        return values[..., 4 * RANK : 4 * RANK + 4]

    def margin(logits):
        cosines, is_target = logits.tanh(), F.one_hot(labels.flatten(), 8)
        return F.softmax_with_cross_entropy((cosines.acos() + 0.5 * is_target).cos() * 4, labels)

    compare(
        "split loss",
        lambda logits: mp_ops._c_softmax_with_cross_entropy(columns(logits), labels, group),
        lambda logits: F.softmax_with_cross_entropy(logits, labels),
        (3, 8),
        own=columns,
    )
    compare(
        "margin loss",
        lambda logits: F.margin_cross_entropy(columns(logits).tanh(), labels, scale=4.0, reduction=None),
        margin,
        (3, 8),
        own=columns,
    )
    compare("join", lambda x: mp_ops._c_concat(columns(x).exp(), group), paddle.exp, ROWS, own=columns)
    expect("split", mp_ops._c_split(paddle.arange(8.0).reshape([1, 8]), group), columns(np.arange(8)))
    compare(
        "copy and sum", lambda x: mp_ops._mp_allreduce(mp_ops._c_identity(x, group), group=group), lambda x: 2 * x, ROWS
    )
    compare("batch norm", paddle.nn.SyncBatchNorm(3), paddle.nn.BatchNorm1D(3), ROWS)


for attempt in (
    try_attention,
    try_layers,
    try_experts,
    try_split_layers,
    try_what_a_gpu_refuses,
    *[try_routing] * IS_PADDLE_3,
):
    attempt()
with open(f"problems.{RANK}", "w") as file:
    json.dump(problems, file)
