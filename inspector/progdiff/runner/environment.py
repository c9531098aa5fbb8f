"""The Python that hosts the ranks: which Paddle it has, and which devices."""

import json
import os
import platform
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from progdiff.errors import ProgdiffError

BOOT = str(Path(__file__).parent / "worker" / "boot.py")
_PROBE_SECONDS = 120


@dataclass(frozen=True)
class Environment:
    python: str
    paddle: str
    has_cuda_build: bool

    @property
    def is_paddle_3(self) -> bool:
        return not self.paddle.startswith(("1.", "2."))

    def count_gpus(self) -> int:
        if not self.has_cuda_build or not (shutil.which("nvidia-smi") or os.path.exists("/dev/nvidiactl")):
            return 0
        answer = _ask(self.python, "count-gpus").split()
        return int(answer[-1]) if answer and answer[-1].isdecimal() else 0

    def choose_device(self, wanted: str, ranks: int) -> str:
        gpus = 0 if wanted == "cpu" else self.count_gpus()
        if wanted == "gpu" and gpus < ranks:
            raise ProgdiffError(f"--device gpu needs {ranks} GPU(s), and this Paddle sees {gpus}; use --device cpu")
        return "gpu" if gpus >= ranks else "cpu"

    def variables(self, mode: str, device: str, is_local: bool = True) -> dict[str, str]:
        # A launcher's variables, left over in this shell, would override ours.
        variables = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith("PADDLE_") or name.endswith("_HOME")
        }
        variables["PYTHONUNBUFFERED"] = "1"
        if is_local:
            loopback = "lo0" if sys.platform == "darwin" else "lo"
            variables |= {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
            variables = {
                name: value for name, value in variables.items() if name.lower() not in ("http_proxy", "https_proxy")
            }
        if device == "cpu":
            variables |= {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": variables.get("OMP_NUM_THREADS", "1")}
        if mode == "static" and self.is_paddle_3:
            variables["FLAGS_enable_pir_api"] = "0"
        return variables


def _ask(python: str, question: str) -> str:
    try:
        return subprocess.run(
            [python, BOOT, question], capture_output=True, text=True, timeout=_PROBE_SECONDS, stdin=subprocess.DEVNULL
        ).stdout
    except (OSError, subprocess.TimeoutExpired) as error:
        raise ProgdiffError(f"{python}: cannot be run: {getattr(error, 'strerror', None) or error}") from None


def find_environment(python: str | None) -> Environment:
    """`python` is an interpreter or a virtual environment's folder; the default is this one."""
    given = python or sys.executable
    path = os.path.join(given, "bin", "python") if os.path.isdir(given) else shutil.which(given) or given
    try:
        found = json.loads(_ask(path, "probe").splitlines()[-1])
    except (IndexError, ValueError):
        raise ProgdiffError(f"{given}: not a Python 3.10 or later") from None
    if tuple(found["python"]) < (3, 10):
        raise ProgdiffError(f"{given}: not a Python 3.10 or later")
    if not found["importable"]:
        extra = "gpu" if (sys.platform, platform.machine()) == ("linux", "x86_64") else "cpu"
        raise ProgdiffError(
            f"Paddle is not installed for {path}: in progdiff's checkout run `pip install '.[{extra}]'` "
            f"(the progdiff[{extra}] extra), or point --python at an environment that has it"
        )
    version = found.get("version", "0.0.0")  # a build from source has no metadata
    if version.startswith(("1.", "2.0", "2.1", "2.2", "2.3", "2.4")):
        raise ProgdiffError(f"{path} has Paddle {version}; building needs 2.6 or later, though its dumps can be read")
    return Environment(os.path.abspath(path), version, found.get("cuda", True))
