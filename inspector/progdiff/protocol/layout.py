"""How a variant's ranks divide into stages, split layers, shards and replicas."""

from dataclasses import dataclass

from progdiff.errors import ProgdiffError
from progdiff.ir.run import Settings
from progdiff.strategies.registry import all_strategies


@dataclass(frozen=True)
class Layout:
    """Ranks count through split layers first, then shards, stages and replicas, as in Fleet's sharding."""

    ranks: int
    split: int = 1
    shards: int = 1
    stages: int = 1

    @property
    def batches(self) -> int:
        """How many different batches the ranks work on in one step."""
        return self.ranks // (self.split * self.stages)

    def batch_of(self, rank: int) -> int:
        replica = rank // (self.split * self.shards * self.stages)
        return replica * self.shards + rank // self.split % self.shards

    @staticmethod
    def of(ranks: int, settings: Settings) -> "Layout":
        sharding = settings.get("sharding", {})
        split = settings.get("tensor_parallel", {}).get("tensor_parallel_degree") or sharding.get("mp_degree") or 1
        return Layout(ranks, split, sharding.get("sharding_degree", 1), settings.get("pipeline", {}).get("stages", 1))


def _micro_batches(given: dict[str, int], stages: int, batch_size: int | None) -> dict[str, int]:
    """Paddle's 1F1B schedule needs a micro-batch for each stage."""
    fewest = max(stages, 2)
    fitting = (count for count in range(fewest, (batch_size or 0) + 1) if (batch_size or 0) % count == 0)
    count = given.get("accumulate_steps") or next(fitting, fewest)
    if batch_size is None:
        return {"accumulate_steps": count}
    if batch_size % count:
        raise ProgdiffError(f"a batch of {batch_size} does not divide into {count} micro-batches; change --batch-size")
    return {"accumulate_steps": count, "micro_batch_size": batch_size // count}


def complete(strategies: list[str], given: Settings, ranks: int, batch_size: int | None) -> Settings:
    """The given settings, with defaults that switch each strategy on and degrees that use all ranks."""
    settings = {name: all_strategies()[name].defaults(ranks) for name in strategies}
    for owner, values in given.items():
        settings[owner] = settings.get(owner, {}) | values
    sharding = given.get("sharding", {})
    asked = {
        "pipeline": given.get("pipeline", {}).get("stages") or sharding.get("pp_degree"),
        "tensor_parallel": given.get("tensor_parallel", {}).get("tensor_parallel_degree") or sharding.get("mp_degree"),
        "sharding": sharding.get("sharding_degree"),
    }
    for name, value in (
        *asked.items(),
        ("dp", sharding.get("dp_degree")),
        ("micro-batch", settings.get("pipeline", {}).get("accumulate_steps")),
    ):
        if value is not None and (type(value) is not int or value < 1):
            raise ProgdiffError(f"the {name} degree or count must be a positive whole number, not {value!r}")
    degrees = {name: value for name, value in asked.items() if value}
    left = ranks // sharding.get("dp_degree", 1)
    for value in degrees.values():
        left //= value
    undecided = [name for name in asked if name in strategies and name not in degrees]
    for name in undecided:
        degrees[name] = max(left, 1) if name == undecided[-1] else 2 if left % 2 == 0 and left else 1
        left //= degrees[name]
    stages, split = degrees.get("pipeline", 1), degrees.get("tensor_parallel", 1)
    if ranks % (stages * split):
        raise ProgdiffError(
            f"{ranks} ranks do not divide into {stages} × {split} (stages × ranks to a stage); change --ranks"
        )
    if "tensor_parallel" in strategies:
        settings["tensor_parallel"]["tensor_parallel_degree"] = split
    if "pipeline" in strategies:
        settings["pipeline"] |= {"stages": stages} | _micro_batches(given.get("pipeline", {}), stages, batch_size)
    if "sharding" in strategies:
        shards = degrees["sharding"]
        derived = {
            "sharding_degree": shards,
            "mp_degree": split,
            "pp_degree": stages,
            "dp_degree": max(ranks // (shards * split * stages), 1),
        }
        settings["sharding"] = derived | sharding
    return settings
