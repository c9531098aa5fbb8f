"""What a user's script asks of Fleet, and the settings that put a variant in its place."""

from dataclasses import dataclass

from progdiff.errors import ProgdiffError
from progdiff.ir.run import Settings
from progdiff.protocol import layout
from progdiff.runner.variant import Variant
from progdiff.strategies.registry import all_strategies

_DIVIDING_RANKS = frozenset({"sharding", "pipeline", "tensor_parallel"})
_EAGER_SETTINGS = {"stage": "sharding", "dtype": "amp"}
_DEGREES = ("sharding_degree", "mp_degree", "pp_degree", "dp_degree")


@dataclass
class Written:
    strategies: list[str]
    #: Those that differ from Fleet's defaults.
    settings: Settings
    #: Into how many stages, and over how many ranks, the model divides.
    stages: int = 1
    split: int = 1
    has_checkpoints: bool = True
    can_choose_checkpoints: bool = False
    is_eager: bool = False

    def eager_settings(self, variant: Variant) -> Settings:
        settings: Settings = {}
        for _, key, value, _ in variant.given:
            name = key.rpartition(".")[2]
            if name not in _EAGER_SETTINGS:
                raise ProgdiffError(
                    f"an eager script takes only the settings sharding:stage and amp:dtype, not '{key}'"
                )
            settings.setdefault(_EAGER_SETTINGS[name], {})[name] = value
        return settings

    def strategies_of(self, variant: Variant, script: str) -> list[str]:
        """Those that are on in this variant. Refuses one that needs what the script lacks."""
        added = set(variant.strategies) - set(self.strategies)
        if self.is_eager and added:
            raise ProgdiffError(
                f"{script} is an eager script that does not use {min(added)}. Its variants can leave out what it does "
                f"use ({', '.join(self.strategies) or 'no strategy'}), and add nothing"
            )
        names_checkpoints = any(key.endswith("checkpoints") for _, key, _, _ in variant.given)
        lacking = {
            "pipeline": self.stages == 1 and "stage cuts, made with paddle.static.device_guard('gpu:N')",
            "tensor_parallel": self.split == 1 and "split layers, made with paddle.distributed.split",
            "recompute": not (self.has_checkpoints or self.can_choose_checkpoints or names_checkpoints)
            and "checkpoints, or a tensor that all of the forward pass goes through",
            "tensor_fusion": "eager mode",
        }
        for name in sorted(added):
            if needed := lacking.get(name):
                raise ProgdiffError(f"{name} needs {needed}, which {script} does not have")
        strategies = list(dict.fromkeys(self.strategies * variant.keeps_written + variant.strategies))
        # Split layers are in the model itself, and cannot run without their ring.
        needs_ring = self.split > 1 and "tensor_parallel" not in strategies and "sharding" not in strategies
        return strategies + ["tensor_parallel"] * (needs_ring and bool(_DIVIDING_RANKS.intersection(self.strategies)))

    def complete(self, strategies: list[str], given: Settings, ranks: int) -> Settings:
        """What to set on top of the script's own settings."""
        settings: Settings = {}
        for name in set(strategies) - set(self.strategies):
            defaults = all_strategies()[name].defaults(ranks)
            settings[name] = {key: value for key, value in defaults.items() if key not in self.settings.get(name, {})}
        dividing = _DIVIDING_RANKS.intersection(strategies)
        if dividing != _DIVIDING_RANKS.intersection(self.strategies):
            fixed: Settings = {
                "pipeline": self.settings.get("pipeline", {}) | {"stages": self.stages},
                "tensor_parallel": {"tensor_parallel_degree": self.split},
                "sharding": {
                    key: value for key, value in self.settings.get("sharding", {}).items() if key not in _DEGREES
                },
            }
            kept = dividing | ({"tensor_parallel"} if self.split > 1 else set())
            degrees = layout.complete(
                list(dividing), {name: fixed[name] | given.get(name, {}) for name in kept}, ranks, None
            )
            settings |= {name: degrees[name] for name in dividing}
        return settings | {owner: settings.get(owner, {}) | values for owner, values in given.items()}
