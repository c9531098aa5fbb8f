"""The private names of Paddle's that the worker reads or patches, by their owner. Each is looked for at the start.

A patch of a name that has gone would do nothing, and the probe behind it would stay silent. A test holds this list to
the worker's source.
"""

import inspect
import pkgutil

import paddle

from progdiff.errors import ProgdiffError
from progdiff.worker.compat import IS_PADDLE_2_4, IS_PADDLE_3

IN_ALL = {
    "paddle": "_C_ops _legacy_C_ops",
    "paddle.amp.AmpScaler": "_enable _scale",
    "paddle.amp.auto_cast": "_is_gpu_bfloat16_supported _is_gpu_float16_supported _update_list",
    "paddle.base.core": "_append_python_callable_object_and_return_id _get_phi_kernel_name",
    "paddle.base.core.LoDTensor": "_dtype _ptr",
    "paddle.base.core.eager": "_run_custom_op",
    "paddle.base.core.eager.Tensor": (
        "_copy_gradient_from _copy_to _get_tensor_from_selected_rows _getitem_dygraph _getitem_from_offset "
        "_grad_ivar _is_initialized _local_shape _local_value _numel _register_backward_hook "
        "_register_grad_hook _setitem_dygraph _share_buffer_to _share_underline_tensor_to _slice _to "
        "_use_gpudnn"
    ),
    "paddle.base.dygraph.tracer.Tracer": "_amp_dtype _amp_level _get_amp_op_list _use_promote",
    "paddle.base.framework": "_dygraph_tracer _get_paddle_place",
    "paddle.base.framework.Block": "_insert_op _remove_op _sync_with_cpp",
    "paddle.base.framework.Operator": "_set_attr",
    "paddle.base.framework.Program": "_copy_param_info_from _pipeline_opt",
    "paddle.base.reader.GeneratorLoader": "_feed_list _iterable _reader _start _tensor_reader",
    "paddle.device": "_convert_to_place",
    "paddle.distributed.ParallelEnv": "_device_id _rank",
    "paddle.distributed.auto_parallel.api": "_ShardOptimizer",
    "paddle.distributed.auto_parallel.static.engine.Engine": "_build _model _optimizer _prepare_program",
    "paddle.distributed.auto_parallel.static.process_group.ProcessGroup": "_is_instantiate",
    "paddle.distributed.collective": (
        "_default_group_name _get_group_map _get_group_map_by_name _group_map _group_map_backend "
        "_group_map_by_name _new_process_group_impl"
    ),
    "paddle.distributed.communication.group": "_add_new_group",
    "paddle.distributed.fleet.Fleet": (
        "_can_apply _context _get_valid_meta_optimizers _hcg _is_collective _role_maker _set_basic_info "
        "_user_defined_strategy"
    ),
    "paddle.distributed.fleet.meta_optimizers.dygraph_optimizer.HybridParallelOptimizer": "_inner_opt",
    "paddle.distributed.fleet.meta_optimizers.meta_optimizer_base.MetaOptimizerBase": "_can_update",
    "paddle.distributed.fleet.meta_parallel.PipelineLayer": "_construct_shared_comm _layers_desc _loss_fn _stage_id",
    "paddle.distributed.fleet.meta_parallel.PipelineParallel": "_layers _strategy",
    "paddle.distributed.fleet.meta_parallel.sharding.group_sharded_optimizer_stage2.GroupShardedOptimizerStage2": (
        "_optim"
    ),
    "paddle.distributed.fleet.meta_parallel.sharding.group_sharded_stage3.GroupShardedStage3": "_layer _rank",
    "paddle.io.dataloader.dataloader_iter": "_DataLoaderIterMultiProcess _DataLoaderIterSingleProcess",
    "paddle.io.dataloader.dataloader_iter._DataLoaderIterSingleProcess": "_sampler_iter",
    "paddle.io.dataloader.fetcher": "_IterableDatasetFetcher",
    "paddle.nn.ClipGradByGlobalNorm": "_dygraph_clip",
    "paddle.nn.Layer": "_buffers _non_persistable_buffer_names_set _parameters _sub_layers",
    "paddle.nn.layer.norm": "_BatchNormBase",
    "paddle.optimizer.AdamW": "_apply_decay_param_fun _weight_decay",
    "paddle.optimizer.Optimizer": (
        "_accumulators _apply_optimize _auxiliary_vars _create_accumulators"
        " _create_optimization_pass _grad_clip _learning_rate "
        "_master_weights _parameter_list"
    ),
    "paddle.static.Executor": "_check_fetch_list _program _prune_program _split_optimize_ops_in_fetch_list _var_name",
}
IN_PADDLE_2 = {
    "paddle.distributed.communication.batch_isend_irecv": "_with_batch_p2p_guard",
}
IN_PADDLE_3 = {
    "paddle.distributed.ShardingStage3": "_shard_parameter _sharding_axis",
    "paddle.distributed.Strategy": "_recompute",
    "paddle.distributed.auto_parallel.static.engine.Engine": (
        "_fwd_main_progs _parallel_pir _job_plan _pir_dense_main_progs _pir_dist_main_progs _startup_progs"
    ),
    "paddle.distributed.communication.batch_isend_irecv": "_coalescing_manager",
}
#: These are only replaced or used where they exist, since Paddle's builds differ in them.
OPTIONAL = (
    "_cuda_synchronize _device_synchronize _get_current_stream _set_current_stream _check_last_cuda_error "
    "_get_legacy_default_stream _get_stream_from_external _create_job_list _run_python_op _cache_foun "
    "_backend_enabled _param _param_begin _index _clip _apply_single_impl _new_shared_tensor _share_tensor_ipc_meta"
)


def _find(path: str) -> object:
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        return None


def _offers(owner: object, name: str) -> bool:
    """A class's methods may also set it on each instance."""
    if hasattr(owner, name):
        return True
    methods = (member for kind in getattr(owner, "__mro__", ()) for member in vars(kind).values())
    unwrapped = (inspect.unwrap(method) for method in methods if inspect.isfunction(method))
    return any(name in method.__code__.co_names for method in unwrapped if inspect.isfunction(method))


def missing_names() -> list[str]:
    inventory = (*IN_ALL.items(), *(IN_PADDLE_3 if IS_PADDLE_3 else IN_PADDLE_2).items())
    return [f"{path}.{name}" for path, names in inventory for name in names.split() if not _offers(_find(path), name)]


def require_all() -> None:
    """Paddle 2.4 only builds static programs, which takes few of them."""
    if not IS_PADDLE_2_4 and (missing := missing_names()):
        raise ProgdiffError(
            f"progdiff cannot watch Paddle {paddle.__version__}, which lacks {', '.join(missing[:3])}. The script "
            "is not at fault. Point --python at Paddle 2.6.2, or 3.0 to 3.3"
        )
