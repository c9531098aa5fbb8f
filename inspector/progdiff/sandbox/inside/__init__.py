"""What runs in each Python under the guard: in the ranks, and through `site` in any that a script starts."""

import os

from progdiff.sandbox.inside import http_clients, job_signs
from progdiff.sandbox.inside.downloads import Downloads
from progdiff.sandbox.settings import PythonSettings

#: Each tracker's own switch. Their uploads are made by other programs than Python, or need a real answer.
_OFFLINE = {
    "WANDB_MODE": "offline",
    "SWANLAB_MODE": "offline",
    "NEPTUNE_MODE": "offline",
    "COMET_START_ONLINE": "0",
    "CLEARML_OFFLINE_MODE": "1",
}
#: Hugging Face's hub would otherwise download from Rust, where nothing can vouch for it.
_THROUGH_PYTHON = {"HF_HUB_DISABLE_XET": "1", "HF_HUB_ENABLE_HF_TRANSFER": "0"}


def install(settings: PythonSettings) -> None:
    if settings.looks_for_the_job:
        job_signs.watch()
    if not settings.may_reach_servers:
        os.environ.update({name: value for name, value in _OFFLINE.items() if os.environ.get(name) != "disabled"})
        os.environ.update(_THROUGH_PYTHON)
        if "://" in os.environ.get("MLFLOW_TRACKING_URI", "").removeprefix("file://").removeprefix("sqlite://"):
            del os.environ["MLFLOW_TRACKING_URI"]  # it then tracks into a local store
        http_clients.let_only_reads_out(Downloads(settings.kept_downloads, settings.new_downloads))
