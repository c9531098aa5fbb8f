"""Starting workers, watching them, and leaving none behind."""

import contextlib
import json
import re
import select
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

import psutil

from progdiff.errors import ProgdiffError
from progdiff.runner.environment import BOOT, Environment
from progdiff.runner.lifetime import end_with_parent
from progdiff.runner.protocol import Event, EventReader, Task, work_folder

_POLL_SECONDS = 0.05
#: Importing Paddle on a busy machine, or waiting for the other nodes, can take this long.
_START_SECONDS = 300
#: After one rank fails, the others get this long to say why they did.
_SETTLE_SECONDS = 0.5

#: Called often while waiting, with any new events. It may raise KeyboardInterrupt to stop the run.
Watcher = Callable[[list[Event]], None]


@dataclass(frozen=True)
class Cluster:
    nodes: int = 1
    master: str | None = None
    node_rank: int | None = None
    host: str | None = None

    @property
    def is_local(self) -> bool:
        return self.master is None or self.master.startswith(("127.", "localhost"))


@dataclass
class Outcome:
    """How a set of ranks ended. `status` is None if all of them finished."""

    reader: EventReader
    status: str | None = None
    reason: str | None = None


def _end(process: "subprocess.Popen[bytes]", known: set[psutil.Process]) -> None:
    """Kill a process that we started and its descendants. psutil never signals a reused id."""
    with contextlib.suppress(psutil.Error):
        if process.poll() is None:
            known.update(psutil.Process(process.pid).children(recursive=True))
    process.kill()
    for child in known:
        with contextlib.suppress(psutil.Error):
            child.kill()
    process.wait()
    deadline = time.monotonic() + 5
    while any(map(_is_alive, known)) and time.monotonic() < deadline:
        time.sleep(0.01)


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def _last_words(log: Path) -> str:
    lines = [line.strip() for line in log.read_text(errors="replace").splitlines()] if log.is_file() else []
    telling = [line for line in lines[-40:] if re.search(r"Error|FATAL|Segmentation", line)]
    return telling[-1][:400] if telling else "its log names no error"


def failure_of(reader: EventReader) -> tuple[str, str] | None:
    """The status and reason of the first failure that a rank reported."""
    for event in reader.of_kind("failed")[:1]:
        if event["outcome"] == "bad input":
            raise ProgdiffError(event["message"])
        where = f" in {event['raised_in']}" if event["raised_in"] and event["outcome"] != "built, not run" else ""
        prefix = "" if event["outcome"] == "built, not run" else f"rank {event['rank']} raised{where}: "
        return event["outcome"], prefix + event["message"]
    return None


class ForkServer:
    """One process that has imported Paddle, and forks for each build."""

    def __init__(self, environment: Environment, mode: str) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115  closed with the server
        self._python, self._is_ready = environment.python, False
        self._process = subprocess.Popen(
            [environment.python, BOOT, "serve"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=environment.variables(mode, "cpu"),
            start_new_session=True,
            bufsize=0,
        )

    def close(self) -> None:
        _end(self._process, set())
        for stream in filter(None, (self._process.stdin, self._process.stdout, self._log)):
            stream.close()

    def _reply(self, watch: Callable[[], None], seconds: float = float("inf")) -> bytes:
        assert self._process.stdout is not None
        deadline = time.monotonic() + seconds
        while not select.select([self._process.stdout], [], [], _POLL_SECONDS)[0]:
            watch()
            if time.monotonic() > deadline:
                raise ProgdiffError(f"{self._python}: importing Paddle took more than {seconds:.0f} s")
        if reply := self._process.stdout.readline():
            return reply
        self._log.seek(0)
        said = self._log.read().decode(errors="replace").strip().splitlines() or ["it printed nothing"]
        raise ProgdiffError(f"{self._python}: Paddle could not be started: {said[-1]}")

    def run(self, groups: list[list[Task]], watcher: Watcher) -> list[Outcome]:
        """Run all tasks, a few at a time. The tasks of a group share a folder, and have one outcome."""
        assert self._process.stdin is not None
        outcomes = [Outcome(EventReader(tasks[0].folder)) for tasks in groups]

        def watch() -> None:
            watcher([event for outcome in outcomes for event in outcome.reader.poll()])

        if not self._is_ready:
            self._is_ready = bool(self._reply(watch, _START_SECONDS))
        request = json.dumps([asdict(task) for tasks in groups for task in tasks]).encode() + b"\n"
        while request:
            request = request[self._process.stdin.write(request) or 0 :]
        codes = iter(json.loads(self._reply(watch)))
        watch()
        for tasks, outcome in zip(groups, outcomes):
            dead = [(task, code) for task, code in zip(tasks, codes) if code]
            if failure := failure_of(outcome.reader):
                outcome.status, outcome.reason = failure
            elif dead:
                task, code = dead[0]
                if code == -signal.SIGALRM:
                    outcome.status, outcome.reason = "hung", f"rank {task.rank} made no progress for {task.timeout:g} s"
                else:
                    said = _last_words(Path(task.folder) / f"workerlog.{task.rank}")
                    outcome.status, outcome.reason = (
                        "build failed",
                        f"rank {task.rank} ended with status {code}: {said}",
                    )
        return outcomes


@contextlib.contextmanager
def fork_server(environment: Environment, mode: str) -> Iterator[ForkServer]:
    server = ForkServer(environment, mode)
    try:
        yield server
    finally:
        server.close()


def _launch_command(environment: Environment, task: Task, cluster: Cluster, task_file: Path) -> list[str]:
    master, local_ranks = cluster.master, task.ranks // cluster.nodes
    if master is None:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            master = f"127.0.0.1:{probe.getsockname()[1]}"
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
        _end(process, set(ranks.values()))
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
            {rank for rank, found in ranks.items() if not _is_alive(found)},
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
                f"rank {silent[0]} was killed or died: {_last_words(logs / f'workerlog.{silent[0] % count}')}",
            )
        if reader.of_kind("failed"):
            time.sleep(_SETTLE_SECONDS)
            reader.poll()
            return failure_of(reader)
        if len(ended & started) == count:
            return None
        if launcher_ended:
            return "crashed", f"the launcher ended before its ranks: {_last_words(logs.parent / 'launch.log')}"
        if time.monotonic() - last_news > (
            task.timeout if len(started) == count else max(task.timeout, _START_SECONDS)
        ):
            return "hung", _describe_hang(task, reader, ranks)
        time.sleep(_POLL_SECONDS)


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
