"""Checks a variant's settings against this Paddle's DistributedStrategy, and applies them."""

from collections.abc import Iterator
from contextlib import suppress
from functools import reduce
from typing import Any

from paddle.distributed import fleet

from progdiff.errors import ProgdiffError, unknown_name
from progdiff.ir.run import Settings
from progdiff.protocol.task import GENERAL, Task
from progdiff.strategies.registry import all_strategies
from progdiff.worker.models import load_model
from progdiff.worker.rank import Rank


def _own(strategy: str, mode: str) -> tuple[str, ...]:
    """The settings that progdiff reads itself."""
    return all_strategies()[strategy].modes.get(mode, ()) if strategy in all_strategies() else ()


def _fields(descriptor: Any, prefix: str = "") -> Iterator[str]:
    for field in descriptor.fields:
        if field.message_type is None:
            yield prefix + field.name
        elif prefix.count(".") < 2:
            yield from _fields(field.message_type, f"{prefix}{field.name}.")


def _known(task: Task) -> dict[str, list[str]]:
    """The settings that this variant can take, by strategy."""
    mode = "static" if task.mode == "auto" else task.mode
    known = {name: list(_own(name, mode)) for name in (*task.strategies, GENERAL)}
    if mode == "static":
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


def field_of(strategy: Any, owner: str, name: str) -> tuple[Any, str]:
    """The message inside a DistributedStrategy that holds a setting, and the field's name there."""
    *parents, leaf = (name if owner == GENERAL else f"{owner}_configs.{name}").split(".")
    return reduce(getattr, parents, strategy.strategy), leaf


def differing(strategy: Any, other: Any) -> list[str]:
    """The paths of the switches and settings in which two strategies differ."""
    found = []
    for path in _fields(strategy.strategy.DESCRIPTOR):
        with suppress(AttributeError):  # inside a list of tables, which only parameter servers have
            if getattr(*field_of(strategy, GENERAL, path)) != getattr(*field_of(other, GENERAL, path)):
                found.append(path)
    return found


def written_in(strategy: Any) -> Settings:
    """The settings that differ from Fleet's defaults."""
    found = Settings()
    switches = {name for name, known in all_strategies().items() if known.meta_optimizer}
    for path in differing(strategy, fleet.DistributedStrategy()):
        if path not in switches:
            value = getattr(*field_of(strategy, GENERAL, path))
            owner, _, name = path.partition("_configs.")
            owner, name = (owner, name) if owner in switches else (GENERAL, path)
            found.setdefault(owner, {})[name] = list(value) if hasattr(value, "extend") else value
    return found


def _assign(strategy: Any, owner: str, name: str, value: Any) -> None:
    message, leaf = field_of(strategy, owner, name)
    try:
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


def apply(strategy: Any, settings: Settings) -> None:
    for owner, given in settings.items():
        for name, value in given.items():
            if name not in _own(owner, "static"):
                _assign(strategy, owner, name, value)


def perform(rank: Rank) -> None:
    """Put each setting under the strategy that it belongs to. Also proves that the model can be loaded."""
    task, settings, unused = rank.task, Settings(), []
    load_model(task.model)
    known = _known(task)
    for written_on, key, value, is_shared in task.given:
        try:
            owner, name = _locate(known, written_on, key)
        except (LookupError, ProgdiffError) as error:
            if not is_shared:
                raise ProgdiffError(str(error)) from None
            unused.append([key, str(error)])  # another variant may take it
        else:
            settings.setdefault(owner, {})[name] = value
    if task.mode in ("static", "auto"):
        apply(fleet.DistributedStrategy(), settings)
    rank.report("resolved", settings=settings, unused=unused)
