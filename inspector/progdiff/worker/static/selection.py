"""Why Fleet left a strategy out, found by asking its own meta optimizers."""

import copy
from typing import Any

import paddle
from paddle.distributed import fleet
from paddle.distributed.fleet.base.meta_optimizer_factory import MetaOptimizerFactory

from progdiff.strategies.registry import all_strategies

_OPTIMIZERS = {"Momentum": paddle.optimizer.Momentum, "Adam": paddle.optimizer.Adam}


def _willing(loss: Any, optimizer: Any, strategy: Any) -> dict[str, Any]:
    """The meta optimizers whose `_can_apply` agrees."""
    found = {}
    for meta in MetaOptimizerFactory()._get_valid_meta_optimizers(optimizer):
        meta._set_basic_info(loss, fleet.fleet._role_maker, optimizer, strategy)
        if meta._can_apply():
            found[type(meta).__name__] = meta
    return found


def _strategy_of(meta_name: str) -> str:
    return next((name for name, found in all_strategies().items() if found.meta_optimizer == meta_name), meta_name)


def _why_unwilling(name: str, meta_name: str, loss: Any, optimizer: Any, strategy: Any) -> tuple[str, str]:
    """Change one thing at a time until Fleet would accept the strategy."""
    for label, make in _OPTIMIZERS.items():
        if meta_name in _willing(loss, make(0.1), strategy):
            return (
                f"{meta_name} does not work with {type(optimizer).__name__}",
                f"Use {label} (for a built-in model, --optimizer {label.lower()}).",
            )
    configs = getattr(strategy, f"{name}_configs", {})
    for key, value in configs.items():
        trial = copy.deepcopy(strategy)
        try:
            setattr(trial, f"{name}_configs", {key: ["x"] if isinstance(value, list) else value + 1})
        except (TypeError, ValueError):
            continue
        if meta_name in _willing(loss, optimizer, trial):
            problem, wanted = (
                ("is empty", "at least one entry") if isinstance(value, list) else (f"is {value}", "a larger value")
            )
            return f"{meta_name} declines because {key} {problem}", f"Give {name}_configs['{key}'] {wanted}."
    for other in all_strategies():
        if other != name and getattr(strategy, other, False) is True:
            trial = copy.deepcopy(strategy)
            setattr(trial, other, False)
            if meta_name in _willing(loss, optimizer, trial):
                return (
                    f"{meta_name} declines when {other} is on",
                    f"Switch off {other}, or configure {name} through it.",
                )
    if fleet.worker_num() == 1:
        return f"{meta_name} declines on a single rank", "Use two ranks or more."
    return f"{meta_name}._can_apply declines", f"Read {meta_name}._can_apply in this Paddle."


def _why_excluded(name: str, meta: Any, willing: dict[str, Any], applied: list[str]) -> tuple[str, str]:
    meta_name = type(meta).__name__
    rivals = [
        other for other in applied if not meta._can_update(willing[other]) and not willing[other]._can_update(meta)
    ]
    names = [_strategy_of(other) for other in rivals or applied]
    asked = [other for other in names if other != "data_parallel"] or names
    reason = f"Fleet excluded it in favour of {' and '.join(asked)}: "
    if rivals:
        reason += f"neither {meta_name} nor {' nor '.join(rivals)} lists the other as one it can wrap"
    else:
        reason += f"it keeps one longest chain of meta optimizers, and {meta_name} does not fit {' > '.join(applied)}"
    fix = f"Choose between {name} and {asked[0]}."
    if {name, *asked} >= {"sharding", "gradient_merge"}:
        fix = "Switch gradient_merge off, and merge with sharding_configs['gradient_merge_acc_step']."
    elif asked == ["data_parallel"]:
        fix = f"{name} cannot be combined with the others while Fleet's data parallelism applies."
    return reason, fix


def applied_meta_optimizers() -> list[str]:
    return list(fleet.fleet._context.get("applied_meta_list", ()))


def explain(requested: list[str], loss: Any, optimizer: Any, strategy: Any) -> dict[str, dict[str, str]]:
    """A reason and a fix for each requested strategy whose meta optimizer was not applied."""
    applied, willing, found = applied_meta_optimizers(), _willing(loss, optimizer, strategy), {}
    for name in (*requested, "data_parallel"):
        meta_name = all_strategies()[name].meta_optimizer
        if meta_name is not None and meta_name not in applied:
            if meta_name in willing:
                reason, fix = _why_excluded(name, willing[meta_name], willing, applied)
            else:
                reason, fix = _why_unwilling(name, meta_name, loss, optimizer, strategy)
            found[name] = {"reason": reason, "fix": fix}
    return found
