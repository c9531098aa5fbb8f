"""Only a static script can be built by one rank alone. An eager one is stopped as soon as it shows itself."""

from typing import Any

import paddle
from paddle.distributed import fleet

from progdiff.worker import patches
from progdiff.worker.compat import IS_PADDLE_2_4, core
from progdiff.worker.failures import CannotRun
from progdiff.worker.rank import Rank


class AskForPeers:
    def __init__(self, rank: Rank) -> None:
        self._rank, self._has_groups = rank, False
        patches.wrap(paddle.distributed, "init_parallel_env", self._connect)
        patches.wrap(fleet, "init", self._init)
        patches.assign(core.eager, "run_backward", self._stop)

    def _stop(self, *arguments: Any, **options: Any) -> None:
        if IS_PADDLE_2_4:
            self._rank.fail(
                CannotRun("with Paddle 2.4, progdiff builds static scripts only", "Point --python at a later one")
            )
        self._rank.leave("needs peers")

    def _connect(self, function: Any, *arguments: Any, **options: Any) -> Any:
        if paddle.in_dynamic_mode() and self._rank.task.ranks > 1:
            self._stop()
        return function(*arguments, **options)

    def _init(self, function: Any, *arguments: Any, **options: Any) -> Any:
        # Many static scripts call this before `enable_static`. An eager one shows itself at its next call.
        if not paddle.in_dynamic_mode() or self._rank.task.ranks == 1:
            return function(*arguments, **options)
        for name in ("get_hybrid_communicate_group", "distributed_model"):
            patches.wrap(fleet, name, self._connect)
        self._has_groups = True
        paddle.enable_static()
        try:
            return function(*arguments, **options)
        finally:
            paddle.disable_static()

    def at_script_error(self) -> None:
        if self._has_groups and paddle.in_dynamic_mode():
            self._rank.leave("needs peers")
