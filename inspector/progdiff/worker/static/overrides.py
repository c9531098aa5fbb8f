"""Puts a variant's strategy in place of the script's, where the script hands one to Fleet."""

import contextlib
import copy
import inspect
import os
from collections.abc import Iterator
from typing import Any

import paddle
from paddle.distributed import fleet

from progdiff.errors import ProgdiffError
from progdiff.ir import operands
from progdiff.ir.program import Program
from progdiff.ir.run import Settings
from progdiff.protocol.layout import Layout
from progdiff.protocol.task import GENERAL, work_folder
from progdiff.recording.experiments import MAIN
from progdiff.strategies.checkpoints import choose_checkpoints
from progdiff.strategies.registry import all_strategies
from progdiff.worker import patches, settings, workarounds
from progdiff.worker.compat import core
from progdiff.worker.passes import PassRecorder
from progdiff.worker.rank import Rank
from progdiff.worker.static import programs, selection
from progdiff.worker.static.passes import FleetPasses
from progdiff.worker.static.rewriting import as_ir

#: Fused all-reduce is on by default, so it is no switch that a variant turns off.
_SWITCHES = [name for name, found in all_strategies().items() if found.meta_optimizer and found.requestable]


def _switched_on(strategy: Any) -> list[str]:
    return [name for name in _SWITCHES if getattr(strategy, name, False) is True]


def _stages_in(forward: Program) -> int:
    devices = {str(op.attrs.get("op_device")).partition(":")[2] for op in forward.live_ops()}
    return max(sum(map(str.isdecimal, devices)), 1)


def _split_in(forward: Program, written: Any, ranks: int) -> int:
    if not any(map(operands.is_model_parallel, forward.live_ops())):
        return 1
    degrees = (written.tensor_parallel_configs["tensor_parallel_degree"], written.sharding_configs["mp_degree"])
    return int(max(degrees)) if max(degrees) > 1 else ranks


@contextlib.contextmanager
def _inside(folder: os.PathLike[str]) -> Iterator[None]:
    before = os.getcwd()
    os.chdir(folder)
    try:
        yield
    finally:
        os.chdir(before)


class Overrides:
    def __init__(self, rank: Rank) -> None:
        self.rank, self.task = rank, rank.task
        self.passes = PassRecorder(rank)
        self._fleets_passes = FleetPasses(self.passes)
        #: Fleet copies the strategy that it is handed. These are such a copy, and the script's own object.
        self._written = self._handed = fleet.DistributedStrategy()
        #: The loss, the startup program and the strategy of each call to Fleet's `minimize`.
        self.losses: list[Any] = []
        self.startup: Any = None
        self.strategy: Any = None
        self.layout = Layout(self.task.ranks)
        #: The parameters that the script named to an optimizer, if it named any.
        self.optimised: set[str] | None = None
        self._is_amp_ready = False

    def install(self) -> None:
        self._wrap("init", self._init)
        self._wrap("distributed_optimizer", self._distributed_optimizer)
        self._wrap("minimize", self._minimize)
        self._wrap("amp_init", self._amp_init)
        if self.task.action == "reference":
            patches.wrap(paddle.distributed, "split", self._unsplit)

    def _unsplit(self, split: Any, *arguments: Any, **options: Any) -> Any:
        """Paddle refuses to split a linear layer into one part."""
        given = inspect.signature(split).bind(*arguments, **options).arguments
        if given.get("num_partitions", 1) != 1:
            self.rank.tell(not_comparable="the script splits its layers even when it runs on one rank")
            self.rank.leave("finished")
        if given["operation"] != "linear":
            return split(*arguments, **options)
        return paddle.nn.Linear(*given["size"], *map(given.get, ("weight_attr", "bias_attr", "name")))(given["x"])

    @staticmethod
    def _wrap(name: str, around: Any) -> None:
        """The module `fleet` holds some methods already bound."""
        patches.wrap(fleet.Fleet, name, around)
        if hasattr(getattr(fleet, name, None), "__self__"):
            patches.assign(fleet, name, getattr(fleet.fleet, name))

    def _variant(self) -> Any:
        strategy = copy.deepcopy(self._written)
        for name in _switched_on(strategy) * (not self.task.keeps_written):
            setattr(strategy, name, False)
        for name in self.task.strategies:
            setattr(strategy, name, True)
        settings.apply(strategy, self.task.settings)
        if self.task.experiment.full_precision:
            strategy.amp = strategy.fp16_allreduce = False
        if left_out := self.task.left_out:
            message, field = settings.field_of(strategy, *left_out)
            message.ClearField(field)
        return strategy

    def _init(
        self,
        init: Any,
        owner: Any,
        role_maker: Any = None,
        is_collective: bool = False,
        strategy: Any = None,
        *rest: Any,
        **options: Any,
    ) -> Any:
        if strategy is not None:
            self._written, self._handed = copy.deepcopy(strategy), strategy
        return init(
            owner,
            role_maker,
            is_collective,
            strategy if paddle.in_dynamic_mode() else self._variant(),
            *rest,
            **options,
        )

    def _distributed_optimizer(self, wrap: Any, owner: Any, optimizer: Any, strategy: Any = None) -> Any:
        if strategy is not None:
            self._written, self._handed = copy.deepcopy(strategy), strategy
        return wrap(owner, optimizer, strategy)

    def _amp_init(self, amp_init: Any, *arguments: Any, **options: Any) -> None:
        self._is_amp_ready = True
        was_switched_off = self._written.amp and self.strategy is not None and not self.strategy.amp
        if not was_switched_off and self.task.trains:
            amp_init(*arguments, **options)

    def report_late_settings(self) -> None:
        if self.task.directory and self.task.keeps_written:
            self.rank.tell(set_too_late=tuple(settings.differing(self._handed, self._written)))

    def before_first_step(self, place: Any) -> None:
        """A script that was not written for pure half precision does not cast its weights."""
        is_added = self.strategy is not None and self.strategy.amp and not self._written.amp
        if is_added and not self._is_amp_ready and "AMPOptimizer" in selection.applied_meta_optimizers():
            fleet.fleet.amp_init(place)

    def _minimize(
        self,
        minimize: Any,
        owner: Any,
        loss: Any,
        startup_program: Any = None,
        parameter_list: Any = None,
        no_grad_set: Any = None,
    ) -> Any:
        arguments = (loss, startup_program, parameter_list, no_grad_set)
        if paddle.in_dynamic_mode() or not isinstance(loss, paddle.static.Variable):
            return minimize(owner, *arguments)
        if not owner._is_collective and self.task.ranks > 1:
            raise ProgdiffError("the script uses Fleet's parameter server mode; progdiff runs collective jobs only")
        optimizer, forward = owner.user_defined_optimizer, as_ir(loss.block.program)
        if self.task.action == "survey":
            self._report_survey(forward, loss.name)
        self.losses.append(loss)
        self.startup = self.startup or startup_program or paddle.static.default_startup_program()
        self.strategy = owner._user_defined_strategy = self._variant()
        if named := parameter_list or getattr(optimizer, "_parameter_list", None):
            self.optimised = (self.optimised or set()) | {
                getattr(found, "name", found) for found in named if not isinstance(found, dict)
            }
        if self.task.action == "reference":
            return optimizer.minimize(*arguments)
        self._choose_checkpoints(forward, loss.name)
        requested = list(dict.fromkeys([*self.task.strategies, *_switched_on(self.strategy)]))
        self._prepare(forward, requested, type(optimizer).__name__)
        with _inside(work_folder(self.task.folder)):  # sharding writes files where it runs
            return self._observe(lambda: minimize(owner, *arguments), loss, optimizer, requested)

    def _report_survey(self, forward: Program, loss: str) -> None:
        written = self._written
        self.rank.leave(
            "surveyed",
            strategies=_switched_on(written),
            settings=settings.written_in(written),
            stages=_stages_in(forward),
            split=_split_in(forward, written, self.task.ranks),
            has_checkpoints=bool(written.recompute_configs["checkpoints"]),
            can_choose_checkpoints=bool(choose_checkpoints(forward, loss)),
        )

    def _choose_checkpoints(self, forward: Program, loss: str) -> None:
        is_as_written = self.task.keeps_written and self._written.recompute
        is_given = self.strategy.recompute_configs["checkpoints"] or "checkpoints" in self.task.settings.get(
            "recompute", ()
        )
        if (
            self.strategy.recompute
            and not (is_as_written or is_given)
            and (chosen := choose_checkpoints(forward, loss))
        ):
            self.strategy.recompute_configs = {"checkpoints": chosen}
            listed = ", ".join(chosen[:6]) + f" and {len(chosen) - 6} more" * (len(chosen) > 6)
            self.rank.tell(notes=[f"the script names no checkpoints, so recompute uses {listed}"])

    def _prepare(self, forward: Program, requested: list[str], optimizer: str) -> None:
        strategy, ranks, rank = self.strategy, self.task.ranks, self.rank
        in_force: Settings = {name: dict(getattr(strategy, f"{name}_configs", {})) for name in requested}
        in_force[GENERAL] = {"gradient_scale_configs.scale_strategy": strategy.gradient_scale_configs["scale_strategy"]}
        in_force = {
            owner: {key: list(value) if hasattr(value, "extend") else value for key, value in values.items()}
            | self.task.settings.get(owner, {})
            for owner, values in in_force.items()
        }
        if strategy.pipeline:
            in_force["pipeline"]["stages"] = _stages_in(forward)
        shards = strategy.sharding_configs["sharding_degree"] if strategy.sharding else 1
        self.layout = Layout(ranks, _split_in(forward, strategy, ranks), min(shards, ranks), _stages_in(forward))
        written = settings.written_in(self._written) if self.task.directory else {}
        # A switch that was set to False is off on purpose.
        forgotten = {name for name in written.keys() & _SWITCHES if not self._written.strategy.HasField(name)}
        rank.tell(
            requested=tuple(requested),
            settings=in_force,
            optimizer=optimizer,
            written_settings={owner: values for owner, values in written.items() if owner in (*requested, GENERAL)},
            switched_off={name: list(written[name]) for name in forgotten - set(requested) if self.task.keeps_written},
        )
        if self.task.device == "cpu" and strategy.pipeline:
            workarounds.build_pipeline_without_gpu(rank)
        if not core.is_compiled_with_cuda():
            workarounds.write_nccl_setup_on_cpu_wheel(rank)

    def _observe(self, minimize: Any, loss: Any, optimizer: Any, requested: list[str]) -> Any:
        """Call Fleet's `minimize`, and record the program before it and what it selected."""
        main, rank = loss.block.program, self.rank
        if rank.number == 0 and len(self.losses) == 1 and not self.task.is_trial:
            rank.write("original_main_program.txt", str(main))
            rank.write("test_main_program.txt", str(main.clone(for_test=True)))
        if self.task.experiment.kind == MAIN and not self.task.is_trial:
            self._fleets_passes.follow(main)
        try:
            result = minimize()
        except Exception:
            programs.dump(rank, "main", main)
            programs.dump(rank, "startup", self.startup)
            raise
        finally:
            rank.tell(meta_optimizers=tuple(selection.applied_meta_optimizers()))
        # Asking Fleet builds optimizers, which must not use up the script's generated names.
        with paddle.utils.unique_name.guard():
            rank.tell(not_selected=selection.explain(requested, loss, optimizer, self.strategy))
        return result
