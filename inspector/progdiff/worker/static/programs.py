"""A program that the script runs, and what the probes need to know of it."""

from functools import cached_property
from typing import Any

import numpy as np

from progdiff.ir import operands
from progdiff.ir.flow import flow_of
from progdiff.ir.gradients import gradients_of
from progdiff.ir.kinds import Kind
from progdiff.ir.names import (
    differentiated,
)
from progdiff.ir.program import BACKWARD, LOSS, Op, Program
from progdiff.ir.schedule import schedules
from progdiff.strategies.marks import marks_of
from progdiff.worker.rank import Rank
from progdiff.worker.static.rewriting import Copy, Rewrite, as_ir, pipeline_sections


def own_program(program: Any) -> Any:
    """This rank's part. A pipeline leaves it inside the whole model's main or startup program."""
    parts = getattr(program, "_pipeline_opt", None) or {}
    return parts.get("section_program", parts.get("startup_program", program))


def dump(rank: Rank, name: str, program: Any) -> None:
    own = own_program(program)
    rank.write(f"{name}_program.txt", str(own))
    rank.write(f"{name}_program.pb", own.desc.serialize_to_string())


class ScriptProgram:
    def __init__(self, program: Any, losses: list[str]) -> None:
        """`losses` are those that the script has handed to an optimizer."""
        self.whole, self.own, self._losses = program, own_program(program), losses
        self.ir: Program = as_ir(self.own)
        #: `main`, `startup`, or a name after the line that runs it.
        self.name = ""
        #: What CPUs need in order to run it.
        self.stand_ins: list[Rewrite] = []
        self.is_pipeline = "section_program" in (program._pipeline_opt or {})
        self.micro_batches: int = program._pipeline_opt["num_microbatches"] if self.is_pipeline else 1
        self.is_training = any(op.kind is Kind.UPDATE for op in self.ir.live_ops()) or self.is_pipeline
        self.merged_steps, self.steps, self.updates_made = 1, 0, 0

    def copy(self, *rewrites: Rewrite, first: tuple[Rewrite, ...] = ()) -> Copy:
        sections = pipeline_sections(self.ir) if self.is_pipeline else None
        return Copy(self.own, self.ir, [*first, *self.stand_ins, *rewrites], sections)

    @cached_property
    def on_cpu(self) -> Copy:
        return self.copy()

    def count_merged_steps(self, startup: Program | None) -> None:
        periods = (schedules(self.ir, startup)[op.block].period for op in self.update_of.values() if op.block)
        self.merged_steps = next(filter(None, periods), 1)

    @cached_property
    def update_of(self) -> dict[str, Op]:
        """In the order in which the step first uses the parameters."""
        flow = flow_of(self.ir)
        first_use = {name: flow.consumers.get(value, [0])[0] for name, value in flow.entry.items()}
        routes = sorted(gradients_of(self.ir).routes, key=lambda route: first_use.get(route.parameter, 0))
        return {route.parameter: flow.ops[route.update] for route in routes}

    @cached_property
    def loss(self) -> str | None:
        """None on a pipeline stage that does not compute it."""
        flow, gradients = flow_of(self.ir), gradients_of(self.ir)
        seeds = [name for op in flow.ops if op.role == BACKWARD | LOSS for name in op.output_names]
        unscaled = operands.data_inputs(flow.ops[gradients.loss_scaling[0]]) if gradients.loss_scaling else ()
        found = (*unscaled, *map(differentiated, seeds), *reversed(self._losses))
        return next((name for name in found if name in flow.writers), None)

    @cached_property
    def inputs(self) -> set[str]:
        return {name for op in self.ir.live_ops() for name in op.input_names}

    @cached_property
    def reader(self) -> str | None:
        """The DataLoader that it pulls its batches from, if they are not fed."""
        return next((name for op in self.ir.blocks[0].ops for name in operands.operand(op, "reader")), None)

    @cached_property
    def loss_scaling(self) -> Op | None:
        """The op that takes AMP's scale, and adjusts it if it is dynamic."""
        flow = flow_of(self.ir)
        return next((flow.ops[at] for at in flow.of_kind(Kind.LOSS_SCALE_UPDATE) + flow.of_kind(Kind.UNSCALE)), None)

    @cached_property
    def strategies(self) -> set[str]:
        return marks_of(self.ir).strategies

    def learning_rate(self) -> float | None:
        scheduler = getattr(self.whole, "lr_scheduler", None)
        return float(scheduler()) if scheduler else None

    def set_learning_rate(self, scope: Any, place: Any, rate: float | None) -> None:
        """The executor does this for the script's own program, but a copy has no scheduler."""
        if rate is not None and (scheduler := getattr(self.whole, "lr_scheduler", None)):
            dtype = flow_of(self.ir).var(scheduler._var_name).dtype or "float32"
            scope.var(scheduler._var_name).get_tensor().set(np.array([rate], dtype), place)
