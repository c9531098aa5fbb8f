"""The workarounds that let semi-automatic parallelism build, and partly run, on CPUs."""

import importlib
import os
from typing import Any

import numpy as np
import paddle

from progdiff.runner.worker import exchange, workarounds
from progdiff.runner.worker.compat import core
from progdiff.runner.worker.rank import Rank
from progdiff.runner.worker.workarounds import workaround


def process_groups() -> Any:
    return importlib.import_module("paddle.distributed.auto_parallel.static.process_group")


@workaround
def mend_process_mesh_for_numpy_2() -> None:
    """ProcessMesh turns an array of one element into an int, which numpy 2.4 refuses."""

    def rank_along(mesh: Any, dim: str | int | None, process_id: int) -> int:
        if process_id not in mesh.process_ids:
            return -1
        return (
            0
            if dim is None
            else int(
                np.argwhere(mesh.mesh == process_id)[0][dim if isinstance(dim, int) else mesh.dim_names.index(dim)]
            )
        )

    paddle.distributed.ProcessMesh.get_rank_by_dim_and_process_id = rank_along


@workaround
def make_gloo_groups_for_pir(own: Rank) -> None:
    """Semi-automatic parallelism creates only NCCL groups, and waits on barriers that CPUs have no kernel for."""

    def instantiate(group: Any) -> None:
        rank, connect = own.number, own.task.action == "train"
        if connect and not group._is_instantiate and group.nranks > 1 and rank in group.ranks:
            store = exchange.store_for(own, f"pir/{group.id}/{group.ranks[0]}", rank == group.ranks[0])
            core.CommContextManager.create_gloo_comm_context(store, str(group.id), group.local_rank(rank), group.nranks)
        group._is_instantiate = True

    process_groups().ProcessGroup.instantiate = instantiate
    os.environ.pop("POD_NAME", None)  # under the launcher, to_static would make eager groups as well
    paddle._legacy_C_ops.barrier = lambda *arguments: None


@workaround
def leave_other_stages_parameters_alone() -> None:
    """Resharding a parameter that lives on another stage needs a kernel that only accelerators have."""
    reshard = core.reshard

    def own_only(tensor: Any, attributes: Any) -> Any:
        return (
            reshard(tensor, attributes)
            if paddle.distributed.get_rank() in attributes.process_mesh.process_ids
            else tensor
        )

    core.reshard = own_only


def prepare(rank: Rank) -> None:
    workarounds.give_cpu_ranks_a_device_id(rank)
    workarounds.run_ops_in_program_order(rank)
    mend_process_mesh_for_numpy_2(rank)
    make_gloo_groups_for_pir(rank, rank)
    leave_other_stages_parameters_alone(rank)
