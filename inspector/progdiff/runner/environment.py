"""The Python that hosts the ranks, and which Paddle it has."""

import json
import os
import platform
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from progdiff.errors import ProgdiffError
from progdiff.protocol.catalogue import INSTALL_PADDLE_2_4

BOOT = str(Path(__file__).parents[1] / "boot.py")
_PROBE_SECONDS = 120
#: These override the flags of Paddle's launcher, or are a rank's identity in another job.
_LAUNCHER_VARIABLES = re.compile(
    r"PADDLE_(MASTER|DEVICES|NNODES|RUN_MODE|LOG_\w+|SORT_IP|NPROC_PER_NODE|JOB_ID|RANK\w*|MAX_RESTART|ELASTIC_\w+|IPS"
    r"|P?SERVERS?_\w+|TRAINERS?(_\w+)?|GLOO_\w+|WITH_GLOO|(START_)?PORT|CURRENT_ENDPOINT|(GLOBAL|LOCAL)_(RANK|SIZE)"
    r"|AUTO_(PARALLEL|TUNER|CLUSTER)\w*|WORKERS_\w+)|POD_IP|POD_NAME|DISTRIBUTED_TRAINER_ENDPOINTS|MASTER_(ADDR|PORT)"
)


@dataclass(frozen=True)
class Environment:
    python: str
    paddle: str
    has_cuda_build: bool
    numpy: str = "0"
    #: The name and release of each installed package.
    packages: tuple[str, ...] = ()
    #: The variables that the user's command sets.
    given: tuple[tuple[str, str], ...] = ()

    @property
    def release(self) -> tuple[int, ...]:
        """Major and minor. A build from source is 0.0, and is taken for the newest."""
        found = tuple(map(int, re.findall(r"\d+", self.paddle)[:2]))
        return found if any(found) else (3, 99)

    @property
    def is_paddle_3(self) -> bool:
        return self.release[0] == 3

    def _release_of(self, package: str) -> tuple[int, ...]:
        names = (re.fullmatch(rf"{package}\W+(\d+)\.(\d+).*", listed) for listed in self.packages)
        return next(((int(name[1]), int(name[2])) for name in names if name), (0, 0))

    @property
    def package_problems(self) -> dict[str, str]:
        """What this Paddle cannot stand of the packages beside it, by a pattern for the error that it then gives."""
        problems, mend = {}, f"To mend it: {self.python} -m pip install"
        if tuple(map(int, re.findall(r"\d+", self.numpy)[:2])) >= (2, 4):
            problems["0-dimensional arrays"] = (
                f"with numpy {self.numpy}, Paddle crashes where it turns a tensor of one element into a number, as AMP "
                f"does when it lowers its loss scale. {mend} 'numpy<2.4'"
            )
        if self.release < (3, 3) and self._release_of("protobuf") >= (7, 0):
            problems["attribute of DistributedStrategy|FieldDescriptor"] = (
                f"with protobuf 7, Paddle {self.paddle} cannot read a strategy's settings. {mend} 'protobuf<7'"
            )
        return problems

    @property
    def only_builds(self) -> bool:
        """Paddle 2.4 adds its gradient all-reduce inside the GPU executor, where nothing can stand in for it."""
        return self.release == (2, 4)

    def variables(self, mode: str, device: str, is_local: bool = True) -> dict[str, str]:
        variables = os.environ | dict(self.given)
        variables = {name: value for name, value in variables.items() if not _LAUNCHER_VARIABLES.fullmatch(name)}
        variables["PYTHONUNBUFFERED"] = "1"
        if is_local:
            loopback = "lo0" if sys.platform == "darwin" else "lo"
            variables |= {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
        if device == "cpu":
            variables |= {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": variables.get("OMP_NUM_THREADS", "1")}
        if mode == "static" and self.is_paddle_3:
            variables["FLAGS_enable_pir_api"] = "0"
        if self.only_builds:  # conda puts CUDA's runtime where the wheel does not look
            own = str(Path(self.python).resolve().parents[1] / "lib")
            variables["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, (variables.get("LD_LIBRARY_PATH"), own)))
        return variables


def install_advice() -> str:
    extra = "gpu" if (sys.platform, platform.machine()) == ("linux", "x86_64") else "cpu"
    extra = extra if sys.platform == "linux" and sys.version_info < (3, 13) else "paddle3"
    return f"in progdiff's checkout run `pip install '.[{extra}]'` (the progdiff[{extra}] extra)"


def find_environment(python: str | None) -> Environment:
    """`python` is an interpreter or a virtual environment's folder; the default is this one."""
    given = python or sys.executable
    path = os.path.join(given, "bin", "python") if os.path.isdir(given) else shutil.which(given) or given
    try:
        answer = subprocess.run(
            [path, BOOT, "probe"], capture_output=True, text=True, timeout=_PROBE_SECONDS, stdin=subprocess.DEVNULL
        ).stdout
        found = json.loads(answer.splitlines()[-1])
    except (OSError, subprocess.TimeoutExpired) as error:
        raise ProgdiffError(f"{path}: cannot be run: {getattr(error, 'strerror', None) or error}") from None
    except (IndexError, ValueError):
        found = None
    if found is None or tuple(found["python"]) < (3, 10):
        raise ProgdiffError(f"{given}: not a Python 3.10 or later. For Paddle 2.4, make one: {INSTALL_PADDLE_2_4}")
    if not found["importable"]:
        raise ProgdiffError(
            f"Paddle is not installed for {path}: {install_advice()}, or point --python at an environment that has it"
        )
    environment = Environment(
        os.path.abspath(path),
        found.get("version", "0.0.0"),
        found.get("cuda", True),
        found.get("numpy", "0"),
        tuple(found["packages"]),
    )
    if not (environment.release in ((2, 4), (2, 6)) or environment.is_paddle_3):
        raise ProgdiffError(
            f"{path} has Paddle {environment.paddle}, which progdiff cannot run. It runs 2.6 "
            f"and 3, and builds with 2.4: {install_advice()}"
        )
    return environment
