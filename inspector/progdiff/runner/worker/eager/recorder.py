"""Watches one eager training step. It only reads tensors, so training goes on as it would have."""

import gc
import importlib
import json
import re
from collections.abc import Callable, Iterator
from typing import Any

import paddle
from paddle.distributed import collective, fleet

from progdiff.ir.program import BACKWARD, FORWARD, OPTIMIZE
from progdiff.runner.worker.compat import core
from progdiff.runner.worker.eager import log
from progdiff.runner.worker.eager.tracing import Json, TraceBuilder
from progdiff.runner.worker.workarounds import wrap

#: Level 6 describes backward's outputs, but on Paddle 3 it renames what is updated in place, which corrupts AdamW.
_LEVELS = {FORWARD: 5, BACKWARD: 6, OPTIMIZE: 5}
#: For each process group method: the op that it is, and the attributes that its arguments after the tensors hold.
_METHODS = {
    "all_reduce": ("all_reduce", ("reduce_type",)),
    "allreduce": ("all_reduce", ("reduce_type",)),
    "broadcast": ("broadcast", ("root",)),
    "reduce": ("reduce", ("root_id", "reduce_type")),
    "send": ("p_send", ("peer",)),
    "recv": ("p_recv", ("peer",)),
    "send_partial": ("p_send", ("peer", "num")),
    "recv_partial": ("p_recv", ("peer", "num")),
    **dict.fromkeys(("all_gather", "all_gather_into_tensor", "all_gather_partial"), ("all_gather", ())),
    **dict.fromkeys(("reduce_scatter", "reduce_scatter_tensor"), ("reduce_scatter", ("reduce_type",))),
    **dict.fromkeys(("all_to_all", "all_to_all_tensor", "all_to_all_single", "alltoall_single"), ("all_to_all", ())),
}
_GENERATED_NAME = re.compile(r".*_\d+\.[wb]_\d+")


def _subclasses(parent: Any) -> Iterator[Any]:
    yield parent
    for child in parent.__subclasses__():
        yield from _subclasses(child)


def live(kind: type) -> list[Any]:
    return [found for found in gc.get_objects() if issubclass(type(found), kind)]


class Recorder:
    """Make it before the model, so that it sees fusion and DataParallel being set up."""

    def __init__(self, after_update: Callable[[], None]) -> None:
        self._log: log.Log | None = None
        self._roles = [FORWARD]
        self._after_update = after_update
        self._fused: list[tuple[Any, Any, list[Any]]] = []
        self._reducer: tuple[list[list[Any]], Any] | None = None
        self._shared: set[int] = set()
        wrap(core.eager, "run_backward", self._in_role(BACKWARD))
        hybrid = importlib.import_module(
            "paddle.distributed.fleet.meta_optimizers.dygraph_optimizer"
        ).HybridParallelOptimizer
        for optimizer in {
            *_subclasses(paddle.optimizer.Optimizer),
            hybrid,
            paddle.amp.AmpScaler,
            paddle.amp.GradScaler,
        }:
            for method in {"step", "minimize"} & vars(optimizer).keys():
                wrap(optimizer, method, self._in_role(OPTIMIZE))
        for group in _subclasses(core.ProcessGroup):
            for method in list(vars(group)):
                if described := _METHODS.get(method.removesuffix("_on_calc_stream")):
                    wrap(group, method, self._collective(*described))
        wrap(
            importlib.import_module("paddle.distributed.fleet.utils.tensor_fusion_helper"),
            "flatten_dense_tensors",
            self._note_fusion,
        )
        wrap(core, "EagerReducer", self._note_reducer)

    @property
    def is_recording(self) -> bool:
        return self._log is not None

    def _note_fusion(self, flatten: Any, parameters: list[Any], *arguments: Any, **options: Any) -> Any:
        result = flatten(parameters, *arguments, **options)
        buffers = [getattr(part, "buffer", part) for part in result if hasattr(part, "buffer")]
        if buffers:
            self._fused.append((buffers[0] if len(buffers) > 1 else None, buffers[-1], list(parameters)))
        return result

    def _note_reducer(
        self, make: Any, parameters: list[Any], buckets: list[list[int]], sparse: Any, group: Any, *rest: Any
    ) -> Any:
        self._reducer = [[parameters[index] for index in bucket] for bucket in buckets], group
        return make(parameters, buckets, sparse, group, *rest)

    def _set_role(self, role: int) -> None:
        if self._log:
            self._log.mark(role=role)
            log.set_level(_LEVELS[role])

    def _in_role(self, role: int) -> Callable[..., Any]:
        def around(original: Any, *arguments: Any, **options: Any) -> Any:
            self._roles.append(role)
            self._set_role(role)
            try:
                result = original(*arguments, **options)
            finally:
                self._roles.pop()
                self._set_role(self._roles[-1])
            if role == OPTIMIZE and OPTIMIZE not in self._roles and paddle.in_dynamic_mode():
                self._after_update()
            return result

        return around

    def _mark(self, tensors: list[Any], **details: Any) -> None:
        """Python cannot see a tensor's address, so a harmless op shows it in the log."""
        if self._log:
            self._log.mark(probe=True)
            for tensor in tensors:
                if tensor is not None and tensor._is_initialized():
                    paddle._C_ops.numel(tensor)
            self._log.mark(**details)

    @staticmethod
    def _group_attrs(process_group: Any) -> Json:
        groups = [*collective._get_group_map().values(), *collective._get_group_map_by_name().values()]
        group = next((group for group in groups if group.process_group is process_group), None)
        return {"ring_id": group.id, "ranks": list(group.ranks)} if group else {}

    def _collective(self, op: str, attributes: tuple[str, ...]) -> Callable[..., Any]:
        def around(original: Any, process_group: Any, *arguments: Any, **options: Any) -> Any:
            if self._log:
                given = [*arguments, *options.values()]
                tensors = [
                    item
                    for value in given
                    for item in (value if isinstance(value, list) else [value])
                    if isinstance(item, paddle.Tensor)
                ]
                numbers = [
                    int(value)
                    for value in given
                    if isinstance(value, (int, core.ReduceOp)) and not isinstance(value, bool)
                ]
                attrs = self._group_attrs(process_group) | dict(zip(attributes, numbers))
                if tensors and tensors[0]._is_initialized() and tensors[0].data_ptr() in self._shared_memory():
                    attrs["shared_weight"] = True
                self._mark(tensors, collective=op, attrs=attrs)
            return original(process_group, *arguments, **options)

        return around

    def _shared_memory(self) -> set[int]:
        """Where the weights that stages share, their gradients and their optimizer state are."""
        shared = [parameter for parameter in self._parameters if id(parameter) in self._shared]
        state = [
            by_name.get(parameter.name)
            for optimizer in self._optimizers
            for by_name in optimizer._accumulators.values()
            for parameter in shared
        ]
        return {
            tensor.data_ptr()
            for tensor in (*shared, *map(_gradient, shared), *state)
            if tensor is not None and tensor._is_initialized()
        }

    def _name_parameters(self) -> dict[int, str]:
        """Pipeline stages generate the same names for different layers, so theirs get the stage in front."""
        names = {id(parameter): parameter.name for parameter in self._parameters}
        for model in live(fleet.meta_parallel.PipelineLayer):
            for parameter in filter(lambda found: _GENERATED_NAME.fullmatch(found.name), model.parameters()):
                names[id(parameter)] = f"stage{model._stage_id}.{parameter.name}"
            for key, layer in model.shared_layers.items():
                for name, parameter in layer.named_parameters():
                    self._shared.add(id(parameter))
                    if _GENERATED_NAME.fullmatch(parameter.name):
                        names[id(parameter)] = f"shared.{key}.{name}"
        return names

    def find_parameters(self) -> dict[str, Any]:
        """Every live parameter, by the name that it has in a trace."""
        self._parameters = [found for found in live(paddle.base.framework.EagerParamBase) if found._is_initialized()]
        self._optimizers = live(paddle.optimizer.Optimizer)
        self._names = self._name_parameters()
        return {self._names[id(parameter)]: parameter for parameter in self._parameters}

    def start(self) -> None:
        self.find_parameters()
        self._log = log.Log()
        self._set_role(FORWARD)
        for parameter in self._parameters:
            name = self._names[id(parameter)]
            self._mark([parameter], name=name, flags={"persistable": True, "parameter": True})
            self._mark([_gradient(parameter)], name=f"{name}@GRAD")
            if not parameter.stop_gradient:
                parameter._register_backward_hook(
                    lambda found=parameter, name=name: self._mark([_gradient(found)], gradient_of=name)
                )
        for index, (buffer, gradients, members) in enumerate(self._fused):
            name, names = f"fused_{index}", [self._names[id(member)] for member in members]
            if buffer is not None:
                detached = [own for own, member in zip(names, members) if not member._is_shared_buffer_with(buffer)]
                self._mark([buffer], name=name, flags={"persistable": True})
                self._mark([], buffer=name, members=names, attrs={"detached": detached})
                self._mark([_gradient(buffer)], name=f"{name}@GRAD")
            self._mark([gradients], name=f"{name}@GRAD")
            self._mark([], buffer=f"{name}@GRAD", members=[f"{own}@GRAD" for own in names], attrs={})

    def stop(self) -> str:
        """The trace, as the text of its file."""
        assert self._log is not None
        text, self._log = self._log.close(), None
        tables = [
            table
            for optimizer in self._optimizers
            for table in (*optimizer._accumulators.values(), getattr(optimizer, "_master_weights", {}))
        ]
        reducer = None
        if self._reducer:
            buckets = [[self._names[id(parameter)] for parameter in bucket] for bucket in self._reducer[0]]
            reducer = {"buckets": buckets, "attrs": self._group_attrs(self._reducer[1])}
        trace = TraceBuilder({tensor.name for table in tables for tensor in table.values()}).build(
            log.parse(text), reducer
        )
        lists = {key: ",\n".join(map(json.dumps, trace.pop(key))) for key in ("vars", "ops")}
        return json.dumps(trace)[:-1] + "".join(f',\n"{key}": [\n{items}\n]' for key, items in lists.items()) + "}\n"


def _gradient(parameter: Any) -> Any:
    main_grad = getattr(parameter, "main_grad", None)
    return parameter._grad_ivar() if main_grad is None else main_grad
