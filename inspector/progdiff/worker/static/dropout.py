"""Gives each dropout the same mask in a variant and in its reference."""

import zlib
from typing import Any

import numpy as np

from progdiff.ir import operands
from progdiff.ir.flow import flow_of
from progdiff.ir.kinds import Kind
from progdiff.ir.lineage import lineage_of
from progdiff.ir.program import Op, Program
from progdiff.worker.static.rewriting import Feed, Rewrite, declare, op_desc

_INT32 = 2


class PinDropout(Rewrite):
    """A dropout is known by its mask's name, and its seed is fed.

    A recomputed dropout gets its original's mask only if the program gave them one seed, so a lost seed still shows.
    """

    def __init__(self, program: Program) -> None:
        flow, original = flow_of(program), lineage_of(program).original
        self._seed_of: dict[Op, str] = {}
        for position in flow.of_kind(Kind.DROPOUT):
            op, first = flow.ops[position], flow.ops[original.get(position, position)]
            shared = operands.dropout_seed(op) or (op.attrs.get("seed") if operands.has_fixed_seed(op) else None)
            is_repeatable = shared is not None and shared in (operands.dropout_seed(first), first.attrs.get("seed"))
            if operands.draws_random_numbers(op) and operands.result(op, "mask") and (op is first or is_repeatable):
                self._seed_of[op] = f"{operands.result(first, 'mask')[0]}@SEED"
        self.has_dropout = bool(self._seed_of)

    def begin(self, desc: Any) -> None:
        for name in set(self._seed_of.values()):
            declare(desc.blocks[0], name, _INT32, [1])

    def op(self, op: Op, descs: list[Any], block: Any) -> list[Any]:
        if op in self._seed_of:
            others = [slot for slot in descs[0].inputs if slot.parameter != "Seed"]
            seed = op_desc("", {"Seed": [self._seed_of[op]]}, {}).inputs
            del descs[0].inputs[:]
            descs[0].inputs.extend([*others, *seed])
        return descs

    def seeds(self, batch: str) -> Feed:
        return {name: np.array([seed_for(f"{name} {batch}")], "int32") for name in self._seed_of.values()}


class NoDropout(PinDropout):
    """For split layers, whose masks have other shapes than the whole layer's."""

    def op(self, op: Op, descs: list[Any], block: Any) -> list[Any]:
        for attr in descs[0].attrs:
            if attr.name == "dropout_prob":
                attr.f = 0
        return descs


def seed_for(text: str) -> int:
    return zlib.crc32(text.encode()) >> 1 or 1
