"""Changed copies of real programs."""

import re
from dataclasses import replace

from progdiff.ir.flow import flow_of
from progdiff.ir.kinds import COMMUNICATION, CONTROL, MARKERS, SETUP, Kind
from progdiff.ir.program import Op


def copy_op(op, **changes):
    fields = {"inputs": dict(op.inputs), "outputs": dict(op.outputs), "attrs": dict(op.attrs)}
    return replace(op, **(fields | changes))


def copy_program(program):
    blocks = [
        replace(
            block, vars={name: replace(var) for name, var in block.vars.items()}, ops=[copy_op(op) for op in block.ops]
        )
        for block in program.blocks
    ]
    return replace(program, blocks=blocks, cache={})


def copy_job(job):
    return replace(job, programs=[copy_program(program) for program in job.programs])


def settle(program):
    """Call after editing: it renumbers the ops and forgets what was derived."""
    program.cache.clear()
    for block in program.blocks:
        for index, op in enumerate(block.ops):
            op.block, op.index = block.index, index
            op.__post_init__()


def new_op(op_type, inputs, outputs, role, **attrs):
    return Op(op_type, inputs, outputs, attrs, role)


def rename(program, names):
    for block in program.blocks:
        block.vars = {
            names.get(name, name): replace(var, name=names.get(name, name)) for name, var in block.vars.items()
        }
        for op in block.ops:
            op.inputs, op.outputs = (
                {slot: tuple(names.get(name, name) for name in found) for slot, found in slots.items()}
                for slots in (op.inputs, op.outputs)
            )
    settle(program)


def renumbered(program, rng):
    """A copy in which the temporaries have traded numbers, so that equal names mislead."""
    flow, changed = flow_of(program), copy_program(program)
    stems = {}
    for name in flow.writers:
        found = re.match(r"(%|.*?_)(\d+)(?=\.tmp_|$|@|\.cast|\.subprog)", name)
        derives_from_state = any(
            name.startswith(f"{state}{mark}")
            for mark in "@."
            for state in (name.partition("@")[0].partition(".cast")[0],)
            if state in flow.persistent
        )
        if found and name not in flow.persistent and not derives_from_state and "@BroadCast" not in name:
            stems.setdefault(found[1], {}).setdefault(found[2], []).append(name)
    names = {}
    for prefix, by_number in stems.items():
        for old, new in zip(by_number, rng.sample(list(by_number), len(by_number))):
            names |= {
                name: f"{prefix}{new}0{name[len(prefix + old) :]}"
                if prefix + new + name[len(prefix + old) :] in flow.persistent
                else prefix + new + name[len(prefix + old) :]
                for name in by_number[old]
            }
    rename(changed, names)
    return changed


def anonymised(program, rng):
    """A copy in which no temporary's name says anything."""
    flow, changed = flow_of(program), copy_program(program)
    temporaries = [name for name in flow.writers if name not in flow.persistent and "@BroadCast" not in name]
    rename(
        changed,
        {
            name: f"v{number}"
            for name, number in zip(temporaries, rng.sample(range(len(temporaries)), len(temporaries)))
        },
    )
    return changed


def reordered(program, rng):
    """A copy with independent neighbours swapped, which changes nothing that it computes."""
    changed, aliased = copy_program(program), flow_of(program).buffer_of
    fixed = COMMUNICATION | CONTROL | MARKERS | SETUP | {Kind.COALESCE, Kind.FEED}
    for block in changed.blocks:
        ops = block.ops
        for _ in range(2 * len(ops) if len(ops) > 1 else 0):
            at = rng.randrange(len(ops) - 1)
            first, second = ops[at : at + 2]
            reads, writes = (
                [{aliased.get(name, name) for name in getattr(op, side)} for op in (first, second)]
                for side in ("input_names", "output_names")
            )
            if (
                not {first.kind, second.kind} & fixed
                and not (first.spec.is_random and second.spec.is_random)
                and not writes[0] & (reads[1] | writes[1])
                and not writes[1] & reads[0]
            ):
                ops[at : at + 2] = second, first
    settle(changed)
    return changed
