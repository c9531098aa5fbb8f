"""Sets a job's first evaluation beside one card's, on the same weights."""

from collections import Counter
from math import isclose

from progdiff.ir.run import Evaluation, EvaluationResult
from progdiff.ir.values import ROUNDING, floor_for
from progdiff.judge.starts import Starts
from progdiff.judge.steps import batch_groups, reports_in
from progdiff.recording.experiments import ONE_CARD, UNTOUCHED, Experiment
from progdiff.recording.records import Evaluated, Reading


def _by_line(evaluated: Evaluated) -> dict[str, list[Reading]]:
    lines: dict[str, list[Reading]] = {}
    for reading in evaluated.readings:
        lines.setdefault(reading.line, []).append(reading)
    return lines


def _shared(ranks: list[Evaluated]) -> dict[str, list[Reading]]:
    """What differs between the ranks is each one's share, and no result."""
    each = [_by_line(evaluated) for evaluated in ranks]
    return {line: own for line, own in each[0].items() if all(other.get(line, own) == own for other in each)}


def _counted(samples: Counter[int], expected: Counter[int]) -> str | None:
    twice, never = (samples - expected).total(), (expected - samples).total()
    told = [f"{twice:,} of them count{'s' * (twice == 1)} twice"] * bool(twice)
    told += [f"{never:,} {'is' if never == 1 else 'are'} left out"] * bool(never)
    return f"one card takes {expected.total():,} samples, and on the ranks {' and '.join(told)}" if told else None


def compare_evaluation(starts: Starts) -> Evaluation | None:
    """None unless the ranks share an evaluation or its model out, and read a result of it."""
    ranks, steps = starts.main.of(Evaluated), starts.steps(Experiment())
    groups = batch_groups(steps) if steps else ()
    leaders = [own for own in ranks if any(own.rank == group[0] for group in groups)]
    if len(ranks) < 2 or len(leaders) < max(len(groups), 1):
        return None
    # Ranks that split the model and take the same samples have no shares of a result.
    is_model_split = len(groups) == 1
    if is_model_split and any(own.samples != ranks[0].samples for own in ranks):
        return None
    if not (shared := _shared(leaders if is_model_split else ranks)):
        return None
    if len({own.buffers for own in leaders}) > 1:
        return {"equal": None, "summary": "not compared: each rank evaluates with statistics of its own"}
    within = ranks[0].step * len(groups) + 1
    recording = starts[Experiment(ONE_CARD, rung=UNTOUCHED, groups=groups, evaluates_within=within)]
    if (card := next(iter(recording.of(Evaluated)), None)) is None:
        return {"equal": None, "summary": "not compared: one card does not get to it"}
    samples, expected = Counter(sample for own in leaders for sample in own.samples), Counter(card.samples)
    if samples.keys() - expected.keys():
        return {"equal": None, "summary": "not compared: one card evaluates other samples"}
    counted, on_card = _counted(samples, expected), _by_line(card)
    tolerance = floor_for(max((report.precision for report in reports_in(steps)), key=ROUNDING.__getitem__))
    results: list[EvaluationResult] = []
    for line, readings in shared.items():
        for own, theirs in zip(readings, on_card[line]) if len(on_card.get(line, ())) == len(readings) else ():
            # A script may divide a sum by the number of ranks after it has read it.
            is_equal = any(isclose(own.value, theirs.value * factor, rel_tol=tolerance) for factor in (1, len(groups)))
            if own.is_from_outputs or counted:
                results.append({"line": line, "value": own.value, "one_card": theirs.value, "equal": is_equal})
    if not results:
        return None
    answer: Evaluation = {"step": ranks[0].step, "results": results, "equal": True}
    if (other := next((result for result in results if not result["equal"]), None)) is None:
        return answer | {"summary": f"after step {ranks[0].step}, its results equal one card's"}
    summary = f"after step {ranks[0].step}, {other['line']} reads {other['value']:.6g}"
    summary += f", and on one card {other['one_card']:.6g}"
    return answer | {"equal": False, "summary": summary + (f": {counted}" if counted else ", from the same samples")}
