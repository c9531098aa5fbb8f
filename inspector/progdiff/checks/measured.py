"""What the rules about a run's measurements share."""

from progdiff.checks.context import Context
from progdiff.checks.findings import Place
from progdiff.ir.run import Measured, OpPlace


def measured_in(context: Context) -> Measured:
    return (context.job.run or {}).get("measured", {})


def place_of(context: Context, recorded: OpPlace | None) -> list[Place]:
    """The op that a run names, if its dump is here."""
    program = recorded and context.job.program(recorded["program"], recorded["rank"])
    if not recorded or not program:
        return []
    ops = [op for op in program.live_ops() if (op.block, op.index) == (recorded["block"], recorded["index"])]
    return [Place(recorded["rank"], recorded["program"], op) for op in ops]


def updates_of(context: Context, parameter: str, ranks: list[int]) -> list[Place]:
    return [
        place
        for group in context.groups
        for route in group.gradients.routes
        if route.parameter == parameter
        for place in group.at(route.update)
        if place.rank in ranks
    ]
