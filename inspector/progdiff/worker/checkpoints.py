"""Notes when a script saves a checkpoint, and whether it reads one when it is started again."""

import os
import sys
from functools import partial
from typing import Any

import paddle

from progdiff.recording.records import Checkpoint
from progdiff.worker.patches import wrap
from progdiff.worker.watch import Mode, Watch


def _save(watch: Watch, modes: list[Mode], save: Any, /, *arguments: Any, **options: Any) -> Any:
    result = save(*arguments, **options)
    watch.rank.record(Checkpoint(watch.mode.steps_done() if watch.mode else 0))
    for mode in modes:
        mode.see_save(next(iter((*arguments, *options.values()))))
    return result


def _see_open(watch: Watch, checkpoint: set[str], event: str, arguments: Any) -> None:
    if event != "open":
        return
    path, _, flags = arguments
    is_read = isinstance(path, (str, os.PathLike)) and flags & os.O_ACCMODE == os.O_RDONLY
    if is_read and not watch.rank.has_stepped and os.path.realpath(path) in checkpoint:
        watch.rank.tell(has_loaded=True)


def watch_checkpoints(watch: Watch, modes: list[Mode]) -> None:
    savers = {paddle: "save", paddle.static: "save", paddle.distributed.io: "save_persistables"}
    if hasattr(paddle.distributed, "save_state_dict"):
        savers[paddle.distributed] = "save_state_dict"
    for owner, name in savers.items():
        wrap(owner, name, partial(_save, watch, modes))
    if checkpoint := set(watch.rank.task.checkpoint_files):
        sys.addaudithook(partial(_see_open, watch, checkpoint))
