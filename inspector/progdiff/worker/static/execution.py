"""Carries out a script's call to `Executor.run`: on GPUs as it stands, and on CPUs on a copy with stand-ins."""

import importlib
import os
from typing import Any

import numpy as np
import paddle

from progdiff.ir.flow import flow_of
from progdiff.ir.kinds import COMMUNICATION, MARKERS, SETUP, Kind
from progdiff.worker import patches, workarounds
from progdiff.worker.compat import IS_PADDLE_2_4, IS_PADDLE_3
from progdiff.worker.failures import CannotRun, lacks_kernel
from progdiff.worker.gpu import transfers
from progdiff.worker.rank import Rank
from progdiff.worker.scopes import tensor_in
from progdiff.worker.static import half
from progdiff.worker.static.cpu import OnCpu, Rings
from progdiff.worker.static.programs import ScriptProgram
from progdiff.worker.static.rewriting import WITHOUT_COMMUNICATION, Feed, plain_run

_PIPELINE_FLAG = (
    "outside progdiff, launch this pipeline with FLAGS_new_executor_micro_batching=false, or Paddle 2.6 runs the "
    "unsplit program on every rank"
)
_FED_PIPELINE = "Paddle's pipeline trainer takes no feed", "Use DataLoader.from_generator(iterable=False)"


class Call:
    """The arguments of one `Executor.run`."""

    def __init__(self, executor: Any, program: Any, given: dict[str, Any]) -> None:
        self.executor, self.program = executor, program
        self.given = {name: value for name, value in given.items() if name != "self"}
        self.scope = given.get("scope") or paddle.static.global_scope()
        feed = given.get("feed") or {}
        self.feed: Feed = feed[0] if isinstance(feed, (list, tuple)) else feed
        fetch, self._optimize_ops = executor._split_optimize_ops_in_fetch_list(
            executor._check_fetch_list(given.get("fetch_list"))
        )
        self.fetch: list[str] = [getattr(var, "name", var) for var in fetch]
        self._is_pruned = bool(given.get("use_prune") or self._optimize_ops)

    def program_key(self) -> object:
        pruned_to = (*self.feed, "", *self.fetch, len(self._optimize_ops)) if self._is_pruned else None
        return self.program.desc.cached_hash_str(), pruned_to

    def pruned(self) -> Any:
        """The program that really runs."""
        return (
            self.executor._prune_program(self.program, self.feed, self.fetch, self._optimize_ops)
            if self._is_pruned
            else self.program
        )

    def fetched_from(self, program: ScriptProgram) -> list[str]:
        """A pipeline stage returns only what it has."""
        return [name for name in self.fetch if not program.is_pipeline or name in flow_of(program.ir).vars]

    def micro_batches(self, program: ScriptProgram) -> list[Feed]:
        count = program.micro_batches
        if count == 1 or not self.feed:
            return [self.feed] * count
        parts = [np.array_split(np.array(values), count) for values in self.feed.values()]
        return [dict(zip(self.feed, found)) for found in zip(*parts)]


class Execution:
    def __init__(self, rank: Rank) -> None:
        self.rank, self.task, self._rings = rank, rank.task, Rings(rank)
        self._on_cpu = self.task.device == "cpu"
        #: A rank that is alone would wait for its peers in vain.
        self._makes_no_rings = self._on_cpu or self.task.is_alone
        #: Whether the script or its shell hands pipelines to their trainer, once there is one.
        self._has_pipeline_flag: bool | None = None
        self._half_weights: dict[ScriptProgram, list[str]] = {}

    def install(self) -> None:
        if self._makes_no_rings:
            workarounds.skip_waiting_for_ranks(self.rank)
        patches.wrap(paddle.distributed, "init_parallel_env", self._init_parallel_env)
        patches.wrap(paddle.distributed, "new_group", self._new_group)
        if not IS_PADDLE_3 and not IS_PADDLE_2_4:
            groups = importlib.import_module("paddle.distributed.auto_parallel.static.process_group")
            patches.wrap(groups.ProcessGroup, "instantiate", self._instantiate)

    def _instantiate(self, instantiate: Any, group: Any) -> None:
        """`auto.Engine` makes its rings in this way."""
        if not group._is_instantiate and self.rank.number in group.ranks:
            self._made_in_python(group.id, list(group.ranks))
        group._is_instantiate = group._is_instantiate or self._makes_no_rings
        instantiate(group)

    def _made_in_python(self, ring: int, members: list[int]) -> None:
        self.rank.tell(python_rings=[(ring, members)])
        if self._on_cpu and not self.task.is_alone:
            self._rings.connect(ring, members)

    def _init_parallel_env(self, initialise: Any, *arguments: Any, **options: Any) -> Any:
        if paddle.in_dynamic_mode():
            return initialise(*arguments, **options)
        self._made_in_python(0, list(range(self.task.ranks)))
        return None if self._makes_no_rings else initialise(*arguments, **options)

    def _new_group(self, new_group: Any, *arguments: Any, **options: Any) -> Any:
        if paddle.in_dynamic_mode():
            return new_group(*arguments, **options)
        module = vars(importlib.import_module("paddle.distributed.collective"))
        core = module["core"]
        module["core"] = workarounds.CoreWithCuda() if self._makes_no_rings else core
        try:
            group = new_group(*arguments, **options)
        finally:
            module["core"] = core
        if self.rank.number in group.ranks:
            self._made_in_python(group.id, sorted(group.ranks))
        return group

    def prepare(self, program: ScriptProgram) -> None:
        """Once for each program, before it first runs."""
        rank, ops = self.rank, flow_of(program.ir).ops
        if program.whole is not program.own and self._has_pipeline_flag is None:
            self._has_pipeline_flag = os.environ.get(workarounds.PIPELINE_FLAG, "1") not in ("1", "True", "true")
        if program.whole is not program.own and not self._on_cpu:
            workarounds.hand_pipelines_to_their_trainer(rank)
        if program.is_pipeline and self.task.directory and not self._has_pipeline_flag:
            rank.tell(notes=[_PIPELINE_FLAG])
        if not self._on_cpu:
            if program.is_pipeline:
                rank.tell(loss_is_of_last_micro_batch=True)
            return
        if self.task.is_alone:
            program.stand_ins.append(WITHOUT_COMMUNICATION)
        else:
            workarounds.run_ops_in_program_order(rank)
            workarounds.stand_in_for_nccl_ops(rank)
            self._rings.connect_those_of(program.ir)
        if any(
            op.kind in COMMUNICATION | SETUP | MARKERS | {Kind.SPLIT_INPUT} or op.attrs.get("op_device") for op in ops
        ):
            program.stand_ins.append(OnCpu(self._rings, program.ir, program.name))
        if names := half.half_variables(program.ir):
            workarounds.emulate_half_precision(rank)
            program.stand_ins.append(half.EmulateHalf(program.ir))
            self._half_weights[program] = [name for name in names if name in flow_of(program.ir).persistent]
            if program.is_training:
                rank.note_emulation()

    def widen_weights(self, program: ScriptProgram, scope: Any) -> None:
        for tensor in filter(None, (tensor_in(scope, name) for name in self._half_weights.get(program, ()))):
            half.widen(tensor)

    def run(self, program: ScriptProgram, call: Call, extra: list[str]) -> Any:
        """What the script's call returns, and then the `extra` variables."""
        fetch = call.fetched_from(program) + extra
        try:
            if self._on_cpu:
                values = self._run_on_cpu(program, call, fetch)
                transfers.synchronise(self.rank)
                return values
            if program.is_pipeline and call.feed:
                raise CannotRun(*_FED_PIPELINE)
            # Without the cache, a pipeline would get another fetch op on every step.
            cache = {"use_program_cache": True} if program.is_pipeline else {}
            written = call.executor._check_fetch_list(call.given.get("fetch_list"))
            return plain_run(call.executor, **call.given | {"fetch_list": written + extra} | cache)
        except Exception as error:
            if self.task.is_alone and program.name == "startup":
                return []  # some initialisers have only GPU kernels, and a dump needs no values
            if isinstance(error, CannotRun) or (self._on_cpu and lacks_kernel(error)):
                self.rank.fail(error)  # this is no error of the script's, for it to catch
            raise

    def _run_on_cpu(self, program: ScriptProgram, call: Call, fetch: list[str]) -> Any:
        program.set_learning_rate(call.scope, call.executor.place, program.learning_rate())
        if program in self._half_weights:
            self.widen_weights(program, call.scope)
            call.feed = {name: _widened(values) for name, values in call.feed.items()}
        if program.is_pipeline:
            if call.feed and not program.steps:
                declared = {flow_of(program.ir).var(name).shape for name in call.feed}
                if not declared.isdisjoint(np.asarray(values).shape for values in call.feed.values()):
                    raise CannotRun(*_FED_PIPELINE)  # the feed is just one micro-batch
                self.rank.tell(notes=[f"its feed was divided into micro-batches, though on GPUs {_FED_PIPELINE}"])
            return program.on_cpu.run(call.executor, call.scope, call.micro_batches(program), fetch) or None
        runnable = program.on_cpu.sections[0].program if program.stand_ins else program.own
        return_numpy = call.given.get("return_numpy", True)
        return plain_run(call.executor, runnable, dict(call.feed), fetch, scope=call.scope, return_numpy=return_numpy)


def _widened(values: Any) -> Any:
    return np.array(values).astype("float32") if np.array(values).dtype == np.float16 else values
