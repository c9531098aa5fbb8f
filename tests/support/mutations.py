"""Edits of a generated job. Most are faults and some do no harm; only the oracle says which."""

from dataclasses import replace

from progdiff.ir.kinds import COLLECTIVES, REDUCTIONS, Kind
from progdiff.ir.program import Block, Op, Var


def _op(like, op_type, given, result, **attrs):
    return Op(op_type, {"X": tuple(given)} if given else {}, {"Out": (result,)}, attrs, like.role, like.block)


def _before_update(make):
    return lambda op: [*make(op, op.inputs["Grad"][0]), op]


def _on_result(make):
    return lambda op: [op, *make(op, op.output_names[0])]


def _under(condition):
    """The ops that compute the condition, the branch, and None before the op that is in it."""
    return lambda op: [*condition(op), Op("conditional_block", {"Cond": ("one_own",)}, {}, {}, op.role), None, op]


def _is_update(op):
    return op.kind is Kind.UPDATE


def _is_collective(op):
    return op.kind in COLLECTIVES


def _is_sum(op):
    return op.kind in REDUCTIONS and op.type.endswith("_sum")


def _reduces_in_place(op):
    return op.kind is Kind.ALL_REDUCE and op.input_names == op.output_names


def _noise(seed):
    def add(op, gradient):
        noise = f"{gradient.partition('@')[0]}@NOISE"
        return [_op(op, "gaussian_random", [], noise, seed=seed), _op(op, "sum", [gradient, noise], gradient)]

    return add


def _with_attrs(**changes):
    return lambda op: [replace(op, attrs=op.attrs | {name: change(op.attrs[name]) for name, change in changes.items()})]


#: Each with the ops that it applies to, and what takes such an op's place.
MUTATIONS = {
    "a collective dropped": (_is_collective, lambda op: [_op(op, "assign", op.input_names, op.output_names[0])]),
    "a sum repeated": (_is_sum, _on_result(lambda op, name: [_op(op, "c_allreduce_sum", [name], name, **op.attrs)])),
    "the other ring": (_is_collective, _with_attrs(ring_id=lambda ring: 1 - ring)),
    "a maximum": (_is_sum, lambda op: [replace(op, type=op.type.replace("mp_", "c_").replace("_sum", "_max"))]),
    "an average": (_reduces_in_place, lambda op: [replace(op, type="c_allreduce_avg")]),
    "another root": (lambda op: "root" in op.attrs, _with_attrs(root=lambda root: int(not root))),
    "a factor changed": (
        lambda op: op.type == "scale" and op.phase != "forward" and "decay" not in op.output_names[0],
        _with_attrs(scale=lambda scale: scale * 2),
    ),
    "the seed changed": (
        lambda op: op.type == "fill_constant",
        _with_attrs(value=lambda value: value * 2 + 0.1 * (not value)),
    ),
    "a factor put in": (
        lambda op: op.type.endswith("_grad"),
        _on_result(lambda op, name: [_op(op, "scale", [name], name, scale=0.7)]),
    ),
    "a summand dropped": (
        lambda op: op.type == "sum" and "decay" not in op.input_names[-1],
        lambda op: [_op(op, "assign", op.input_names[:1], op.output_names[0])],
    ),
    "a summand repeated": (
        lambda op: op.type == "sum",
        lambda op: [_op(op, "sum", [*op.input_names, op.input_names[-1]], op.output_names[0])],
    ),
    "added to itself": (_is_update, _before_update(lambda op, g: [_op(op, "sum", [g, g], g)])),
    "own noise": (_is_update, _before_update(_noise(0))),
    "noise before the sum": (_reduces_in_place, lambda op: [*_noise(0)(op, op.input_names[0]), op]),
    "dropout": (_is_update, _before_update(lambda op, g: [_op(op, "dropout", [g], g, dropout_prob=0.5)])),
    "own loss added": (_is_update, _before_update(lambda op, g: [_op(op, "sum", [g, "loss"], g)])),
    "own loss as a factor": (
        _is_update,
        _before_update(lambda op, g: [Op("elementwise_mul", {"X": (g,), "Y": ("loss",)}, {"Out": (g,)}, {}, op.role)]),
    ),
    "clipped before the sum": (
        _reduces_in_place,
        lambda op: [_op(op, "clip", op.input_names, op.input_names[0], min=-0.01, max=0.01), op],
    ),
    "an update dropped": (_is_update, lambda op: []),
    "an update repeated": (_is_update, lambda op: [op, replace(op)]),
    "drawn anew": (_is_update, _on_result(lambda op, name: [_op(op, "gaussian_random", [], name, seed=0)])),
    "a reset dropped": (lambda op: op.type == "fill_constant" and op.block, lambda op: []),
    "another activation read": (
        lambda op: op.type in ("tanh_grad", "matmul_v2_grad", "square_grad", "elementwise_mul_grad"),
        lambda op: [replace(op, inputs=op.inputs | {"X": ("y",)})],
    ),
    "operands swapped": (
        lambda op: op.type == "elementwise_mul_grad",
        lambda op: [replace(op, inputs=op.inputs | {"X": op.inputs["Y"], "Y": op.inputs["X"]})],
    ),
    "reversed": (_is_update, _before_update(lambda op, g: [_op(op, "flip", [g], g, axis=[0])])),
    "negated": (_is_update, _before_update(lambda op, g: [_op(op, "scale", [g], g, scale=-1.0)])),
    "rounded": (_is_update, _before_update(lambda op, g: [_op(op, "round", [g], g)])),
    "summed on some steps": (
        lambda op: _reduces_in_place(op) and not op.block and op.phase == "optimize",
        _under(lambda op: [_op(op, "equal", ["s_step", "s_k"], "one_own")]),
    ),
    "updated by its own data": (
        lambda op: _is_update(op) and not op.block,
        _under(lambda op: [_op(op, "greater_than", ["one_sign", "s_zero"], "one_own")]),
    ),
}


def _key(op):
    return op.type, tuple(op.input_names), tuple(op.output_names)


def mutate(job, name, random):
    """Makes the same edit on every rank that has the op. False if the job has no place for it."""
    if name == "no broadcast at the start":
        return _drop_broadcast(job, random)
    if name == "another model on one rank":
        return _change_activation(job, random)
    applies, change = MUTATIONS[name]
    places = [op for op in job.programs[0].live_ops() if applies(op)]
    key = _key(random.choice(places)) if places else None
    for main in job.named("main").values():
        for block in list(main.blocks):
            if (at := next((at for at, op in enumerate(block.ops) if _key(op) == key), None)) is not None:
                _put(main, block, at, change(block.ops[at]))
    return bool(places)


def _put(main, block, at, ops):
    if None in ops:
        *ops, _, inner = ops
        ops[-1].sub_blocks = (len(main.blocks),)
        main.blocks.append(Block(len(main.blocks), 0, ops=[inner]))
    block.ops[at : at + 1] = ops
    for each in main.blocks:
        for index, op in enumerate(each.ops):
            op.block, op.index = each.index, index
            for name in (*op.input_names, *op.output_names):
                main.blocks[0].vars.setdefault(name, Var(name, "float32"))


def _change_activation(job, random):
    ops = job.program("main", job.ranks[-1]).blocks[0].ops
    given = random.choice([op for op in ops if op.type == "tanh"]).inputs["X"]
    for at, op in enumerate(ops):
        if op.type.startswith("tanh") and op.inputs["X"] == given:
            ops[at] = replace(op, type=op.type.replace("tanh", "sin"))
    return True


def _drop_broadcast(job, random):
    chosen = random.choice([op for op in job.programs[1].live_ops() if op.kind is Kind.BROADCAST])
    for startup in job.named("startup").values():
        ops = startup.blocks[0].ops
        ops[:] = [op for op in ops if (_key(op), op.attrs) != (_key(chosen), chosen.attrs)]
    return True


NAMES = [*MUTATIONS, "no broadcast at the start", "another model on one rank"]
