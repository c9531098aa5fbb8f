"""Settles each variant's strategies and settings before any training, and finds the settings that change nothing."""

import copy
from dataclasses import dataclass, fields, replace

from progdiff.diff.compare import compare
from progdiff.errors import ProgdiffError
from progdiff.ir.run import Settings
from progdiff.protocol import layout
from progdiff.protocol.catalogue import USE_SWITCHES
from progdiff.protocol.task import Task
from progdiff.runner.record import load_dumps
from progdiff.runner.variant import AS_WRITTEN, Switches, Variant
from progdiff.runner.workers import Workers
from progdiff.runner.written import Written

#: The executor reads these, so no program shows their effect.
_READ_AT_RUN_TIME = ("micro_batch_size", "schedule_mode", "cudnn_", "conv_workspace", "execution_strategy")


@dataclass
class Resolved:
    variant: Variant
    given: Settings
    complete: Settings


def survey(workers: Workers, switches: Switches) -> Written | None:
    """Run the script as far as Fleet's `minimize`, or for two eager steps. None if it fails, as each run will show."""
    plan = workers.plan
    task = plan.task("survey", workers.new_folder(), Variant(AS_WRITTEN, keeps_written=True, switches=switches), {})
    (outcome,) = [workers.together(task)] if plan.options.shapes_only else workers.alone([task], [0])
    if outcome.reader.of_kind("needs peers"):
        outcome = workers.together(replace(task, folder=str(workers.new_folder())))
    for event in outcome.reader.of_kind("surveyed"):
        return Written(**{field.name: event[field.name] for field in fields(Written) if field.name in event})
    if outcome.status is None:
        raise ProgdiffError(
            f"{plan.job.name} hands no strategy to static Fleet through fleet.distributed_optimizer, so it "
            f"has no variants; `progdiff run -- {plan.job.name}` runs it as written"
        )
    return None


def _complete(workers: Workers, written: Written | None, variant: Variant, given: Settings) -> Settings:
    options = workers.plan.options
    if written:
        return written.complete(variant.strategies, given, options.ranks)
    return given if options.script else layout.complete(variant.strategies, given, options.ranks, options.batch_size)


def _try_other_degrees(workers: Workers, variants: list[Variant], written: Written) -> None:
    """A script may size its layers or divide its data by its own copy of a degree that a variant changes."""
    degrees = {name for name, settings in written.settings.items() if any(key.endswith("_degree") for key in settings)}
    trials = {frozenset(degrees - set(variant.strategies)): variant for variant in reversed(variants)}
    for left_out, variant in trials.items():
        if left_out:
            outcome = workers.together(workers.plan.task("build", workers.new_folder(), variant, {}))
            if outcome.status:
                raise ProgdiffError(
                    f"{variant.name}: {workers.plan.job.name} does not work once {min(left_out)} is switched off "
                    f"inside Fleet, perhaps as it keeps its own copy of the degrees ({outcome.reason}). {USE_SWITCHES}"
                )


def resolve(workers: Workers, variants: list[Variant], written: Written | None) -> dict[str, Resolved]:
    """Check every variant's settings, so that a typing mistake costs no training."""
    plan = workers.plan
    if written:
        variants = [replace(found, strategies=written.strategies_of(found, plan.job.name)) for found in variants]
    if written and written.is_eager:
        _try_other_degrees(workers, variants, written)
        return {found.name: Resolved(found, own := written.eager_settings(found), own) for found in variants}
    asking = [variant for variant in variants if variant.given or (variant is variants[0] and not plan.options.script)]
    tasks = [
        plan.task("resolve", workers.new_folder(), variant, {}, given=variant.given, model=plan.model)
        for variant in asking
    ]
    given: dict[str, Settings] = {}
    unused: list[dict[str, str]] = []
    for variant, outcome in zip(asking, workers.alone(tasks, [0]) if tasks else ()):
        if outcome.status:
            raise ProgdiffError(f"{variant.name}: {outcome.reason}")
        (event,) = outcome.reader.of_kind("resolved")
        given[variant.name] = event["settings"]
        unused.append(dict(event["unused"]))
    for key, message in unused[0].items() if unused else ():
        if all(key in keys for keys in unused):
            raise ProgdiffError(message.replace("this variant does not use", "no variant uses"))
    return {
        variant.name: Resolved(variant, own := given.get(variant.name, {}), _complete(workers, written, variant, own))
        for variant in variants
    }


def settings_without_effect(workers: Workers, resolved: Resolved, written: Written | None, own: Settings) -> list[str]:
    """Build the first and last rank with each setting left out, and see whether the programs change.

    `own` are the script's settings that are to be tried too.
    """
    plan, variant = workers.plan, resolved.variant

    def build(settings: Settings, left_out: tuple[str, str] | None = None) -> Task:
        return plan.task("build", workers.new_folder(), variant, settings, is_trial=True, left_out=left_out)

    trials: dict[str, Task] = {}
    for owner, name in ((owner, name) for owner, values in own.items() for name in values):
        if name not in resolved.complete.get(owner, ()) and not name.startswith(_READ_AT_RUN_TIME):
            trials[f"{owner}.{name}"] = build(resolved.complete, (owner, name))
    for owner, name in ((owner, name) for owner, values in resolved.given.items() for name in values):
        fewer = copy.deepcopy(resolved.given)
        del fewer[owner][name]
        try:
            settings = _complete(workers, written, variant, fewer)
        except ProgdiffError:
            continue  # without it, the variant cannot even be laid out
        if settings == resolved.complete:
            del settings[owner][name]  # it repeats progdiff's own default, so Fleet's is what to compare with
        trials[f"{owner}.{name}"] = build(settings)
    if not trials:
        return []
    trials[""] = build(resolved.complete)
    outcomes = workers.alone(list(trials.values()), sorted({0, plan.options.ranks - 1}))
    jobs = {label: load_dumps(outcome.reader.folder) for label, outcome in zip(trials, outcomes) if not outcome.status}
    whole = jobs.pop("", None)
    return [label for label, job in jobs.items() if whole and job and compare(whole, job).same]
