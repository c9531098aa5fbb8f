"""The workarounds that let semi-automatic parallelism build and run on CPUs."""

import importlib
from typing import Any

import paddle

from progdiff.worker import patches, workarounds
from progdiff.worker.compat import core
from progdiff.worker.rank import Rank
from progdiff.worker.workarounds import workaround


def process_groups() -> Any:
    return importlib.import_module("paddle.distributed.auto_parallel.static.process_group")


def engine_class() -> Any:
    return importlib.import_module("paddle.distributed.auto_parallel.static.engine").Engine


@workaround
def stand_in_for_pir_collectives() -> None:
    """Semi-automatic parallelism creates only NCCL groups, so after the dumps its collectives become Python calls."""

    def instantiate(group: Any) -> None:
        group._is_instantiate = True

    patches.assign(process_groups().ProcessGroup, "instantiate", instantiate)
    patches.assign(paddle._legacy_C_ops, "barrier", lambda *arguments: None)


@workaround
def leave_other_stages_parameters_alone() -> None:
    """Resharding a parameter that lives on another stage needs a kernel that only accelerators have."""
    reshard = core.reshard

    def own_only(tensor: Any, attributes: Any) -> Any:
        is_elsewhere = paddle.distributed.get_rank() not in attributes.process_mesh.process_ids
        return tensor if is_elsewhere else reshard(tensor, attributes)

    patches.assign(core, "reshard", own_only)


@workaround
def build_in_float32() -> None:
    """A CPU wheel refuses to write an op in float16, so AMP's casts are left out of a PIR program."""

    def build(original: Any, *arguments: Any) -> Any:
        with paddle.amp.auto_cast(False):
            return original(*arguments)

    patches.wrap(engine_class(), "_build", build)


@workaround
def receive_just_before_use() -> None:
    """1F1B asks for the next micro-batch early, on a stream of its own. A CPU would wait there, so it asks later."""
    schedule = importlib.import_module("paddle.distributed.passes.pipeline_scheduler_pass.pipeline_1f1b")

    def create(original: Any, own: Any) -> Any:
        own.jobs_in_stable_phase_in_pir = [own.BACKWARD, own.SEND_BACKWARD, own.RECV_FORWARD, own.FORWARD]
        return original(own)

    patches.wrap(schedule.Pipeline1F1BPass, "_create_job_list", create)


def prepare(rank: Rank) -> None:
    workarounds.run_ops_in_program_order(rank)
    stand_in_for_pir_collectives(rank)
    build_in_float32(rank)
    receive_just_before_use(rank)
    leave_other_stages_parameters_alone(rank)
