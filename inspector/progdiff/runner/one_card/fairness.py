"""Signs that a departure is of the comparison's own making, because one card cannot do what the ranks did."""

from progdiff.ir.values import BACKWARD, FORWARD, LOSS
from progdiff.runner.one_card.comparison import Comparison
from progdiff.runner.one_card.steps import Step


def calls_models_alike(groups: list[list[int]], step: Step) -> bool:
    return len({step.reports[ranks[0]].get("model_calls") for ranks in groups}) == 1


def unjoined_place(job: Step, one_card: Step, groups: list[list[int]]) -> str | None:
    """An op of the loss whose operand is neither one rank's nor all of theirs, as after `scores[16:]`."""
    for place, elements in one_card.reports[0].get("sizes", {}).items():
        sizes = [job.reports[ranks[0]].get("sizes", {}).get(place) for ranks in groups]
        if None not in sizes and elements not in (sum(sizes), *sizes):
            return str(place).rpartition(" at ")[2]
    return None


def is_off_by_ranks(comparison: Comparison, groups: list[list[int]]) -> bool:
    """Whether every gradient of the first step that departs is that many times one card's, or the reverse."""
    assert comparison.first is not None
    gradients = [gap for gap in comparison.gaps if (gap.step, gap.phase) == (comparison.first.step, BACKWARD)]
    share = 1 - 1 / len(groups)
    has_factor = [abs(gap.gaps.norm - share) <= gap.tolerances.norm for gap in gradients if gap.gaps.norm]
    return share > 0 and comparison.first.phase == BACKWARD and all(has_factor)


def layer_of_some_replicas(steps: list[Step], groups: list[list[int]]) -> str | None:
    for step in steps:
        for (phase, name), shares in step.tensors.items():
            if (
                phase == FORWARD
                and name != LOSS
                and not step.says("is_semi_automatic")
                and not all(shares.keys() & ranks for ranks in groups)
            ):
                return name
    return None
