"""What a worker is asked to do."""

import json
import os
import signal
import socket
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from progdiff.ir.run import Settings
from progdiff.recording.experiments import Experiment

#: The settings of DistributedStrategy that belong to no strategy are under this name.
GENERAL = "fleet"
#: Unless the number of steps is given, a run goes on until it has made this many updates, or this many steps.
UPDATES_WANTED, MOST_STEPS = 2, 500
#: A single script is then watched for so much longer, up to this step.
SPARE_SECONDS, LAST_SPARE_STEP = 2, 200
#: The runner asks a rank for its stack with this signal. Scripts have their own uses for SIGUSR1 and SIGALRM.
STACK_SIGNAL = getattr(signal, "SIGRTMAX", signal.SIGUSR2)


@dataclass
class Task:
    #: resolve, survey, build, train, reference or try_devices; or shell, for a shell script up to its job
    action: str
    #: Where dumps go. Events and Paddle's own files go in its `work` subfolder.
    folder: str
    #: The script, or `-m` and a module, with its arguments; and its folder if that is not the work folder.
    script: list[str] = field(default_factory=list)
    directory: str | None = None
    #: `auto` lets the script's first step decide.
    mode: str = "auto"
    #: These are switched on, and unless the script's own are kept, the rest are switched off.
    strategies: list[str] = field(default_factory=list)
    keeps_written: bool = False
    settings: Settings = field(default_factory=dict)
    ranks: int = 2
    #: None under paddle.distributed.launch, which says it in the environment.
    rank: int | None = None
    #: Whether the rank only pretends to have peers.
    is_alone: bool = False
    steps: int = 0
    #: Whether it goes on past `steps` until there have been enough updates.
    waits_for_updates: bool = False
    #: And for how long after that, while its steps are quick.
    spare_seconds: float = 0
    #: Whether the user's code runs, and if so whether it writes for real.
    runs_users_code: bool = False
    in_place: bool = False
    #: Whether it may change what is on servers.
    network: bool = False
    #: The folders of earlier downloads: this command's, and those that last.
    kept_downloads: list[str] = field(default_factory=list)
    #: Which of a shell script's calls of Python is its job, if that is known.
    job_number: int | None = None
    #: If there is one, the files and variables that the script looks at are reported, as digests with this salt.
    salt: str = ""
    #: The environment's secrets. They do not go through Paddle's launcher, which would log them.
    secret_variables: dict[str, str] = field(default_factory=dict, repr=False)
    #: This machine's addresses, if the job has several.
    addresses: list[str] = field(default_factory=list)
    #: The folder of an earlier task, whose changes to the files this one begins with.
    files_from: str | None = None
    #: The process id of the guard that the ranks put themselves under.
    guard: int | None = None
    #: Where the ranks of one machine listen for each other, and what they say to be let in.
    channel: str = ""
    password: str = field(default="", repr=False)
    #: The port of Paddle's own store, on CPUs. It is opened only for what Paddle exchanges from C++.
    store_port: int | None = None
    #: Under `--shapes-only`, the path of the library that makes Paddle's kernels compute nothing.
    hollow_kernels: str | None = None
    device: str = "cpu"
    timeout: float = 180
    profile: bool = True
    equivalence: bool = True
    experiment: Experiment = field(default_factory=Experiment)
    #: For one card: the folder of the job's start whose tape it reads.
    tape_from: str = ""
    #: For a restart: the files that the start before it has left.
    checkpoint_files: list[str] = field(default_factory=list)
    #: For `resolve`: the model, and each setting as (the strategy that it was written on, key, value, is it shared).
    model: str = ""
    given: list[tuple[str, str, Any, bool]] = field(default_factory=list)
    #: For a build that tries a setting: only the main and startup programs are dumped, and this one is cleared.
    is_trial: bool = False
    left_out: tuple[str, str] | None = None

    @property
    def trains(self) -> bool:
        return self.action in ("train", "reference")

    @property
    def is_one_card(self) -> bool:
        """Whether the script sees a job of one rank, however many copies of it are started."""
        return self.action == "reference" and self.mode == "eager"

    @property
    def has_private_files(self) -> bool:
        return self.runs_users_code and not self.in_place

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @staticmethod
    def of(fields: dict[str, Any]) -> "Task":
        return replace(Task(**fields), experiment=Experiment(**fields["experiment"]))


def backend_of(device: str) -> str:
    return "nccl" if device == "gpu" else "stand-in"


def free_port(host: str) -> int:
    with socket.socket() as probe:
        probe.bind((host, 0))
        return int(probe.getsockname()[1])


def work_folder(folder: str | Path) -> Path:
    path = Path(folder) / "work"
    path.mkdir(parents=True, exist_ok=True)
    return path


def write_whole(path: Path, content: str | bytes) -> None:
    """Write a file so that it is either absent or complete."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    partial.write_bytes(content.encode() if isinstance(content, str) else content)
    partial.replace(path)
