"""Notes the strategies that an eager script hands to Paddle, and switches off those that a variant leaves out."""

import importlib
import traceback
from typing import Any

import paddle
from paddle.distributed import fleet

from progdiff.errors import ProgdiffError
from progdiff.ir.authors import is_users
from progdiff.protocol.catalogue import USE_SWITCHES
from progdiff.recording.experiments import REPLICAS
from progdiff.worker.compat import HAS_ONE_STAGE_PIPELINES
from progdiff.worker.eager.parameters import Parameters
from progdiff.worker.ops.tensors import mapped
from progdiff.worker.patches import wrap
from progdiff.worker.rank import Rank
from progdiff.worker.source_lines import is_shown

_DEGREES = {"mp_degree": "tensor_parallel", "pp_degree": "pipeline", "sharding_degree": "sharding"}
_LEVELS = {1: "os", 2: "os_g", 3: "p_g_os"}
_NOTHING_SLICED = (
    "sharding's stage 3 sliced nothing, since no parameter is larger than its segment_size; a larger model, or a "
    "smaller segment_size, takes other code"
)


def _module(name: str) -> Any:
    return importlib.import_module(f"paddle.{name}")


class _Unsplit(paddle.DataParallel):  # type: ignore[misc]
    """A pipeline's layers on one rank, with the pipeline's own way in."""

    micro_batches = 1

    def _loss(self, data: Any) -> Any:
        function = self._layers._loss_fn
        return (function[0] if isinstance(function, list) else function)(self(data[0]), data[1])

    def train_batch(self, data: Any, optimizer: Any, lr_scheduler: Any = None, scaler: Any = None) -> Any:
        self.train()
        loss = 0
        for at in range(self.micro_batches):
            part = mapped(lambda tensor, at=at: tensor.split(self.micro_batches)[at], data)  # type: ignore[misc]
            share = self._loss(part if self.micro_batches > 1 else data).mean() / self.micro_batches
            (scaler.scale(share) if scaler else share).backward()
            loss += share.detach()
        if scaler:
            scaler.step(optimizer)
            scaler.update()
        else:
            optimizer.step()
        optimizer.clear_grad()
        if lr_scheduler:
            lr_scheduler.step()
        return loss

    def eval_batch(self, data: Any, compute_loss: bool = False) -> Any:
        self.eval()
        with paddle.no_grad():
            return self._loss(data) if compute_loss else self(data[0])


def wrap_unsplit(around: Any) -> None:
    wrap(_Unsplit, "train_batch", around)


class Overrides:
    def __init__(self, rank: Rank, parameters: Parameters) -> None:
        self._rank, self._task, self._parameters = rank, rank.task, parameters
        #: The strategies that are in force, with their settings.
        self.seen: dict[str, dict[str, Any]] = {}

    def install(self) -> None:
        wrap(fleet, "init", self._init)
        wrap(fleet, "distributed_model", self._distributed_model)
        wrap(_module("amp.auto_cast"), "amp_guard", self._auto_cast)
        wrap(_module("amp.auto_cast"), "amp_decorate", self._decorate)
        wrap(paddle.amp.AmpScaler, "__init__", self._make_scaler)
        wrap(_module("distributed.fleet.recompute.recompute"), "recompute", self._recompute)
        wrap(_module("distributed.fleet.recompute.recompute_hybrid"), "recompute_hybrid", self._recompute_hybrid)
        wrap(paddle.distributed.sharding, "group_sharded_parallel", self._shard)
        wrap(_module("distributed.fleet.utils.tensor_fusion_helper"), "fused_parameters", self._fuse)
        if not HAS_ONE_STAGE_PIPELINES:
            wrap(fleet.meta_parallel.PipelineLayer, "_construct_shared_comm", lambda make, layers: make(layers) or {})

    def _keeps(self, strategy: str, **settings: Any) -> bool:
        task = self._task
        is_kept = task.keeps_written or strategy in task.strategies or not (task.directory or task.is_one_card)
        is_kept &= not (strategy == "amp" and task.experiment.full_precision)
        if is_kept and paddle.in_dynamic_mode():
            self.seen[strategy] = self.seen.get(strategy, {}) | settings
        return is_kept or not paddle.in_dynamic_mode()

    def _given(self, strategy: str, name: str, written: Any) -> Any:
        return self._task.settings.get(strategy, {}).get(name, written) if self._task.directory else written

    def report(self) -> None:
        if self._task.directory:
            self._rank.tell(requested=tuple(self.seen), applied=tuple(self.seen), settings=self.seen)
        if self._task.action == "survey":
            self._rank.report("surveyed", strategies=list(self.seen), settings=self.seen, is_eager=True)
            self._rank.leave("finished", where="has ended")

    @staticmethod
    def _refuse_under_a_trainer(strategy: str) -> None:
        files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(None))
        if not is_users(next(filter(is_shown, files), "")):
            raise ProgdiffError(
                f"{strategy} cannot be switched off inside Fleet, as the script's trainer keeps its own copy of the "
                f"degrees. {USE_SWITCHES}"
            )

    def _init(self, init: Any, *arguments: Any, **options: Any) -> Any:
        strategy = next((found for found in (*arguments, *options.values()) if hasattr(found, "hybrid_configs")), None)
        if strategy is not None and self._task.is_one_card:
            for degree in strategy.strategy.hybrid_configs.DESCRIPTOR.fields_by_name:
                if degree.endswith("_degree"):
                    setattr(strategy.strategy.hybrid_configs, degree, 1)
        elif strategy is not None and paddle.in_dynamic_mode() and self._task.directory:
            degrees = strategy.strategy.hybrid_configs
            for name, owner in _DEGREES.items():
                degree = getattr(degrees, name)
                if degree > 1 and not self._keeps(owner, **{name: degree}):
                    self._refuse_under_a_trainer(owner)
                    degrees.dp_degree *= degree if degrees.dp_degree > 0 else 1
                    setattr(degrees, name, 1)
            if "sharding" in self.seen:
                self.seen["sharding"].setdefault("stage", 1)
            if strategy.amp and not self._keeps("amp"):
                strategy.amp = False
        return init(*arguments, **options)

    def _distributed_model(self, distribute: Any, model: Any) -> Any:
        groups = fleet.get_hybrid_communicate_group() if paddle.in_dynamic_mode() else None
        is_unsplit = isinstance(model, fleet.meta_parallel.PipelineLayer) and "pipeline" not in self.seen
        if self._task.is_one_card:
            return self._on_one_card(model)
        if not (groups and is_unsplit and self._task.directory and not self._task.keeps_written):
            return distribute(model)
        if groups.get_model_parallel_world_size() > 1:
            fleet.meta_parallel.TensorParallel(model, groups, strategy=None)  # it makes the copies equal
        return _Unsplit(model, group=groups.get_data_parallel_group())

    def _on_one_card(self, model: Any) -> Any:
        if not isinstance(model, fleet.meta_parallel.PipelineLayer):
            return paddle.DataParallel(model)
        unsplit = _Unsplit(model)
        if self._task.experiment.rung == REPLICAS:
            unsplit.micro_batches = fleet.fleet._user_defined_strategy.pipeline_configs["accumulate_steps"]
        return unsplit

    def _auto_cast(self, guard: Any, enable: bool = True, *arguments: Any, **options: Any) -> Any:
        named = dict(zip(("custom_white_list", "custom_black_list", "level", "dtype"), arguments)) | options
        if enable and named.get("level") != "O0":
            named["dtype"] = self._given("amp", "dtype", named.get("dtype", "float16"))
            enable = self._keeps("amp", level=named.get("level", "O1"), dtype=named["dtype"])
        return guard(enable, **dict(zip(("use_promote",), arguments[4:])), **named)

    def _decorate(self, decorate: Any, models: Any, optimizers: Any = None, *arguments: Any, **options: Any) -> Any:
        if not self._keeps("amp"):
            return models if optimizers is None else (models, optimizers)
        if len(arguments) > 1:
            arguments = (arguments[0], self._given("amp", "dtype", arguments[1]), *arguments[2:])
        return decorate(models, optimizers, *arguments, **options)

    def _make_scaler(self, make: Any, scaler: Any, enable: bool = True, *arguments: Any, **options: Any) -> None:
        make(scaler, enable and (self._task.experiment.full_precision or self._keeps("amp")), *arguments, **options)

    def _recompute(self, recompute: Any, /, function: Any, *arguments: Any, **options: Any) -> Any:
        if self._keeps("recompute"):
            with self._parameters.under_recompute() as see_result:
                return see_result(recompute(function, *arguments, **options))
        own = (
            "preserve_rng_state",
            "use_reentrant",
            "offload_indices",
            "custom_get_state_func",
            "custom_set_state_func",
        )
        return function(*arguments, **{name: value for name, value in options.items() if name not in own})

    def _recompute_hybrid(self, recompute: Any, /, ctx: Any, function: Any, *arguments: Any, **options: Any) -> Any:
        if self._keeps("recompute"):
            return recompute(ctx, function, *arguments, **options)
        return function(*arguments, **options)

    def _shard(self, shard: Any, model: Any, optimizer: Any, level: str, *arguments: Any, **options: Any) -> Any:
        stages = {name: stage for stage, name in _LEVELS.items()}
        stage = self._given("sharding", "stage", stages.get(level))
        if level in stages and stage not in _LEVELS:
            raise ProgdiffError(f"sharding's stage is 1, 2 or 3, not {stage!r}")
        if self._keeps("sharding", stage=stage):
            sharded = shard(model, optimizer, _LEVELS.get(stage, level), *arguments, **options)
            if stage == 3 and not any(hasattr(found, "fw_storage") for found in model.parameters()):
                self._rank.tell(notes=[_NOTHING_SLICED])
            return sharded
        named = dict(zip(("scaler", "group"), arguments)) | options
        return paddle.DataParallel(model, group=named.get("group")), optimizer, named.get("scaler")

    def _fuse(self, fuse: Any, parameters: Any, *arguments: Any, **options: Any) -> Any:
        if self._keeps("tensor_fusion"):
            return fuse(parameters, *arguments, **options)
        if options.get("comm_overlap"):
            raise ProgdiffError("the script's fused buffers also reduce its gradients, so tensor_fusion must stay on")
        if options.get("group_params"):
            return parameters, []
        is_decayed = options.get("apply_decay_param_fun") or (lambda name: True)
        return [found for found in parameters if is_decayed(found.name)], list(parameters), []
