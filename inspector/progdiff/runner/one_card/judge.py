"""Starts the same script on one card, in each way that is fair, and words the answer."""

import shlex
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile
from typing import Any

from progdiff.ir.run import Divergence, Equivalence, RunRecord
from progdiff.ir.values import FORWARD, UPDATE, Value, layer_of, percent, tensor_in_words
from progdiff.protocol.events import EventReader
from progdiff.protocol.task import COMPARED_UPDATES, Task
from progdiff.runner.one_card import fairness
from progdiff.runner.one_card.comparison import Comparison, Gap, Sides, compare
from progdiff.runner.one_card.layouts import Guessed, departed_outputs, possibly_fused
from progdiff.runner.one_card.steps import Step, as_values, batch_groups, follows, steps_in
from progdiff.runner.record import facts_in
from progdiff.runner.variant import Variant
from progdiff.runner.workers import Workers
from progdiff.strategies.registry import all_strategies

#: The share of a value that one rounding error is. A float32 sum holds several, and a GPU may multiply in TF32.
_ROUNDING = {"float32": 2**-21, "tf32": 2**-11, "float16": 2**-10, "bfloat16": 2**-8}
_MOST_LAYOUTS = 3
_ONE_CARD = "If it needs other arguments for one card, give them with --one-card"


class _NotCompared(Exception):
    pass


def _why_incomparable(record: RunRecord) -> str | None:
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
    not_finite = record["measured"].get("not_finite")
    return "the run has values that are not finite" if not_finite and not not_finite.get("recovered") else None


def _rounding(record: RunRecord, facts: dict[str, Any]) -> float:
    strategies = record["strategies"]
    in_force = {*strategies["detected"], *strategies["applied"]}
    if facts.get("half_precision") or any(all_strategies()[name].is_half_precision for name in in_force):
        is_coarse = facts.get("half_precision") == "bfloat16" or "bf" in str(strategies["settings"].get("amp"))
        return _ROUNDING["bfloat16" if is_coarse else "float16"]
    return _ROUNDING["tf32" if record["device"] == "gpu" else "float32"]


@dataclass
class _Attempt:
    comparison: Comparison
    reference: list[Step]


class _OneCard:
    def __init__(self, workers: Workers, task: Task, reader: EventReader, record: RunRecord) -> None:
        self._workers, self._task, self._record, self._facts = workers, task, record, facts_in(reader)
        self._is_static = record["mode"] == "static"
        self.steps = steps_in(reader.of_kind("values"))
        self._trained = {
            key.partition("#")[0] for event in reader.of_kind("ready", "step") for key in event["checksums"]
        }
        self._changes: dict[str, Any] = {}
        self._fused: dict[str, int] = {}
        self.dropout = self._facts.get("dropout")

    def prepare(self) -> None:
        if not self.steps:
            raise _NotCompared("the run ended before its first update")
        if not follows(self.steps, self._trained) and self._facts.get("other_updates"):
            self._train_again(other_updates=self._facts["other_updates"])
        if any(step.says("has_dropout") for step in self.steps):
            self._train_again(without_dropout=True)
            self.dropout = "off"
        if place := next(filter(None, (step.says("has_dropout") for step in self.steps)), None):
            raise _NotCompared(f"the dropout at {place} cannot be switched off. Set its rate to 0")
        if self._record["mode"] == "eager" and not follows(self.steps, self._trained):
            raise _NotCompared("each rank builds a stage of its own, so one card would train only the first")
        self.groups = batch_groups(self.steps)
        self.steps = list(takewhile(partial(fairness.calls_models_alike, self.groups), self.steps))
        if not self.steps:
            raise _NotCompared("the ranks call their model different numbers of times, which one card cannot repeat")

    def _train_again(self, **changes: Any) -> None:
        self._changes |= changes
        updates = [step.number for step in self.steps if not step.says("skipped")]
        steps = updates[-1] if len(updates) >= COMPARED_UPDATES else self._task.steps
        again = replace(self._task, folder=str(self._workers.new_folder()), steps=steps, waits_for_updates=False)
        again = replace(again, profile=False, extra=self._changes)
        outcome = self._workers.together(again)
        self._task, self.steps = again, steps_in(outcome.reader.of_kind("values"))
        if not self.steps:
            raise _NotCompared(f"the job does not train when it is started again ({outcome.reason})")

    def _static_reference(self) -> Task:
        plan, facts, task = self._workers.plan, self._facts, self._task
        request = {name: facts.get(name) for name in ("merged_steps", "dropout")}
        request["steps"] = self.steps[-1].number
        request["skipped"] = [step.number for step in self.steps if step.says("skipped")]
        # Split layers are whole only in a script that runs on one rank.
        ranks = task.ranks if facts["split"] == 1 else 1
        reference = plan.task("reference", self._workers.new_folder(), Variant(""), {}, ranks=ranks, extra=request)
        if self._record["script"]:
            return replace(reference, script=task.script)
        samples = task.settings.get("pipeline", {}).get("micro_batch_size", plan.options.batch_size)
        return replace(reference, script=plan.shipped_script("static", Variant(""), {}, batch_size=samples))

    def _eager_reference(self, one_by_one: bool) -> Task:
        """It keeps AMP, as one card would. A PIR program's AMP is a pass, and one card does without."""
        request = {
            "groups": self.groups,
            "one_by_one": one_by_one,
            "fused": self._fused,
            "rates": [step.reports[min(step.reports)].get("rate") for step in self.steps],
            "has_hybrid_groups": bool(self.steps[0].says("replica")),
            **self._changes,
        }
        keeps_amp = self._task.keeps_written or "amp" in self._task.strategies
        return replace(
            self._task,
            action="reference",
            mode="eager",
            strategies=["amp"] if keeps_amp else [],
            keeps_written=False,
            ranks=len(self.groups) if one_by_one else 1,
            steps=len(self.steps),
            extra=request,
        )

    def attempt(self, one_by_one: bool) -> _Attempt:
        base = self._static_reference() if self._is_static else self._eager_reference(one_by_one)
        base = replace(base, script=base.script + shlex.split(self._workers.plan.options.one_card))
        rounding, request = _rounding(self._record, self._facts), base.extra | {"recording": self._task.folder}
        tasks = [
            replace(base, folder=str(self._workers.new_folder()), extra=request | {"rounding": share})
            for share in (0, rounding)
        ]
        outcomes = self._workers.on_one_card(tasks)
        plain, perturbed = (steps_in(outcome.reader.of_kind("values")) for outcome in outcomes)
        facts = facts_in(outcomes[0].reader)
        if reason := facts.get("not_comparable"):
            raise _NotCompared(reason if self._is_static else f"{reason}. {_ONE_CARD}")
        if not (plain and perturbed):
            why = next((outcome.reason for outcome in outcomes if outcome.reason), "it ends before its first update")
            raise _NotCompared(f"the script does not train on one card: {why.removeprefix('rank 0 ')}. {_ONE_CARD}")
        groups = self.groups if base.ranks > 1 and not self._is_static else [[]]
        trained = self._trained if self._record["mode"] == "eager" else None
        follows_signs = not any(name in (self._record["optimizer"] or "") for name in ("SGD", "Momentum"))
        sides = Sides(self.steps, plain, perturbed, rounding, groups, trained, self._is_static, follows_signs)
        if obstacle := (comparison := compare(sides)).obstacle:
            raise _NotCompared(obstacle)
        if comparison.first and not self._is_static:
            is_joined = len(self.groups) > 1 and not one_by_one
            if is_joined and (place := fairness.unjoined_place(self.steps[0], plain[0], self.groups)):
                raise _NotCompared(f"the script has one rank's batch size written into it, at {place}")
            if facts.get("reduces_by_itself") and fairness.is_off_by_ranks(comparison, self.groups):
                raise _NotCompared(
                    f"all its gradients differ by a factor of {len(self.groups)}, as they also do if the script has "
                    "the number of ranks written into it. Take that from get_world_size()"
                )
        return _Attempt(comparison, plain)

    def attempt_layouts(self, one_by_one: bool, tried: int = 0) -> Comparison:
        """A departure that a wrong guess of ours could explain is never the job's fault."""
        attempt = self.attempt(one_by_one)
        start, is_coarse = attempt.reference[0], _rounding(self._record, self._facts) > _ROUNDING["tf32"]
        called = [name for phase, name in start.tensors if phase == FORWARD]
        outputs = departed_outputs(attempt.comparison, start.number, is_coarse)
        guessed: Guessed = start.reports[0].get("guessed", {})
        doubts = ((output, fused) for output in outputs if (fused := possibly_fused(guessed, called, output)))
        if (doubt := next(doubts, None)) is None:
            return attempt.comparison
        output, fused = doubt
        if tried == _MOST_LAYOUTS or fused.items() <= self._fused.items():
            self._fused = {}
            raise _NotCompared(
                f"the output of {output} departs, but the parts of {next(iter(fused))} may have been put together "
                "wrongly. With weights that the script loads whole, their layout need not be guessed"
            )
        self._fused |= fused
        return self.attempt_layouts(one_by_one, tried + 1)

    @property
    def has_cuts(self) -> bool:
        """Whether one card could also take the batch in the pieces that the job cuts it into."""
        first = self.steps[0]
        is_cut = len(self.groups) > 1 or first.says("stages") not in (None, 1)
        return is_cut and not self._is_static and not first.says("is_semi_automatic")

    def run(self) -> tuple[Comparison, bool]:
        """With whether the job equals only a card that takes its pieces one by one, and not the joined batch."""
        if not self.has_cuts:
            return self._checked(self.attempt_layouts(False)), False
        if any(step.says("has_batch_statistics") for step in self.steps):
            if self.steps[0].says("has_shared_statistics"):
                raise _NotCompared(
                    "some of its batch norms are synchronised and some are not, which one card cannot do"
                )
            return self._checked(self.attempt_layouts(True)), False
        try:
            joined = self.attempt_layouts(False)
        except _NotCompared:
            return self._checked(self.attempt_layouts(True)), False
        if joined.is_equal:
            return joined, False
        try:
            apart = self.attempt_layouts(True)
        except _NotCompared:
            return self._checked(joined), False
        if apart.is_equal:
            return apart, joined.is_clear
        return self._checked(max(apart, joined, key=lambda comparison: comparison.reach)), False

    def _checked(self, comparison: Comparison) -> Comparison:
        if comparison.first and (place := next(filter(None, (step.says("draws_at") for step in self.steps)), None)):
            raise _NotCompared(f"the model draws random numbers at {place}, which one card draws differently")
        if comparison.first and (layer := fairness.layer_of_some_replicas(self.steps, self.groups)):
            raise _NotCompared(f"only some replicas call the layer {layer}, and one card cannot tell when to")
        return comparison


def _departure(gap: Gap) -> str:
    what = tensor_in_words(gap.phase, gap.name)
    where = (f" on rank {gap.rank}" if gap.rank is not None else "") + (f" ({gap.line})" if gap.line else "")
    size, tolerance = map(percent, gap.worst)
    return f"in the {gap.phase} phase of step {gap.step}: {what}{where} is off by {size}; rounding explains {tolerance}"


def _answer(comparison: Comparison, dropout: str | None) -> Equivalence:
    reference = "one card" + {"pinned": " with the same dropout masks", "off": " with dropout off"}.get(
        dropout or "", ""
    )
    answer: Equivalence = {"reference": reference, "largest_loss_difference": comparison.largest_loss_difference}
    for key, phase in (("loss_tolerance", FORWARD), ("parameter_tolerance", UPDATE)):
        tolerances = sorted(gap.tolerances.norm for gap in comparison.gaps if gap.phase == phase)
        if tolerances:
            answer[key] = tolerances[len(tolerances) // 2]  # type: ignore[literal-required]
    if (gap := comparison.first) is None:
        tensors = len({(gap.phase, gap.name) for gap in comparison.gaps})
        summary = f"equals {reference} within rounding ({tensors:,} tensors in {comparison.updates} update(s))"
        return answer | {"equal": True, "first_divergence": None, "summary": summary}
    divergence: Divergence = {"step": gap.step, "tensor": gap.name, "rank": gap.rank, "phase": gap.phase}
    divergence |= {"layer": layer_of(gap.phase, gap.name), "line": gap.line}
    divergence["difference"], divergence["tolerance"] = gap.worst
    summary = f"departs from {reference} {_departure(gap)}"
    if comparison.is_passing:
        summary += ". That step's updates do not show it, and later gradients agree"
    elif not comparison.is_clear:
        summary += ". A gap this small can still come from rounding"
    return answer | {
        "equal": False if comparison.is_clear else None,
        "first_divergence": divergence,
        "summary": summary,
    }


def _with_gaps(values: list[Value], gaps: list[Gap]) -> list[Value]:
    measured = {(gap.step, gap.phase, gap.name): gap for gap in gaps}
    for value in values:
        if gap := measured.get((value["step"], value["phase"], value["name"])):
            value["gap"], value["tolerance"] = gap.worst
            value["tolerances"] = list(gap.tolerances)
    return values


def compare_with_one_card(workers: Workers, task: Task, reader: EventReader, record: RunRecord) -> None:
    """Fill in the record's `equivalence`, and the gaps of its `values`."""
    card = _OneCard(workers, task, reader, record)
    try:
        if reason := _why_incomparable(record) or facts_in(reader).get("not_comparable"):
            raise _NotCompared(reason)
        card.prepare()
        comparison, depends_on_cut = card.run()
    except _NotCompared as reason:
        record["equivalence"] = {"equal": None, "summary": f"not compared with one card: {reason}"}
        return
    record["equivalence"] = answer = _answer(comparison, card.dropout)
    if depends_on_cut:
        answer["depends_on_cut"] = True
        answer["summary"] += ", but only if that takes the pieces of each batch one by one"
    record["values"] = _with_gaps(as_values(card.steps), comparison.gaps)
