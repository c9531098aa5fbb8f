"""Starting ranks through Paddle's launcher, and watching them."""

import contextlib
import signal
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

from progdiff.runner.environment import BOOT, Environment
from progdiff.runner.lifetime import end_with_parent
from progdiff.runner.processes import (
    POLL_SECONDS,
    START_SECONDS,
    Outcome,
    Watcher,
    end_tree,
    failure_of,
    is_alive,
    last_words,
)
from progdiff.runner.protocol import EventReader, Task, free_port, work_folder

#: After one rank fails, the others get this long to say why they did.
_SETTLE_SECONDS = 0.5


@dataclass(frozen=True)
class Cluster:
    nodes: int = 1
    master: str | None = None
    node_rank: int | None = None
    host: str | None = None

    @property
    def is_local(self) -> bool:
        return self.master is None or self.master.startswith(("127.", "localhost"))


def _launch_command(environment: Environment, task: Task, cluster: Cluster, task_file: Path) -> list[str]:
    master, local_ranks = cluster.master, task.ranks // cluster.nodes
    if master is None:
        master = f"127.0.0.1:{free_port('127.0.0.1')}"
    host = cluster.host or ("127.0.0.1" if cluster.is_local else None)
    options = {
        "master": master,
        "host": host,
        "nnodes": cluster.nodes,
        "rank": cluster.node_rank,
        "nproc_per_node": local_ranks,
    }
    options |= {"log_dir": str(task_file.parent / "logs"), "run_mode": "collective", "enable_gpu_log": "false"}
    flags = [part for name, value in options.items() if value is not None for part in (f"--{name}", str(value))]
    return [environment.python, "-m", "paddle.distributed.launch", *flags, BOOT, "task", str(task_file)]


def launch(environment: Environment, task: Task, cluster: Cluster, watcher: Watcher) -> Outcome:
    """Run a task on every rank of this node through paddle.distributed.launch."""
    work, local_ranks = work_folder(task.folder), task.ranks // cluster.nodes
    (work / "task.json").write_text(task.to_json())
    outcome, ranks = Outcome(EventReader(task.folder)), dict[int, psutil.Process]()
    variables = environment.variables(task.mode, task.device, cluster.is_local)
    if task.device == "cpu":
        # The launcher wants a device for each rank as soon as it sees any. Names that CUDA does not know hide them all.
        variables["CUDA_VISIBLE_DEVICES"] = ",".join(f"cpu{rank}" for rank in range(task.ranks))
    with (work / "launch.log").open("wb") as log:
        process = subprocess.Popen(
            _launch_command(environment, task, cluster, work / "task.json"),
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            cwd=work,
            env=variables,
            start_new_session=True,
            preexec_fn=end_with_parent,
        )
    try:
        outcome.status, outcome.reason = _watch(process, task, local_ranks, outcome.reader, ranks, watcher) or (
            None,
            None,
        )
    finally:
        end_tree(process, set(ranks.values()))
        first = min(ranks, default=0) // local_ranks * local_ranks
        for path in (work / "logs").glob("workerlog.*"):
            path.replace(Path(task.folder) / f"workerlog.{first + int(path.suffix[1:])}")
    return outcome


def _watch(
    process: "subprocess.Popen[bytes]",
    task: Task,
    count: int,
    reader: EventReader,
    ranks: dict[int, psutil.Process],
    watcher: Watcher,
) -> tuple[str, str] | None:
    logs, last_news = work_folder(task.folder) / "logs", time.monotonic()
    ended: set[int] = set()
    started: set[int] = set()
    while True:
        # Look at the processes first: whatever a dead one reported is then already on disk.
        dead, launcher_ended = (
            {rank for rank, found in ranks.items() if not is_alive(found)},
            process.poll() is not None,
        )
        events = reader.poll()
        watcher(events)
        last_news = time.monotonic() if events else last_news
        for event in events:
            if event["kind"] == "started" and len(started) < count:  # later ones are copies from other nodes
                started.add(event["rank"])
                with contextlib.suppress(psutil.Error):
                    ranks[event["rank"]] = psutil.Process(event["pid"])
            elif event["kind"] in ("finished", "failed"):
                ended.add(event["rank"])
        if silent := sorted((dead | started - ranks.keys()) - ended):
            return (
                "crashed",
                f"rank {silent[0]} was killed or died: {last_words(logs / f'workerlog.{silent[0] % count}')}",
            )
        if reader.of_kind("failed"):
            time.sleep(_SETTLE_SECONDS)
            reader.poll()
            return failure_of(reader)
        if len(ended & started) == count:
            return None
        if launcher_ended:
            return "crashed", f"the launcher ended before its ranks: {last_words(logs.parent / 'launch.log')}"
        if time.monotonic() - last_news > (task.timeout if len(started) == count else max(task.timeout, START_SECONDS)):
            return "hung", _describe_hang(task, reader, ranks)
        time.sleep(POLL_SECONDS)


def _describe_hang(task: Task, reader: EventReader, ranks: dict[int, psutil.Process]) -> str:
    for process in ranks.values():
        with contextlib.suppress(psutil.Error):
            process.send_signal(signal.SIGUSR1)
    time.sleep(_SETTLE_SECONDS)
    after = {"started": "building", "built": "in startup", "ready": "in step 1", "finished": "finished"}
    states = {}
    for event in reader.events:
        if event["kind"] == "step":
            states[event["rank"]] = (
                f"in step {event['step'] + 1}" if event["step"] < task.steps else "past its last step"
            )
        else:
            states[event["rank"]] = after.get(event["kind"], "past its last step")
    where = ", ".join(f"rank {rank} is {state}" for rank, state in sorted(states.items())[:8]) or "no rank started"
    return f"no progress for {task.timeout:g} s: {where}; each workerlog ends with that rank's stack"
