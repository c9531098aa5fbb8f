"""Lets a script that was written for many ranks run as a job of one."""

import inspect
from functools import partialmethod
from itertools import count
from typing import Any

import paddle
from paddle.distributed import collective, fleet
from paddle.distributed.communication import group as groups
from paddle.distributed.fleet.utils import sequence_parallel_utils as sequences

from progdiff.worker.one_card.summaries import NotComparable
from progdiff.worker.ops.dispatch import Dispatch
from progdiff.worker.ops.group_calls import METHODS, exchange_of
from progdiff.worker.patches import wrap
from progdiff.worker.source_lines import is_called_by_script

_OPS_OF_SPLIT_LAYERS = ("c_identity", "mp_allreduce_sum", "c_split", "c_concat")


class NoPeers:
    """A process group of one rank, in which every collective hands back what it was given."""

    #: Whether the script itself has asked any for a reduction.
    has_reduced = False

    def _perform(self, method: str, *arguments: Any, **options: Any) -> "NoPeers":
        exchange = exchange_of(method, arguments, options)
        if exchange.peer is not None:
            raise NotComparable("the script itself sends to and receives from other ranks")
        if exchange.reduction is not None and is_called_by_script():
            NoPeers.has_reduced = True
        for given, result in zip(exchange.given, exchange.result):
            if given is not result:
                with paddle.no_grad():
                    values = given.detach().reshape(result.shape) if result._is_initialized() else given.detach()
                    paddle.assign(values, result)
        return self

    def wait(self, *timeout: Any) -> bool:
        return True

    is_completed = synchronize = cpu_wait = wait

    def name(self) -> str:
        return "NCCL"

    def rank(self) -> int:
        return 0

    def size(self) -> int:
        return 1


for _method in METHODS:
    for _name in (_method, f"{_method}_on_calc_stream"):
        setattr(NoPeers, _name, partialmethod(NoPeers._perform, _name))


class _GroupOfOne(groups.Group):  # type: ignore[misc]
    def is_member(self) -> bool:
        """Paddle's collectives do nothing on a group of one, and leave their results unwritten."""
        return True


def _add_group(number: int) -> Any:
    name = collective._default_group_name + (str(number) if number else "")
    group = _GroupOfOne(0, number, [0], pg=NoPeers(), name=name)
    collective._group_map[number] = collective._group_map_by_name[name] = group
    collective._group_map_backend[group] = "nccl"
    groups._add_new_group(group)
    return group


def _in_one_stage(make: Any, pipeline: Any, layers: Any, num_stages: Any = None, *rest: Any, **options: Any) -> None:
    named = dict(zip(("topology", "loss_fn"), rest)) | options
    make(pipeline, layers, num_stages=1, topology=named.get("topology"), loss_fn=named.get("loss_fn"))


def _whole_cross_entropy(forward: Any, layer: Any, input: Any, label: Any) -> Any:
    label = label if label.ndim == input.ndim else label.unsqueeze(-1)
    return paddle.nn.functional.cross_entropy(input, label, ignore_index=layer.ignore_index, reduction="none")


def _make_linear(make: Any, layer: Any, *arguments: Any, **options: Any) -> None:
    """Sequence-parallel layers refuse a group of one."""
    given = inspect.signature(make).bind(layer, *arguments, **options)
    given.apply_defaults()
    shape = [given.arguments["in_features"], given.arguments["out_features"]]
    paddle.nn.Layer.__init__(layer)
    layer.weight = layer.create_parameter(shape, given.arguments["weight_attr"], paddle.get_default_dtype())
    has_bias = given.arguments["has_bias"]
    layer.bias = layer.create_parameter(shape[1:], None, paddle.get_default_dtype(), True) if has_bias else None


def _linear(forward: Any, layer: Any, x: Any) -> Any:
    return paddle.nn.functional.linear(x, layer.weight, layer.bias)


def _as_it_is(tensor: Any, **attrs: Any) -> Any:
    return tensor.clone()


def be_the_only_rank(dispatch: Dispatch) -> None:
    for op in _OPS_OF_SPLIT_LAYERS:
        dispatch.stand_in(op, _as_it_is)
    whole_job, numbers = _add_group(0), count(1)
    wrap(paddle.distributed, "init_parallel_env", lambda initialise, *arguments, **options: whole_job)
    wrap(paddle.distributed, "new_group", lambda create, *arguments, **options: _add_group(next(numbers)))
    wrap(fleet.meta_parallel.PipelineLayer, "__init__", _in_one_stage)
    wrap(fleet.meta_parallel.ParallelCrossEntropy, "forward", _whole_cross_entropy)
    for linear in (sequences.ColumnSequenceParallelLinear, sequences.RowSequenceParallelLinear):
        wrap(linear, "__init__", _make_linear)
        wrap(linear, "forward", _linear)
