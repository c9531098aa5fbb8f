"""Copies of a parameter, and of AMP's loss scale, were seen to differ."""

from progdiff.checks.context import Context
from progdiff.checks.findings import ERROR, MEASURED, WARNING
from progdiff.checks.measured import measured_in, updates_of
from progdiff.checks.rule import Fault, Reports, Rule, Skipped

DRIFTED = Fault(
    ERROR,
    "The replicas drifted apart{when}",
    "Each rank trains a model of its own{size}.",
    "Mend what the other findings name. If there are none, look for a learning rate, seed or weight that the script "
    "sets differently on each rank.",
)
SCALES_DIFFER = Fault(
    ERROR,
    "The ranks have different loss scales from step {step}: {scales}",
    "They disagreed about an overflow, so some skipped an update that others made.",
    "All-reduce the overflow flag with max. Fleet's sharding strategy does so for shards, stages and split layers.",
)
RATES_DIFFER = Fault(
    ERROR,
    "The replicas have different learning rates from step {step}: {rates}",
    "The same gradient moves each copy by another amount.",
    "Give every rank's scheduler the same value, as by all-reducing the loss that it watches, and step it as often.",
)
TRAINED_APART = Fault(
    WARNING,
    "The ranks train a second model apart, and its copies end up different; it is updated at {line}",
    "Nothing synchronises its gradients, so each rank has a model of its own.",
    "Wrap it in DataParallel too, unless each rank is meant to have its own.",
)


def check(context: Context) -> Reports:
    run, measured = context.job.run or {}, measured_in(context)
    largest, worst = run.get("replica_drift"), run.get("most_drifted_parameter")
    size = f": the copies of {worst} end {largest:.3g} apart" if largest else ""
    if rates := measured.get("learning_rate_drift"):
        listed = ", ".join(f"{rate:g}" for rate in rates["rates"][:8])
        yield RATES_DIFFER.at([], step=rates["step"], rates=listed).on(rates["ranks"])
    if drift := measured.get("drift"):
        first = f"{drift['parameters'][0]} differs" if drift["parameters"] else "they differ"
        since = {None: "by the end", 0: "before the first step"}.get(drift["step"], f"from step {drift['step']}")
        when = f": {first} {since}"
        if not set(measured.get("unfrozen_late", ())).isdisjoint(drift["parameters"]):
            when += ". It was frozen when DataParallel made its reducer, which therefore leaves it out"
        for at, name in enumerate(drift["parameters"]):
            places = updates_of(context, name, drift["ranks"]) if at == 0 else []
            yield DRIFTED.at(places, name, when=when, size=size).on(drift["ranks"])
    for model in measured.get("trained_apart", ()):
        if model["differs"]:
            yield TRAINED_APART.at([], line=model["line"] or "an unknown line").on(model["ranks"])
        else:
            yield Skipped(f"the model updated at {model['line']} is trained with no communication, as a reference is")
    if scales := measured.get("loss_scale_drift"):
        listed = ", ".join(f"{scale:g}" for scale in scales["scales"][:8])
        yield SCALES_DIFFER.at([], step=scales["step"], scales=listed).on(scales["ranks"])


RULE = Rule("replica-drift", check, MEASURED)
