"""AMP: ops run in half precision, and the loss is scaled so that small gradients survive."""

from collections.abc import Iterator
from typing import Any

from progdiff.ir.flow import flow_of
from progdiff.ir.gradients import gradients_of
from progdiff.ir.kinds import MARKERS, Kind
from progdiff.ir.names import (
    Origin,
    has_origin,
)
from progdiff.ir.program import HALF_DTYPES, Op, Program
from progdiff.ir.schedule import initial_values
from progdiff.strategies.base import Claim, Strategy
from progdiff.strategies.fp16_allreduce import round_trips


def _half_casts(program: Program) -> list[int]:
    flow, excluded = flow_of(program), round_trips(program)
    return [
        position
        for position in flow.of_kind(Kind.CAST)
        if position not in excluded
        and any(
            flow.var(flow.name[value]).dtype in HALF_DTYPES for value in flow.reads[position] + flow.writes[position]
        )
    ]


class Amp(Strategy):
    name, order, meta_optimizer = "amp", 30, "AMPOptimizer"
    state, is_half_precision = Origin.AMP_STATE, True
    modes = {"static": (), "pir": ("init_loss_scaling", "level", "dtype"), "eager": ("dtype",)}

    def claims(self, program: Program) -> Iterator[Claim]:
        flow, gradients = flow_of(program), gradients_of(program)
        if gradients.loss_scaling:
            yield gradients.loss_scaling[0], "loss scaling"
        for position in flow.of_kind(Kind.UNSCALE, Kind.LOSS_SCALE_UPDATE, Kind.DIVIDE):
            if flow.ops[position].kind is not Kind.DIVIDE or (gradients.loss_scaling and gradients.unscales(position)):
                yield position, "gradients unscaled and checked for overflow"
        is_o2 = program.traits.is_recorded and any(flow.var(name).dtype in HALF_DTYPES for name in gradients.parameters)
        for position in _half_casts(program):
            op = flow.ops[position]
            # A model may cast by itself; only AMP casts parameters, or names the result so.
            if is_o2 or op.input_names[0] in gradients.parameters or has_origin("".join(op.output_names), Origin.CAST):
                yield position, "casts to and from half precision"

    def also_claims(self, program: Program) -> Iterator[Claim]:
        flow, gradients = flow_of(program), gradients_of(program)
        for position in _half_casts(program):
            yield position, "casts to and from half precision"
        for position, op in enumerate(flow.ops):
            if op.spec.forward and op.spec.forward.kind is Kind.CAST and program.traits.is_recorded:
                yield position, "casts to and from half precision"
        scale = flow.entry.get(gradients.loss_scaling[1], -1) if gradients.loss_scaling else -1
        for position in flow.consumers.get(scale, ()):
            yield position, "loss scaling"
        # The overflow flag's ops are those that follow the unscaling and lead to no update.
        on_routes = {step for route in gradients.routes for step in (*route.steps, route.update)}
        pending = [
            user
            for position in flow.of_kind(Kind.UNSCALE, Kind.DIVIDE)
            if gradients.unscales(position)
            for user in flow.users(position)
        ]
        seen: set[int] = set()
        while pending:
            position = pending.pop()
            op = flow.ops[position]
            if position in seen or position in on_routes or op.kind is Kind.SQUARE or op.kind in MARKERS:
                continue
            seen.add(position)
            pending += flow.users(position)
            pending += [flow.position[inner] for block in op.sub_blocks for inner in program.blocks[block].ops]
            yield position, "the overflow flag and the loss scale's update"

    def settings(self, main: Program, startup: Program | None) -> dict[str, Any]:
        scaling = gradients_of(main).loss_scaling
        return {"init_loss_scaling": initial_values(startup).get(scaling[1]) if startup and scaling else None}

    def explains_change(self, aspect: str, subject: str, op: Op) -> bool:
        if aspect == "input" and op.kind is Kind.UPDATE:
            return has_origin("".join(op.inputs.get(subject, ())), Origin.AMP_STATE)
        if aspect == "attribute":
            return subject in ("dtype", "in_dtype", "out_dtype", "multi_precision") or (
                subject == "shape" and op.kind is Kind.CONSTANT
            )
        # The scaled loss takes over the Loss role, and is a vector where the loss was a scalar.
        if aspect == "variable":
            return subject == "dtype" or op.kind in (Kind.CONSTANT, Kind.SCALE)
        return (aspect, subject) == ("role", "loss")


STRATEGY = Amp()
