"""Runs a user's script as one rank, and stops it at its first training step."""

import os
import runpy
import sys
from functools import wraps
from typing import Any

import paddle
from paddle.distributed import fleet

from progdiff.ir.kinds import Kind, kind_of
from progdiff.runner.protocol import work_folder
from progdiff.runner.worker import exchange, workarounds
from progdiff.runner.worker.rank import Rank
from progdiff.runner.worker.static import programs
from progdiff.runner.worker.static.lowering import as_ir, without_communication
from progdiff.strategies.registry import all_strategies


class Capture:
    """Static programs are built by each rank alone. Eager and PIR scripts need their peers, and say so."""

    def __init__(self, rank: Rank) -> None:
        self.rank, self.is_alone = rank, rank.task.rank is not None
        self.main: Any = None
        self.startup: Any = None
        rank.facts |= {
            "paddle": paddle.__version__,
            "requested": [],
            "settings": {},
            "optimizer": None,
            "mode": "static",
        }

    def finish(self) -> None:
        """Leave at once: the script may loop for ever, catch any exception, and own worker processes."""
        self.rank.report_built()
        if not self.is_alone:
            exchange.collect_files(self.rank)
        self.rank.leave("finished")

    def watch_static(self) -> None:
        workarounds.prepare_to_build_without_gpu(self.rank, pipeline=True)
        minimize, run = fleet.Fleet.minimize, paddle.static.Executor.run

        @wraps(minimize)
        def observed_minimize(
            owner: Any, loss: Any, startup_program: Any = None, *arguments: Any, **options: Any
        ) -> Any:
            if paddle.in_dynamic_mode() or not isinstance(loss, paddle.static.Variable):
                return minimize(owner, loss, startup_program, *arguments, **options)
            strategy, optimizer = owner._user_defined_strategy, owner.user_defined_optimizer
            # Fused all-reduce is on by default, so it is nobody's request.
            requested = [
                name
                for name, found in all_strategies().items()
                if found.meta_optimizer and getattr(strategy, name, False) is True
            ]
            settings = {name: _plain(getattr(strategy, f"{name}_configs", {})) for name in requested}
            settings["fleet"] = {
                "gradient_scale_configs.scale_strategy": strategy.gradient_scale_configs["scale_strategy"]
            }
            self.rank.facts |= {"requested": requested, "settings": settings, "optimizer": type(optimizer).__name__}
            self.main, self.startup = loss.block.program, startup_program or paddle.static.default_startup_program()
            directory = os.getcwd()
            os.chdir(work_folder(self.rank.task.folder))  # sharding writes files where it runs
            try:
                return programs.observe_minimize(
                    self.rank,
                    lambda: minimize(owner, loss, startup_program, *arguments, **options),
                    loss,
                    optimizer,
                    strategy,
                    requested,
                )
            finally:
                os.chdir(directory)

        def observed_run(executor: Any, program: Any = None, *arguments: Any, **options: Any) -> Any:
            given = getattr(program, "_program", program) or paddle.static.default_main_program()
            if not hasattr(given, "desc"):
                if any(kind_of(op.name()) is Kind.UPDATE for op in given.global_block().ops):
                    self.rank.facts["mode"] = "pir"
                    self.rank.write("main_program.txt", str(given))
                    self.rank.write("startup_program.txt", str(self.startup or paddle.static.default_startup_program()))
                    self.finish()
                self.startup = self.startup or given
                return run(executor, program, *arguments, **options)
            own = programs.own_programs(given, given)
            if any(op.kind in (Kind.GRADIENT, Kind.UPDATE) for op in as_ir(own[0]).live_ops()):
                programs.dump(self.rank, given, self.startup or paddle.static.default_startup_program())
                self.finish()
            self.startup = self.startup or given
            try:
                return run(executor, without_communication(own[1]), *arguments, **options)
            except Exception:
                if given is not self.startup:
                    raise
                return []  # some initialisers have only GPU kernels, and the dump needs no values

        fleet.Fleet.minimize = observed_minimize
        paddle.static.Executor.run = paddle.static.Executor.train_from_dataset = observed_run

    def ask_for_peers(self) -> None:
        def stop(*arguments: Any, **options: Any) -> None:
            self.rank.leave("needs peers")

        initialise = paddle.distributed.init_parallel_env
        workarounds.replace_everywhere(
            initialise,
            lambda *arguments, **options: stop() if paddle.in_dynamic_mode() else initialise(*arguments, **options),
        )
        paddle.base.core.eager.run_backward = stop
        if workarounds.IS_PADDLE_3:
            paddle.distributed.ProcessMesh.__init__ = stop

    def watch_pir(self) -> None:
        from progdiff.runner.worker.pir import cpu
        from progdiff.runner.worker.pir import programs as pir_programs

        cpu.prepare(self.rank, connect=False)

        def first_step(model: Any, *arguments: Any) -> None:
            if model._mode != "train":
                raise RuntimeError("capture records training, and the script calls its DistModel in another mode first")
            strategy = model._engine._strategy
            requested = [
                name
                for name in ("gradient_merge", "recompute", "amp", "sharding", "pipeline")
                if getattr(strategy, name).enable
            ]
            self.rank.facts |= {
                "mode": "pir",
                "requested": requested,
                "optimizer": type(model._engine._optimizer).__name__,
            }
            pir_programs.dump(self.rank, model._engine)
            self.finish()

        paddle.distributed.DistModel.__call__ = first_step

    def watch_eager(self) -> None:
        from progdiff.runner.worker.eager import cpu
        from progdiff.runner.worker.eager.recorder import Recorder

        cpu.prepare(self.rank)
        cpu.fuse_tensors_in_host_memory(self.rank)

        def after_update() -> None:
            self.rank.facts["mode"] = "eager"
            self.rank.write("main_program.trace", recorder.stop())
            self.finish()

        recorder, call, train_batch = (
            Recorder(after_update),
            paddle.nn.Layer.__call__,
            fleet.meta_parallel.PipelineParallel.train_batch,
        )

        def starting(function: Any) -> Any:
            @wraps(function)
            def start_then_call(*arguments: Any, **options: Any) -> Any:
                if not recorder.is_recording and paddle.in_dynamic_mode() and paddle.is_grad_enabled():
                    recorder.start()
                return function(*arguments, **options)

            return start_then_call

        paddle.nn.Layer.__call__, fleet.meta_parallel.PipelineParallel.train_batch = (
            starting(call),
            starting(train_batch),
        )
        self.recorder = recorder


def _plain(configs: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in configs.items() if isinstance(value, (bool, int, float, str))}


def capture(rank: Rank) -> None:
    script, mode = rank.task.extra["script"], rank.task.extra["mode"]
    watcher = Capture(rank)
    workarounds.treat_cuda_places_as_cpu(rank)
    if watcher.is_alone:
        watcher.watch_static()
        watcher.ask_for_peers()
    else:
        if rank.task.ranks > 1:
            exchange.store()
        if workarounds.IS_PADDLE_3 and mode != "eager":
            watcher.watch_pir()
        watcher.watch_eager()
    os.chdir(rank.task.extra["directory"])
    sys.argv, sys.path[0:0] = script, [os.path.dirname(os.path.abspath(script[0]))]
    try:
        runpy.run_path(script[0], run_name="__main__")
    except SystemExit as ending:
        if ending.code:
            raise
    finally:
        if not watcher.is_alone and watcher.recorder.is_recording:
            watcher.recorder.stop()  # gives stderr back, for the traceback
    if watcher.main is None:
        raise RuntimeError("the script ended before any training step")
    programs.dump(rank, watcher.main, watcher.startup)
    watcher.finish()
