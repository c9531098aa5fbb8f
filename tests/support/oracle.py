"""Runs tiny.py's programs on numbers: on simulated ranks, and whole in one process. It knows nothing of placements."""

import numpy as np

from progdiff.ir.program import OPTIMIZE
from tests.support.kernels import KERNELS

_COMBINE = {"sum": np.sum, "avg": np.mean, "max": np.max}


class Hang(Exception):
    """The ranks of a ring do not come to the same collective."""


def _collective(op, parts, place):
    """What the rank at this place of the ring gets."""
    kind, _, how = op.type.removeprefix("c_").removeprefix("mp_").partition("_")
    axis = op.attrs.get("axis", -1)
    if kind == "allreduce" or (kind == "reduce" and place == op.attrs["root_id"]):
        return _COMBINE[how](parts, axis=0)
    return {
        "reduce": lambda: parts[place],
        "identity": lambda: parts[place],
        "broadcast": lambda: parts[op.attrs["root"]],
        "allgather": lambda: np.concatenate(parts),
        "concat": lambda: np.concatenate(parts, axis),
        "split": lambda: np.split(parts[place], len(parts), axis)[place],
        "reducescatter": lambda: np.split(np.sum(parts, axis=0), len(parts))[place],
    }[kind]()


class Process:
    def __init__(self, seed, shapes):
        self.values, self.shapes, self._random = {}, dict(shapes), np.random.default_rng(seed)

    def set(self, name, value):
        self.values[name], self.shapes[name] = value, value.shape

    def _compute(self, op):
        given = [self.values[name] for name in op.input_names]
        shape = self.shapes.get(op.output_names[0].partition("@")[0], (1,))
        if op.type == "fill_constant":
            return [np.full(shape, op.attrs["value"])]
        if op.type in ("uniform_random", "gaussian_random"):
            random = np.random.default_rng(op.attrs["seed"]) if op.attrs["seed"] else self._random
            return [random.uniform(-0.7, 0.7, shape)]
        if op.type == "dropout":
            return [given[0] * 2 * (self._random.random(given[0].shape) < 0.5)]
        if not op.type.endswith("_grad"):
            return [KERNELS[op.type](*given, **op.attrs)[0]]
        result, backward = KERNELS[op.type.removesuffix("_grad")](*given[:-1], **op.attrs)
        if result.shape != given[-1].shape:
            raise ValueError(f"{op.type} is given a gradient of another shape")
        by_slot = dict(zip(op.inputs, backward(given[-1])))
        return [by_slot[slot.removesuffix("@GRAD")] for slot in op.outputs]

    def run(self, program, ops):
        """Yields each collective, and is sent its result."""
        for op in ops:
            if op.sub_blocks:
                if self.values[op.input_names[0]].all():
                    yield from self.run(program, program.blocks[op.sub_blocks[0]].ops)
            elif "ring_id" in op.attrs and op.output_names:
                self.set(op.output_names[0], (yield op, self.values[op.input_names[0]]))
            elif op.type not in ("c_gen_nccl_id", "c_comm_init"):
                for name, value in zip(op.output_names, self._compute(op)):
                    self.set(name, value)


def run_on_ranks(processes, programs, rings):
    runs = [process.run(program, program.blocks[0].ops) for process, program in zip(processes, programs)]
    waits = [next(run, None) for run in runs]
    while any(waits):
        members = next(
            (
                group
                for ring, groups in rings.items()
                for group in groups
                if all(waits[rank] and waits[rank][0].attrs["ring_id"] == ring for rank in group)
                and len({(waits[rank][0].type, waits[rank][1].shape) for rank in group}) == 1
            ),
            None,
        )
        if members is None:
            raise Hang
        parts = [waits[rank][1] for rank in members]
        for place, rank in enumerate(members):
            try:
                waits[rank] = runs[rank].send(_collective(waits[rank][0], parts, place))
            except StopIteration:
                waits[rank] = None


def run_alone(process, program, batches):
    """One step: the batches in turn, and then the optimizer on the mean of their gradients."""
    ops, gradients = program.blocks[0].ops, {}
    parameters = [name for name, var in program.blocks[0].vars.items() if var.parameter]
    for batch in batches:
        process.values |= batch
        assert not list(process.run(program, [op for op in ops if op.role != OPTIMIZE]))
        for name in parameters:
            gradients[f"{name}@GRAD"] = gradients.get(f"{name}@GRAD", 0) + process.values[f"{name}@GRAD"] / len(batches)
    process.values |= gradients
    assert not list(process.run(program, [op for op in ops if op.role == OPTIMIZE]))
