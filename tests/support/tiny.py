"""Programs of a few lines, for tests that need no Paddle.

One op on each line, as `out = type(x, Slot=y) attribute=value`; an indented line is in the block of the op before it.
Names that start with `w` or `b` are parameters, and those with `s_` other state. `backward loss` adds the gradient ops
as Paddle would, and `update w b` adds SGD. `{rank}` is the rank.
"""

import ast
import re

from progdiff.ir.job import Job
from progdiff.ir.program import BACKWARD, FORWARD, LOSS, OPTIMIZE, Block, Op, Program, Var

_OP = re.compile(r"(?:([FBO]) )?(?:(.+?) = )?([\w.]+)\((.*?)\)(.*)")
_ROLES = {"F": FORWARD, "B": BACKWARD, "O": OPTIMIZE}
#: The ops whose gradient is no gradient op.
_MIRRORS = {
    "c_identity": "c_allreduce_sum",
    "mp_allreduce_sum": "c_identity",
    "c_allgather": "c_reducescatter",
    "c_reducescatter": "c_allgather",
    "alltoall": "alltoall",
    "c_allreduce_sum": "c_allreduce_sum",
    "c_split": "c_concat",
    "c_concat": "c_split",
    "scale": "scale",
}


def _slots(text, usual):
    slots = {}
    for slot, item in zip(usual, filter(None, text.split(", "))):
        named, _, names = item.rpartition("=")
        slots[named or slot] = tuple(names.split())
    return slots


def _gradient_lines(forward, loss):
    ops = [Op("fill_constant", {}, {"Out": (f"{loss}@GRAD",)}, {"value": 1.0}, BACKWARD | LOSS)]
    learned, written = set(), {loss}
    for op in forward:
        if any(name in learned or name[0] in "wb" for name in op.input_names):
            learned.update(op.output_names)
    for op in reversed(forward):
        if not written.intersection(op.output_names):
            continue
        given, sums = (f"{op.output_names[0]}@GRAD",), []
        targets = {slot: names[0] for slot, names in op.inputs.items() if names[0] in learned or names[0][0] in "wb"}
        outputs = {}
        for slot, name in targets.items():
            gradient = f"{name}@GRAD"
            outputs[f"{slot}@GRAD"] = (f"{gradient}@RENAME" if name in written else gradient,)
            if name in written:
                sums.append(Op("sum", {"X": (gradient, f"{gradient}@RENAME")}, {"Out": (gradient,)}, {}, BACKWARD))
            written.add(name)
        if outputs and op.type in _MIRRORS:
            attrs = {name: value for name, value in op.attrs.items() if name != "bias"}
            ops.append(Op(_MIRRORS[op.type], {"X": given}, {"Out": outputs["X@GRAD"]}, attrs, BACKWARD))
        elif outputs:
            ops.append(Op(f"{op.type}_grad", op.inputs | {"Out@GRAD": given}, outputs, op.attrs, BACKWARD))
        ops += sums
    return ops


def _ops_of(text, earlier):
    word, *names = text.split()
    if word == "backward":
        ops = _gradient_lines(earlier, names[0])
        ops[0].attrs["value"] = float(names[1]) if names[1:] else 1.0
        return ops
    if word == "update":
        slots = [{"Param": (name,), "Grad": (f"{name}@GRAD",), "LearningRate": ("s_rate",)} for name in names]
        return [Op("sgd", inputs, {"ParamOut": inputs["Param"]}, {}, OPTIMIZE) for inputs in slots]
    role, outputs, op_type, inputs, attrs = _OP.fullmatch(text).groups()
    attrs = {name: ast.literal_eval(value) for name, value in (item.split("=") for item in attrs.split())}
    role = _ROLES[role] if role else earlier[-1].role & ~LOSS if earlier else FORWARD
    return [Op(op_type, _slots(inputs, "XYZ"), _slots(outputs or "", ["Out", "Mask", "More"]), attrs, role)]


def program(text, name="main", rank=0, shapes=None):
    blocks, ops = [Block(0, -1)], []
    lines = [line for line in text.replace("{rank}", str(rank)).splitlines() if line.strip()]
    margin = min((len(line) - len(line.lstrip()) for line in lines), default=0)
    for line in lines:
        is_inner = line[margin] == " "
        if is_inner and not blocks[0].ops[-1].sub_blocks:
            blocks[0].ops[-1].sub_blocks = (len(blocks),)
            blocks.append(Block(len(blocks), 0))
        block = blocks[-1 if is_inner else 0]
        for op in _ops_of(line.strip(), ops):
            op.block, op.index = block.index, len(block.ops)
            block.ops.append(op)
            ops.append(op)
    for used in dict.fromkeys(used for op in ops for used in (*op.input_names, *op.output_names)):
        stem = used.partition("@")[0]
        is_number = re.match("loss|s_rate|s_k|s_step|one_", stem)
        shape = (shapes or {}).get(stem) or ((1,) if is_number else (8,) if stem[0] == "b" else (8, 8))
        is_parameter = used == stem and used[0] in "wb"
        is_state = is_parameter or used.startswith("s_") or used.endswith("@SNAPSHOT")
        blocks[0].vars[used] = Var(used, "float32", shape, is_state, is_parameter)
    return Program(blocks, "text", name, rank, legacy=False)


def _startup(main, rings, split, start):
    lines = []
    for ring, groups in rings.items():
        members = next(group for group in groups if main.rank in group)
        others = str([f"host:{rank}" for rank in members if rank != main.rank]).replace(" ", "")
        place = members.index(main.rank)
        lines.append(f"id{ring} = c_gen_nccl_id() rank={place} endpoint='host:{main.rank}' other_endpoints={others}")
        lines.append(f"c_comm_init(id{ring}) ring_id={ring} rank={place} nranks={len(members)}")
    for var in main.blocks[0].vars.values():
        if var.parameter:
            lines.append(f"{var.name} = uniform_random() seed=0")
            whole_on = [ring for ring in rings if var.name not in split.get(ring, "").split()]
            lines += [f"{var.name} = c_broadcast({var.name}) ring_id={ring} root=0" for ring in whole_on]
        elif var.persistable:
            lines.append(f"{var.name} = fill_constant() value={start.get(var.name, 0.0)}")
    return "\n".join(lines)


def job(*texts, rings=None, split=None, start=None, shapes=None, edit_startup=lambda text: text, **fields):
    """One text for all ranks, or one for each. `rings` has the groups of each ring, and `split` what it splits."""
    rings, programs = rings or {0: [[0, 1]]}, []
    for rank in sorted({rank for groups in rings.values() for group in groups for rank in group}):
        main = program(texts[rank % len(texts)], rank=rank, shapes=shapes)
        startup = edit_startup(_startup(main, rings, split or {}, {"s_rate": 0.1} | (start or {})))
        programs += [main, program(startup, "startup", rank, shapes)]
    return Job(programs, "tiny", **fields)


def edited(text, old, new):
    assert old in text
    return text.replace(old, new)
