"""Checks a variant's settings against this Paddle's DistributedStrategy, and applies them."""

from collections.abc import Iterator
from typing import Any

from paddle.distributed import fleet

from progdiff.errors import ProgdiffError, unknown_name
from progdiff.runner.protocol import GENERAL, Settings, Task
from progdiff.runner.worker.models import load_model
from progdiff.runner.worker.rank import Rank

#: Settings that progdiff reads itself, by mode and strategy.
_OWN = {
    "static": {"pipeline": ["stages"]},
    "pir": {
        "gradient_merge": ["k_steps", "avg"],
        "pipeline": ["stages", "accumulate_steps", "schedule_mode"],
        "tensor_parallel": ["tensor_parallel_degree"],
        "sharding": ["sharding_degree", "stage"],
        "amp": ["init_loss_scaling", "level", "dtype"],
    },
    "eager": {
        "pipeline": ["stages", "accumulate_steps", "sync_param", "sync_moment"],
        "tensor_fusion": ["fuse_before_cast"],
        "amp": ["dtype"],
    },
}


def _fields(descriptor: Any, prefix: str = "") -> Iterator[str]:
    for field in descriptor.fields:
        if field.message_type is None:
            yield prefix + field.name
        elif prefix.count(".") < 2:
            yield from _fields(field.message_type, f"{prefix}{field.name}.")


def _known(task: Task) -> dict[str, list[str]]:
    """The settings that this variant can take, by strategy."""
    known = {name: list(_OWN[task.mode].get(name, ())) for name in (*task.strategies, GENERAL)}
    if task.mode == "static":
        for path in _fields(fleet.DistributedStrategy().strategy.DESCRIPTOR):
            owner, _, name = path.partition("_configs.")
            known[owner if name and owner in known else GENERAL].append(name if name and owner in known else path)
    return known


def _locate(known: dict[str, list[str]], written_on: str, key: str) -> tuple[str, str]:
    owner, _, name = key.partition(".")
    owner = owner.removesuffix("_configs")
    if name in known.get(owner, ()):
        return owner, name
    owners = [owner for owner, names in known.items() if key in names]
    if written_on in owners or len(owners) == 1:
        return written_on if written_on in owners else owners[0], key
    if owners:
        raise ProgdiffError(
            f"the setting '{key}' is ambiguous: write {' or '.join(f'{owner}.{key}' for owner in owners)}"
        )
    if elsewhere := [path for path in known[GENERAL] if path.endswith(f"_configs.{key}")]:
        raise LookupError(
            f"the setting '{key}' belongs to {elsewhere[0].partition('_configs')[0]}, which this variant does not use"
        )
    raise unknown_name("setting", key, {name for names in known.values() for name in names})


def _assign(strategy: Any, owner: str, name: str, value: Any) -> None:
    *parents, leaf = (name if owner == GENERAL else f"{owner}_configs.{name}").split(".")
    message = strategy.strategy
    try:
        for parent in parents:
            message = getattr(message, parent)
        current = getattr(message, leaf)
        if hasattr(current, "extend"):
            current[:] = value if isinstance(value, list) else [value]
        elif isinstance(current, bool) != isinstance(value, bool):
            raise TypeError
        else:
            setattr(message, leaf, value)
    except (TypeError, ValueError, AttributeError):
        expected = type(getattr(message, leaf, None)).__name__.replace("RepeatedScalarContainer", "list")
        raise ProgdiffError(f"the setting '{name}' takes a value of type {expected}, not {value!r}") from None


def distributed_strategy(strategies: list[str], settings: Settings) -> Any:
    strategy = fleet.DistributedStrategy()
    for name in strategies:
        setattr(strategy, name, True)
    for owner, given in settings.items():
        for name, value in given.items():
            if name not in _OWN["static"].get(owner, ()):
                _assign(strategy, owner, name, value)
    return strategy


def resolve(rank: Rank) -> None:
    """Put each setting under the strategy that it belongs to. Also proves that the model can be loaded."""
    task, settings, unused = rank.task, Settings(), []
    load_model(task.model)
    known = _known(task)
    for written_on, key, value, is_shared in task.extra["given"]:
        try:
            owner, name = _locate(known, written_on, key)
        except (LookupError, ProgdiffError) as error:
            if not is_shared:
                raise ProgdiffError(str(error)) from None
            unused.append([key, str(error)])  # another variant may take it
        else:
            settings.setdefault(owner, {})[name] = value
    if task.mode == "static":
        distributed_strategy(task.strategies, settings)
    rank.report("resolved", settings=settings, unused=unused)
