"""Whether GPUs can be used, found by using them: a wheel may count devices that it has no code or libraries for."""

import os
import re
import shutil
import subprocess
import tempfile
from dataclasses import dataclass

from progdiff.errors import ProgdiffError
from progdiff.protocol.task import Task
from progdiff.runner.cluster import Cluster
from progdiff.runner.environment import Environment
from progdiff.runner.guarding import guarded
from progdiff.runner.launcher import launch

_TRIAL_SECONDS = 90
_PADDLE_3_ON_GPUS = (
    "install paddlepaddle-gpu 3 for your CUDA release from Paddle's own index, as its installation guide says, into a "
    "new environment, and pass that as --python"
)
#: What an error says, and what mends it. The first that fits counts.
_REMEDIES = (
    (r"no kernel image|not compatible with|compute capability|invalid device function|\(209\)", _PADDLE_3_ON_GPUS),
    (r"driver", "install or update the NVIDIA driver, until `nvidia-smi` and `paddle.utils.run_check()` both work"),
    (r"out of memory|ResourceExhausted", "free the GPU's memory, or pick others with CUDA_VISIBLE_DEVICES"),
    (
        r"lib(cudnn|cublas|nccl)\S*\.so|Cannot load cudnn|dynamic library",
        "conda install -c conda-forge cudatoolkit=11.8 'cudnn=8' nccl && export LD_LIBRARY_PATH=$CONDA_PREFIX/lib",
    ),
    (r"nccl", "run again with NCCL_DEBUG=INFO; if the GPUs cannot reach each other, export NCCL_P2P_DISABLE=1"),
)


@dataclass(frozen=True)
class Gpu:
    #: As CUDA_VISIBLE_DEVICES names it.
    id: str
    description: str


@dataclass(frozen=True)
class Obstacle:
    reason: str
    remedy: str


def list_gpus(visible_devices: str | None = None) -> list[Gpu]:
    """The GPUs that the driver lists and CUDA_VISIBLE_DEVICES leaves."""
    if not shutil.which("nvidia-smi"):
        return []
    try:
        listed = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=_TRIAL_SECONDS).stdout
    except (OSError, subprocess.TimeoutExpired):
        return []
    names = dict(re.findall(r"^GPU (\d+): (.*?)(?: \(UUID.*)?$", listed, re.MULTILINE))
    visible = (visible_devices or os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(names))).split(",") if names else []
    return [Gpu(name, names.get(name, "GPU")) for name in visible if name in names or name.startswith(("GPU-", "MIG-"))]


def remedy_for(reason: str) -> str:
    found = (remedy for pattern, remedy in _REMEDIES if re.search(pattern, reason, re.IGNORECASE))
    return next(found, "`python -c 'import paddle; paddle.utils.run_check()'` shows Paddle's whole error")


def try_devices(environment: Environment, device: str, ranks: int, gpus: list[Gpu]) -> Obstacle | None:
    """Run a matrix product, a convolution and an all-reduce on ranks of their own, which may crash freely."""
    if device == "gpu" and not environment.has_cuda_build:
        remedy = _PADDLE_3_ON_GPUS if environment.is_paddle_3 else "pip uninstall paddlepaddle && pip install '.[gpu]'"
        return Obstacle(f"Paddle {environment.paddle} here is a CPU build", remedy)
    with tempfile.TemporaryDirectory() as folder:
        trial = Task("try_devices", folder, ranks=ranks, device=device, timeout=_TRIAL_SECONDS)
        with guarded(trial, []) as (task, guard):
            chosen = ",".join(gpu.id for gpu in gpus)
            try:
                outcome = launch(environment, task, guard, Cluster(), lambda events: None, chosen)
            except ProgdiffError as error:
                reason, _, remedy = str(error).rpartition(". ")
                return Obstacle(reason or remedy, remedy)
    if outcome.status is None:
        return None
    tried = outcome.reader.of_kind("trying")
    reason = f"{tried[-1]['what'] if tried else 'starting Paddle'} failed: {outcome.reason}"
    return Obstacle(reason, remedy_for(reason))


def choose_device(environment: Environment, wanted: str, ranks: int) -> tuple[str, str | None]:
    """`cpu` or `gpu`; and if there are GPUs that are not used, why."""
    gpus = [] if wanted == "cpu" else list_gpus(dict(environment.given).get("CUDA_VISIBLE_DEVICES"))
    if len(gpus) < ranks:
        if wanted == "gpu":
            raise ProgdiffError(
                f"--device gpu needs as many GPUs as ranks, {ranks}, and there are {len(gpus)}; use --device cpu"
            )
        return "cpu", f"{ranks} ranks need {ranks} GPUs, and this machine has {len(gpus)}" if gpus else None
    obstacle = try_devices(environment, "gpu", ranks, gpus[:ranks])
    if obstacle and wanted == "gpu":
        raise ProgdiffError(f"--device gpu: {obstacle.reason}. To mend it: {obstacle.remedy}")
    return ("cpu", f"{obstacle.reason} (`progdiff doctor` says more)") if obstacle else ("gpu", None)
