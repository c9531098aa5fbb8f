"""Where a rank stands in Fleet's groups, if the script has made any."""

from typing import Any

from paddle.distributed import fleet

from progdiff.recording.compared import Compared


def hybrid_groups() -> Any:
    groups = getattr(fleet.fleet, "_hcg", None)
    return groups if isinstance(groups, fleet.HybridCommunicateGroup) else None


def add_standing(report: Compared) -> None:
    if (groups := hybrid_groups()) is not None:
        report.replica = [groups.get_data_parallel_rank(), groups.get_sharding_parallel_rank()]
        report.peers = (
            list(groups.get_model_parallel_group().ranks) if groups.get_model_parallel_world_size() > 1 else []
        )
        report.stages = groups.get_pipe_parallel_world_size()
