"""What the rules about a run's measurements share."""

from progdiff.analysis.ranks import Place
from progdiff.checks.context import Context
from progdiff.checks.rule import Occurrence
from progdiff.ir.run import Measured, OpPlace, RunRecord, steps_watched, updates_made
from progdiff.ir.values import BACKWARD

#: A wider tolerance could hide what the analysis has found.
_FINE_ENOUGH = 0.01


def measured_in(context: Context) -> Measured:
    return (context.job.run or {}).get("measured", {})


def why_no_update(run: RunRecord) -> str | None:
    """With what to try."""
    steps = steps_watched(run)
    if updates_made(run):
        return None
    if not steps:
        return "the script ended before its first step. Its workerlog may say why; check its data and its arguments"
    if any(any(rank.get("skipped", ())) for rank in run["ranks"]):
        return f"AMP skipped every update up to step {steps}, as the gradients overflowed. Lower the initial loss scale"
    advice = "Let the script run for longer" if steps < (run.get("steps") or 0) else "Raise --steps, or leave it out"
    return f"no update ran up to step {steps}, as those only accumulated gradients. {advice}"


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


def equals_one_card(run: RunRecord, occurrence: Occurrence) -> bool:
    """Whether the gradient that a finding is about was measured to be one card's. With no name, all must have been."""
    if not (run.get("equivalence") or {}).get("equal") or run.get("measured", {}).get("data", {}).get("same_batches"):
        return False
    gradients = [value for value in run.get("values", ()) if value["phase"] == BACKWARD and value["summary"][2]]
    named = [value for value in gradients if occurrence.variable in (None, value["name"])]
    is_fine = [value.get("tolerance", 1) < _FINE_ENOUGH for value in named]
    return any(is_fine) if occurrence.variable else bool(named) and all(is_fine)


def started_equal(run: RunRecord) -> list[str]:
    """A built-in model's weights are loaded, so only a script's own start proves anything."""
    return run.get("measured", {}).get("equal_at_start", []) if run.get("script") else []
