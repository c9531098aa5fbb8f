"""Where a rank stands in Fleet's groups, if the script has made any."""

from typing import Any

from paddle.distributed import fleet


def hybrid_groups() -> Any:
    groups = getattr(fleet.fleet, "_hcg", None)
    return groups if isinstance(groups, fleet.HybridCommunicateGroup) else None


def standing() -> dict[str, Any]:
    groups = hybrid_groups()
    if groups is None:
        return {}
    return {
        "replica": [groups.get_data_parallel_rank(), groups.get_sharding_parallel_rank()],
        "peers": list(groups.get_model_parallel_group().ranks) if groups.get_model_parallel_world_size() > 1 else [],
        "stages": groups.get_pipe_parallel_world_size(),
    }


def shard_of(rank: int) -> str:
    groups = hybrid_groups()
    is_known = groups is not None and groups.get_sharding_parallel_world_size() > 1
    return f"shard {groups.get_sharding_parallel_rank() if is_known else rank}"
