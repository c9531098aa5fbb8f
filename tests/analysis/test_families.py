"""Each op that has a rule for its dimensions, against Paddle's kernel. GPU-only ops run as their stand-ins."""

import numpy as np
import pytest

from progdiff.ir.catalogue import _TABLE, spec_of
from tests.support.sharded_ops import check_rule

CUBE, ROW, HEADS = (4, 6, 8), (8,), (2, 4, 6, 8)
IDS, LABELS, MASK = ("int64", (4, 6)), ("int64", (4, 6, 1)), ("bool", CUBE)
UNARY = "abs cos erf exp log relu rsqrt sigmoid silu sin sqrt square tanh assign"
COMPARISONS = "equal greater_equal greater_than less_equal less_than not_equal"
ARITHMETIC = "add div max min mul pow sub"
ATTENTION = {"dropout": 0.0, "causal": True, "is_test": True}
#: As ProgramDesc has them: the op, each operand's slot and shape, and its attributes.
DESC = [
    *((op, {"X": CUBE}, {}) for op in f"{UNARY} elu gelu leaky_relu mish softplus swish pow mean".split()),
    *((op, {"X": CUBE, "Y": CUBE}, {}) for op in COMPARISONS.split()),
    *((f"elementwise_{op}", {"X": CUBE, "Y": ROW}, {"axis": -1}) for op in ARITHMETIC.split()),
    ("elementwise_add", {"X": CUBE, "Y": (6,)}, {"axis": 1}),
    ("elementwise_mul", {"X": CUBE, "Y": (4, 1, 8)}, {}),
    ("cast", {"X": CUBE}, {"in_dtype": 5, "out_dtype": 5}),
    ("clip", {"X": CUBE}, {"min": 0.7, "max": 1.2}),
    ("dropout", {"X": CUBE}, {"is_test": True}),
    ("scale", {"X": CUBE}, {"scale": 2.0, "bias": 1.0}),
    ("sum", {"X": [CUBE, CUBE]}, {}),
    ("where", {"X": CUBE, "Y": CUBE, "Condition": MASK}, {}),
    ("matmul", {"X": CUBE, "Y": (4, 2, 8)}, {"transpose_Y": True}),
    ("matmul_v2", {"X": CUBE, "Y": (8, 10)}, {}),
    ("matmul_v2", {"X": CUBE, "Y": (6, 10)}, {"trans_x": True}),
    ("bmm", {"X": CUBE, "Y": (4, 8, 2)}, {}),
    ("mul", {"X": CUBE, "Y": (8, 10)}, {"x_num_col_dims": 2}),
    ("lookup_table_v2", {"Ids": IDS, "W": (4, 8)}, {}),
    *((f"reduce_{how}", {"X": CUBE}, {"dim": [1], "keep_dim": how < "min"}) for how in ("sum", "mean", "max", "min")),
    ("reduce_sum", {"X": CUBE}, {"dim": [0], "reduce_all": True}),
    ("p_norm", {"X": CUBE}, {"axis": 1}),
    ("logsumexp", {"X": CUBE}, {"axis": [-1]}),
    *((op, {"X": CUBE}, {"axis": axis}) for op in ("softmax", "log_softmax", "cumsum") for axis in (1, -1)),
    ("softmax_with_cross_entropy", {"Logits": CUBE, "Label": LABELS}, {"axis": -1}),
    ("layer_norm", {"X": CUBE, "Scale": ROW, "Bias": ROW}, {"begin_norm_axis": 2}),
    ("layer_norm", {"X": CUBE}, {"begin_norm_axis": 1}),
    *((op, {"X": CUBE}, {"axis": [2, 0, 1]}) for op in ("transpose", "transpose2")),
    *((op, {"X": CUBE}, {"shape": [0, 0, -1, 2]}) for op in ("reshape", "reshape2")),
    ("reshape2", {"X": CUBE}, {"shape": [0, 0, -1, 4]}),
    ("reshape2", {"X": CUBE}, {"shape": [0, -1]}),
    ("flatten_contiguous_range", {"X": CUBE}, {"start_axis": 0, "stop_axis": 1}),
    ("squeeze2", {"X": (4, 1, 8)}, {"axes": [1]}),
    ("unsqueeze2", {"X": CUBE}, {"axes": [1]}),
    ("slice", {"Input": CUBE}, {"axes": [1], "starts": [0], "ends": [2]}),
    ("slice", {"Input": CUBE}, {"axes": [1], "starts": [1], "ends": [2], "decrease_axis": [1]}),
    ("strided_slice", {"Input": CUBE}, {"axes": [1], "starts": [0], "ends": [6], "strides": [2], "infer_flags": [1]}),
    ("concat", {"X": [CUBE, CUBE]}, {"axis": 1}),
    ("expand_v2", {"X": (4, 1, 8)}, {"shape": [-1, 3, -1]}),
    ("tile", {"X": CUBE}, {"repeat_times": [1, 2, 1]}),
    ("stack", {"X": [CUBE, CUBE]}, {"axis": 1}),
]
#: As PIR and traces have them, with the attributes in the order of the op's arguments.
PHI = [
    *((op, [CUBE, ROW], {}) for op in ("add", "divide", "maximum", "minimum", "multiply", "subtract")),
    ("add_n", [[CUBE, CUBE]], {}),
    ("matmul", [CUBE, (10, 8)], {"transpose_x": False, "transpose_y": True}),
    *((op, [CUBE, (8, 10), (10,)], {}) for op in ("linear", "linear_v2")),
    ("embedding", [IDS, (4, 8)], {"padding_idx": -1, "sparse": False}),
    ("c_embedding", [(4, 8), IDS], {"start_index": 0, "vocab_size": 4}),
    ("sum", [CUBE], {"axis": [1], "dtype": None, "keepdim": False}),
    *((op, [CUBE], {"axis": [-1], "keepdim": True}) for op in ("mean", "max", "min")),
    ("mean_all", [CUBE], {}),
    (
        "cross_entropy_with_softmax",
        [CUBE, LABELS],
        {"soft": False, "use": True, "stable": True, "ignore": -100, "axis": -1},
    ),
    ("flatten", [CUBE], {"start_axis": 1, "stop_axis": 2}),
    ("split", [CUBE], {"sections": [1, -1], "axis": 1}),
    ("split_with_num", [CUBE], {"num": 3, "axis": 1}),
    ("expand", [(4, 1, 8)], {"shape": [-1, 3, -1]}),
    ("repeat_interleave", [CUBE], {"repeats": 2, "axis": 1}),
    ("squeeze", [(4, 1, 8)], {"axis": [1]}),
    ("unsqueeze", [CUBE], {"axis": [-1]}),
    ("unbind", [CUBE], {"axis": 1}),
    ("unstack", [CUBE], {"axis": 1, "num": 6}),
    ("swiglu", [CUBE, CUBE], {}),
    ("fused_dropout_add", [CUBE, CUBE, None], {"p": 0.0, "is_test": True, "mode": "upscale_in_train"}),
    ("fused_gemm_epilogue", [CUBE, (8, 10), (10,)], {}),
    ("fused_softmax_mask", [CUBE, (1, 6, 8)], {}),
    ("fused_softmax_mask_upper_triangle", [(2, 4, 4)], {}),
    *((op, [CUBE, ROW], {"epsilon": 1e-5}) for op in ("fused_rms_norm_ext", "fast_rms_norm")),
    ("fast_ln", [CUBE, ROW, ROW], {"epsilon": 1e-5}),
    *(
        (
            op,
            [CUBE, None, CUBE, ROW, None],
            {"epsilon": 1e-5, "begin_norm_axis": 2, "quant_scale": 0, "residual_alpha": 1},
        )
        for op in ("rms_norm", "fused_rms_norm_quant", "fused_bias_residual_layernorm")
    ),
    ("flash_attn", [HEADS, HEADS, HEADS, None, None], ATTENTION),
    ("flashmask_attention", [HEADS, HEADS, HEADS, ("int64", (1, 1, 4, 1)), None], ATTENTION),
    (
        "memory_efficient_attention",
        [HEADS, HEADS, HEADS, None],
        {"causal": True, "dropout_p": 0, "scale": 1, "is_test": True},
    ),
    ("fused_rotary_position_embedding", [HEADS, *[None] * 5], {}),
]


def _operands(shapes):
    """Each with the slot that it is in."""
    random = np.random.default_rng(0)
    for slot, given in shapes.items():
        for shape in [] if given is None else given if isinstance(given, list) else [given]:
            dtype, shape = shape if isinstance(shape[0], str) else ("float32", shape)
            values = random.uniform(0.5, 1.5, shape) if dtype == "float32" else random.integers(4, size=shape)
            yield slot, values.astype(dtype)


def _check(op_type, shapes, attrs, kernel):
    slots, operands = zip(*_operands(shapes))
    is_cut = spec_of(op_type).dimensions == "pieces" or op_type.endswith(("unbind", "unstack"))
    check_rule(op_type, slots, operands, attrs, lambda *given: kernel(slots, *given), rearranged=1 if is_cut else None)


@pytest.mark.paddle
@pytest.mark.parametrize(("op_type", "shapes", "attrs"), DESC, ids=[row[0] for row in DESC])
def test_an_op_of_a_static_program(op_type, shapes, attrs):
    import paddle

    def kernel(slots, operands, attrs, rank):
        with paddle.base.framework._dygraph_guard(None):
            block, inputs = paddle.static.Program().global_block(), {}
            for at, (slot, values) in enumerate(zip(slots, operands)):
                inputs.setdefault(slot, []).append(
                    block.create_var(name=f"x{at}", shape=values.shape, dtype=values.dtype)
                )
            names = [
                output.name for output in paddle.base.framework.OpProtoHolder.instance().get_op_proto(op_type).outputs
            ]
            outputs = {name: block.create_var(name=name) for name in names}
            block.append_op(type=op_type, inputs=inputs, outputs=outputs, attrs=dict(attrs))
            feed = {f"x{at}": values for at, values in enumerate(operands)}
            return paddle.static.Executor(paddle.CPUPlace()).run(block.program, feed, names[:1])[0]

    _check(op_type, shapes, attrs, kernel)


@pytest.mark.paddle
@pytest.mark.parametrize(("name", "shapes", "attrs"), PHI, ids=[row[0] for row in PHI])
def test_an_op_of_pir_or_of_a_trace(name, shapes, attrs):
    import paddle

    from progdiff.worker.gpu.kernels import KERNELS, layers

    # Paddle 2 lacks these, or has them only for GPUs.
    stand_ins = KERNELS | {
        "fused_rms_norm_quant": layers.residual_rms_norm,
        "linear_v2": paddle.nn.functional.linear,
        "swiglu": lambda x, y: paddle.nn.functional.silu(x) * y,
    }

    def kernel(slots, operands, attrs, rank):
        given = [
            [paddle.to_tensor(own) for slot, own in zip(slots, operands) if slot == str(at)]
            for at in range(len(shapes))
        ]
        given = [own if isinstance(shape, list) else next(iter(own), None) for own, shape in zip(given, shapes)]
        if name == "c_embedding":
            attrs = attrs | {"start_index": (rank or 0) * (4 - len(operands[0]))}
        with paddle.base.dygraph.guard(paddle.CPUPlace()):
            result = (
                stand_ins[name](*given, **attrs)
                if name in stand_ins
                else getattr(paddle._C_ops, name)(*given, *attrs.values())
            )
        return paddle.utils.flatten(result)[0].numpy()

    _check(f"pd_op.{name}", {str(at): shape for at, shape in enumerate(shapes)}, attrs, kernel)


def test_no_op_has_a_rule_without_a_row():
    tested = {spec_of(row[0]).name for row in DESC} | {spec_of(f"pd_op.{row[0]}").name for row in PHI}
    assert {name for name, traits in _TABLE.items() if traits.get("dimensions")} - tested == set()
