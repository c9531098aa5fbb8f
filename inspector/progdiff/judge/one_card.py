"""Does the job train what one card would? This chooses the starts that are compared, and words the answer."""

from dataclasses import replace
from statistics import median

from progdiff.ir.run import Divergence, Equivalence, RunRecord
from progdiff.ir.values import (  # fmt: skip
    BACKWARD,
    FORWARD,
    LOSS,
    SAME_MASKS,
    STATE,
    UPDATE,
    WEIGHTS,
    Gap,
    Value,
    first_departure,
    layer_of,
    percent,
    tensor_in_words,
)
from progdiff.judge.causes import cause_of
from progdiff.judge.ladder import Comparison, Ladder, NotCompared
from progdiff.judge.starts import Starts
from progdiff.judge.steps import Step, as_values, reports_in
from progdiff.recording.experiments import ONE_CARD, REPLICAS, SAMPLES, UNTOUCHED, Experiment
from progdiff.strategies.registry import all_strategies

#: With a wider tolerance than this, a tensor that keeps within it shows nothing.
_WIDEST_USEFUL = 0.3
_NOT_COVERED = {
    UNTOUCHED: [],
    SAMPLES: ["how the samples are divided", "the learning rate"],
    REPLICAS: ["how the samples are divided and prepared", "the learning rate"],
}


def why_it_differs_on_purpose(record: RunRecord) -> str | None:
    strategies = record["strategies"]
    for name in strategies["applied"]:
        if not all_strategies()[name].preserves_training:
            return f"{name} changes the training on purpose"
    if record["measured"].get("averaged"):
        return "the script averages parameters instead of gradients, which changes the training on purpose"
    if strategies["settings"].get("gradient_merge", {}).get("avg") is False:
        return "merged gradients are summed on purpose"
    if strategies["settings"].get("fleet", {}).get("gradient_scale_configs.scale_strategy", "avg") != "avg":
        return "gradients are not averaged, on purpose"
    return None


def distributed(steps: list[Step]) -> list[Step]:
    """A script may also train a model on each rank alone, to check itself."""
    return [step for step in steps if any(report.is_distributed for report in step.reports.values())] or steps


def _ladder(starts: Starts, base: Experiment) -> Ladder:
    steps, recording = distributed(starts.steps(base.job)), starts[base.job]
    if reason := recording.facts.not_comparable:
        raise NotCompared(reason)
    if not steps:
        raise NotCompared(f"the job does not train when it is started again ({recording.reason})")
    if place := next(filter(None, (report.dropout_at for report in reports_in(steps))), None):
        raise NotCompared(f"the dropout at {place} cannot be switched off. Set its rate to 0")
    return Ladder(starts, base, steps)


def _comparisons(starts: Starts) -> list[tuple[Ladder, Comparison]]:
    """Half precision hides faults of several percent, and has faults of its own. So such a job is compared twice."""
    steps = distributed(starts.steps(Experiment()))
    if not steps:
        raise NotCompared(starts.main.facts.not_comparable or "the run ended before its first update")
    reports = reports_in(steps)
    base = Experiment(ONE_CARD, steps[-1].number, without_dropout=any(report.dropout_at for report in reports))
    done, reason = list[tuple[Ladder, Comparison]](), None
    for own in [replace(base, full_precision=True)] * any(report.has_amp for report in reports) + [base]:
        try:
            ladder = _ladder(starts, own)
            done.append((ladder, ladder.climb(done[0][1].experiment.rung if done else UNTOUCHED)))
        except NotCompared as obstacle:
            reason = obstacle
        if done and done[-1][1].first:
            break
    if not done:
        raise NotCompared(reason)
    return done


def _began_in(comparison: Comparison, gap: Gap) -> Gap:
    """A weight that one card kept as the script had loaded it may differ before anything is computed."""
    weights = (own for own in comparison.gaps if (own.step, own.phase) == (gap.step, WEIGHTS) and own.departs)
    return next((own for own in weights if gap.phase == FORWARD or own.name == gap.name), gap)


def _departure(comparison: Comparison, gap: Gap, normalisers: list[str]) -> Equivalence:
    attempt = comparison.attempt_of(gap)
    op, cause = cause_of(gap, attempt.step, attempt.card) or (None, None)
    if gap.name == LOSS and normalisers and cause is None:
        op, cause = "normaliser", f"the loss's normaliser is {normalisers[0]}"
    where = (f" on rank {gap.rank}" if gap.rank is not None else "") + (f" ({gap.line})" if gap.line else "")
    phase = (
        "before" if gap.phase == WEIGHTS else "at the end of" if gap.phase == STATE else f"in the {gap.phase} phase of"
    )
    summary = f"departs from one card {phase} step {gap.step}: {tensor_in_words(gap.phase, gap.name)}{where} is off by "
    summary += f"{percent(gap.gap)}; rounding explains {percent(gap.tolerance)}"
    wrong_data = attempt.wrong_data() if gap.phase in (FORWARD, BACKWARD) else None
    # A normaliser that is made of the batch alone counts as data too.
    for told in filter(None, (wrong_data, cause if op == "normaliser" or not wrong_data else None)):
        summary += f". {told[0].upper()}{told[1:]}"
    return {"equal": False, "summary": summary, "first_divergence": _divergence(gap, op)}


def _divergence(gap: Gap, op: str | None) -> Divergence:
    place: Divergence = {"step": gap.step, "phase": gap.phase, "layer": layer_of(gap.phase, gap.name), "line": gap.line}
    return place | {"tensor": gap.name, "rank": gap.rank, "op": op, "difference": gap.gap, "tolerance": gap.tolerance}


def _other_schedule(ladder: Ladder, comparison: Comparison) -> Equivalence | None:
    if (gap := ladder.schedule_departure(comparison)) is None:
        return None
    summary = f"departs from one card in step {gap.step}: the learning rate follows another schedule, and is off by "
    return {"equal": False, "summary": summary + percent(gap.gap), "first_divergence": _divergence(gap, gap.name)}


def _shown(comparison: Comparison) -> tuple[set[str], set[str]]:
    """The trained parameters, and those whose gradient or update is more than rounding."""
    deciding = [gap for gap in comparison.gaps if gap.phase in (BACKWARD, UPDATE)]
    return {gap.name for gap in deciding}, {gap.name for gap in deciding if gap.tolerance < _WIDEST_USEFUL}


def _divides_by_its_batch_size(comparison: Comparison) -> bool:
    """Such a mean is one rank's whatever the batch, so one card with all batches takes a multiple of it."""
    report, departure = comparison.attempts[0].step.first, comparison.joined_departure
    samples = next((data.elements // data.width for data in report.data if data.width), 0) // max(report.passes, 1)
    numbers = [number for op in report.ops if op.before == LOSS for own in op.numbers for number in own if number]
    divisors = (round(max(number, 1 / number), 6) for number in numbers)
    is_factor = departure is not None and abs(departure.gap - (1 - 1 / len(comparison.job.groups))) < 0.01
    return is_factor and samples > 1 and any(divisor % samples == 0 for divisor in divisors)


def _equality(comparison: Comparison, normalisers: list[str]) -> Equivalence:
    trained, shown = _shown(comparison)
    if 2 * len(shown) <= len(trained):
        raise NotCompared(f"only {len(shown):,} of {len(trained):,} parameters could be told from rounding noise there")
    tensors, updates = len({(gap.phase, gap.name) for gap in comparison.gaps}), len(comparison.attempts)
    summary = f"equals one card within rounding ({tensors:,} tensors in {updates} update{'s' * (updates > 1)})"
    answer: Equivalence = {"equal": True, "first_divergence": None, "summary": summary}
    joined = comparison.joined_departure
    if joined and joined.phase != STATE and not _divides_by_its_batch_size(comparison):
        answer["depends_on_cut"] = True
        answer["summary"] += ", but only if that takes the pieces of each batch one by one"
        answer["summary"] += f". The loss's normaliser is {normalisers[0]}" if normalisers else ""
    return answer


def _given(ladder: Ladder, comparison: Comparison) -> list[str]:
    given = dict.fromkeys(what for attempt in comparison.attempts for what in attempt.card.first.given)
    ratios = {round(own / expected, 6) for _, _, own, expected in ladder.rates(comparison) if own and expected}
    if ratios - {1}:
        given[
            f"the job's learning rate, {min(ratios):g} times its own" if len(ratios) == 1 else "the job's learning rate"
        ] = None
    return [*given, *[SAME_MASKS] * (comparison.job.says("dropout") == "pinned")]


def _not_covered(done: list[tuple[Ladder, Comparison]]) -> list[str]:
    comparison = done[0][1]
    trained, shown = _shown(comparison)
    left = list(_NOT_COVERED[comparison.experiment.rung]) if comparison.job.has_pieces else []
    if comparison.experiment.without_dropout or comparison.job.says("dropout") == "off":
        left.append("dropout")
    if comparison.precision != "float32":
        left.append(f"faults that {comparison.precision} hides")
    elif comparison.experiment.full_precision and len(done) == 1 and not comparison.first:
        left.append("half precision")
    moved = (row.sums[2] for own in comparison.attempts for row in own.card.first.rows if row.tensor.phase == UPDATE)
    if not any(moved):
        left.append("the update, as no compared step moved a weight")
    return left + [f"the gradients that are only rounding ({len(trained - shown):,})"] * bool(trained - shown)


def _with_gaps(comparison: Comparison) -> list[Value]:
    values, measured = (
        as_values(comparison.job.steps),
        {(gap.step, gap.phase, gap.name): gap for gap in comparison.gaps},
    )
    for value in values:
        if gap := measured.get((value["step"], value["phase"], value["name"])):
            value["gap"], value["tolerance"] = gap.gap, gap.tolerance
    return values


def _answer(done: list[tuple[Ladder, Comparison]], normalisers: list[str]) -> tuple[Equivalence, Comparison]:
    """With the comparison that it rests on: the one that departs, or else the finest."""
    ladder, comparison = done[-1] if done[-1][1].first else done[0]
    if first := comparison.first:
        answer = _departure(comparison, _began_in(comparison, first), normalisers)
        later = [gap for gap in comparison.gaps if gap.step > 1]
        if first.phase == BACKWARD and len({gap.step for gap in later}) > 1 and first_departure(later) is None:
            answer["first_step_only"] = True
            answer["summary"] += ". The later steps equal one card"
    else:
        answer = _other_schedule(ladder, comparison) or _equality(comparison, normalisers)
    answer |= {"reference": comparison.experiment.rung, "given": _given(ladder, comparison)}
    answer["not_covered"] = _not_covered(done)
    losses = [(own.step.loss, own.card.loss) for own in comparison.attempts]
    differences = (abs(own - expected) for own, expected in losses if own is not None and expected is not None)
    answer["largest_loss_difference"] = max(differences, default=None)
    if outputs := [gap.tolerance for gap in comparison.gaps if gap.phase == FORWARD]:
        answer["loss_tolerance"] = median(outputs)
    if updates := [gap.tolerance for gap in comparison.gaps if gap.phase == UPDATE]:
        answer["parameter_tolerance"] = median(updates)
    return answer, comparison


def _name_as_the_script_does(answer: Equivalence, paths: dict[str, str]) -> None:
    if (first := answer.get("first_divergence")) and (path := paths.get(first["tensor"])):
        answer["summary"] = answer["summary"].replace(first["tensor"], f"{path} ({first['tensor']})", 1)


def compare_with_one_card(starts: Starts, record: RunRecord) -> None:
    """Fill in the record's `equivalence`, and the gaps of its `values`."""
    not_finite = record["measured"].get("not_finite")
    try:
        if reason := why_it_differs_on_purpose(record):
            raise NotCompared(reason)
        if not_finite and not not_finite.get("recovered"):
            raise NotCompared("the run has values that are not finite")
        answer, comparison = _answer(_comparisons(starts), starts.main.facts.normalisers)
        record["equivalence"], record["values"] = answer, _with_gaps(comparison)
        _name_as_the_script_does(answer, record.get("parameter_paths", {}))
    except NotCompared as obstacle:
        record["equivalence"] = {"equal": None, "summary": f"not compared with one card: {obstacle}"}
