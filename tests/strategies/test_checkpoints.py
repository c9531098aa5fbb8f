from progdiff.ir.program import Block, Op, Program, Var
from progdiff.strategies.checkpoints import choose_checkpoints


def forward(*lines):
    """Each line is `output type input...`. Names that start with w are weights."""
    ops = [Op(kind, {"X": tuple(inputs)}, {"Out": (output,)}, {}) for output, kind, *inputs in map(str.split, lines)]
    weights = {name: Var(name, "float32", (1,), True) for op in ops for name in op.input_names if name[0] == "w"}
    return Program([Block(0, -1, weights, ops)], "text")


def test_the_tensors_between_residual_layers_are_chosen_though_a_mask_spans_them():
    layers = [
        line
        for at in range(3)
        for line in (
            f"a{at} matmul h{at} w{at}",
            f"b{at} add a{at} mask",
            f"c{at} add b{at} h{at}",
            f"h{at + 1} norm c{at}",
        )
    ]
    program = forward("mask scale padding", "h0 lookup ids we", *layers, "out matmul h3 wo", "loss mean out")
    assert choose_checkpoints(program, "loss") == ["h0", "h1", "h2", "h3"]


def test_a_model_with_nothing_repeated_is_cut_evenly():
    assert choose_checkpoints(forward("a conv x w", "b relu a", "c pool b", "d norm c", "loss mean d"), "loss") == [
        "b",
        "d",
    ]


def test_a_single_op_has_no_checkpoint():
    assert choose_checkpoints(forward("loss mul x w"), "loss") == []
