"""A user's own models, some of them with a fault that a pass of theirs puts in."""

import os
import signal

import paddle
from paddle.distributed import fleet


def plain():
    x, y = paddle.static.data("x", [None, 8]), paddle.static.data("y", [None, 1])
    hidden = paddle.tanh(paddle.nn.Linear(8, 8)(x))
    return {"loss": paddle.nn.functional.mse_loss(paddle.nn.Linear(8, 1)(hidden), y), "checkpoints": [hidden]}


def _edited(edit):
    def after_minimize(main, startup):
        block = main.global_block()
        edit(block, [op.idx for op in block.ops if op.type == "c_allreduce_sum"])

    return plain() | {"after_minimize": after_minimize}


def _copy_op(block, op, at):
    inputs, outputs = (
        {slot: op.input(slot) for slot in op.input_names},
        {slot: [block.var(name) for name in op.output(slot)] for slot in op.output_names},
    )
    block._insert_op(at, type=op.type, inputs=inputs, outputs=outputs, attrs=op.all_attrs())


def all_reduce_missing():
    return _edited(lambda block, all_reduces: block._remove_op(all_reduces[0]))


def all_reduce_on_one_rank_only():
    def edit(block, all_reduces):
        if fleet.worker_index() == 0:
            _copy_op(block, block.ops[all_reduces[-1]], all_reduces[-1])

    return _edited(edit)


def all_reduce_too_early():
    def edit(block, all_reduces):
        gradient = block.var(block.ops[all_reduces[0]].input("X")[0])
        part, role = block.create_var(shape=gradient.shape, dtype=gradient.dtype), {"op_role": 1}
        block._insert_op(
            all_reduces[0] + 1, type="sum", inputs={"X": [gradient, part]}, outputs={"Out": gradient}, attrs=role
        )
        block._insert_op(all_reduces[0], type="assign", inputs={"X": gradient}, outputs={"Out": part}, attrs=role)

    return _edited(edit)


def all_reduce_twice():
    return _edited(lambda block, all_reduces: _copy_op(block, block.ops[all_reduces[0]], all_reduces[0]))


def _third_batch(action):
    calls = []

    def batch(rng, samples):
        calls.append(samples)
        if len(calls) == 3 and fleet.worker_index() == 1:
            action()
        return {"x": rng.random((samples, 8), "float32"), "y": rng.random((samples, 1), "float32")}

    return plain() | {"batch": batch}


def crashes():
    return _third_batch(lambda: int("the data is bad"))


def is_killed():
    return _third_batch(lambda: os.kill(os.getpid(), signal.SIGKILL))
