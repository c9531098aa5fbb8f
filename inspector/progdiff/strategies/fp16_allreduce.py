"""fp16 all-reduce: gradients are cast to half precision for the all-reduce, and back."""

from collections.abc import Iterator

from progdiff.ir.flow import flow_of
from progdiff.ir.gradients import gradients_of, steps_of_kind
from progdiff.ir.kinds import Kind
from progdiff.ir.program import HALF_DTYPES, Program, derived
from progdiff.strategies.base import Claim, Strategy


@derived
def round_trips(program: Program) -> set[int]:
    """Casts that take a finished gradient down to half precision, and those that bring it back."""
    flow, found = flow_of(program), set[int]()
    for route in gradients_of(program).routes:
        casts = steps_of_kind(flow, route.steps, Kind.CAST)
        halves = [at for at in casts if flow.var(flow.ops[at].output_names[0]).dtype in HALF_DTYPES]
        if halves and halves[0] != casts[-1] and flow.ops[halves[0]].phase == "backward":
            found.update(at for at in casts if at >= halves[0])
    return found


class Fp16AllReduce(Strategy):
    name, order, meta_optimizer = "fp16_allreduce", 25, "FP16AllReduceOptimizer"
    is_half_precision = True

    def claims(self, program: Program) -> Iterator[Claim]:
        for position in round_trips(program):
            yield position, "gradients cast to half precision and back"


STRATEGY = Fp16AllReduce()
