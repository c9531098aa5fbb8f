"""Starting ranks through Paddle's launcher: on GPUs, since CUDA does not survive a fork, and on several machines."""

import os
import signal
import subprocess
import tempfile
from dataclasses import replace
from pathlib import Path

from progdiff.errors import OwnFailure
from progdiff.protocol.lifetime import end_with_parent
from progdiff.protocol.task import Task, free_port, work_folder
from progdiff.runner.cluster import Cluster, addresses_of_this_machine
from progdiff.runner.environment import BOOT, Environment
from progdiff.runner.guarding import Guard
from progdiff.runner.processes import Outcome, Watcher, end_tree, last_words
from progdiff.runner.supervisor import Supervisor


def launch_command(python: str, cluster: Cluster, local_ranks: int, work: Path, task_file: str) -> list[str]:
    options = {
        "master": cluster.master or f"127.0.0.1:{free_port('127.0.0.1')}",
        "host": cluster.host or "127.0.0.1",
        "nnodes": cluster.nodes,
        "rank": cluster.node_rank,
        "nproc_per_node": local_ranks,
        "log_dir": work / "logs",
        "run_mode": "collective",
        "enable_gpu_log": "false",
    }
    flags = [part for name, value in options.items() if value is not None for part in (f"--{name}", str(value))]
    return [python, BOOT, "launch", *flags, BOOT, "task", task_file]


def launch(
    environment: Environment, task: Task, guard: Guard, cluster: Cluster, watcher: Watcher, gpus: str | None = None
) -> Outcome:
    """Run a task on every rank of this node. `gpus` takes the place of CUDA_VISIBLE_DEVICES."""
    work = work_folder(task.folder)
    local_ranks = 1 if task.is_alone and not task.is_one_card else task.ranks // cluster.nodes
    if cluster.nodes > 1:
        task = replace(task, addresses=addresses_of_this_machine())
    # It holds the command's secrets, so it has no name on any disk.
    task_file = tempfile.TemporaryFile("w", dir="/dev/shm")  # noqa: SIM115
    print(task.to_json(), file=task_file, flush=True)
    variables = environment.variables(task.mode, task.device, cluster.is_local)
    variables = {name: value for name, value in variables.items() if name not in task.secret_variables}
    direct = (
        variables.get("no_proxy", variables.get("NO_PROXY")),
        "127.0.0.1",
        (cluster.master or "").rpartition(":")[0],
    )
    variables["no_proxy"] = ",".join(filter(None, direct))  # the launcher reaches its master by HTTP
    if task.device == "cpu":
        # The launcher wants a device for each rank as soon as it sees any. Names that CUDA does not know hide them all.
        gpus = ",".join(f"cpu{rank}" for rank in range(task.ranks))
    with (work / "launch.log").open("wb") as log:
        process = subprocess.Popen(
            launch_command(
                environment.python, cluster, local_ranks, work, f"/proc/{os.getpid()}/fd/{task_file.fileno()}"
            ),
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            cwd=work,
            env=variables | ({"CUDA_VISIBLE_DEVICES": gpus} if gpus else {}),
            start_new_session=True,
            preexec_fn=end_with_parent,
        )

    def launcher_error() -> str | None:
        if process.poll() == -signal.SIGKILL:
            raise OwnFailure("Paddle's launcher, which it had started, was killed")
        has_ended = process.poll() is not None
        return f"the launcher ended before its ranks: {last_words(work / 'launch.log')}" if has_ended else None

    supervisor = Supervisor(task, guard, local_ranks, lambda rank: work / "logs" / f"workerlog.{rank % local_ranks}")
    try:
        supervisor.follow(watcher, launcher_error)
    finally:
        end_tree(process, supervisor.processes.values())
        task_file.close()
        first = min(supervisor.processes, default=0) // local_ranks * local_ranks
        for path in (work / "logs").glob("workerlog.*"):
            path.replace(Path(task.folder) / f"workerlog.{first + int(path.suffix[1:])}")
    return supervisor.outcome
