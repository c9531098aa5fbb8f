"""Finds the strategies in this package, so that a new one is one new file."""

import importlib
import pkgutil
from functools import cache

import progdiff.strategies
from progdiff.errors import unknown_name
from progdiff.strategies.base import Strategy


@cache
def all_strategies() -> dict[str, Strategy]:
    found: list[Strategy] = []
    for module in pkgutil.iter_modules(progdiff.strategies.__path__, "progdiff.strategies."):
        if strategy := getattr(importlib.import_module(module.name), "STRATEGY", None):
            found.append(strategy)
    return {strategy.name: strategy for strategy in sorted(found, key=lambda strategy: strategy.order)}


def strategy_named(name: str, requestable: bool = True) -> Strategy:
    names = {
        alias: strategy
        for strategy in all_strategies().values()
        if strategy.requestable or not requestable
        for alias in (strategy.name, *strategy.aliases)
    }
    if name not in names:
        raise unknown_name("strategy", name, [*names, "baseline"])
    return names[name]
