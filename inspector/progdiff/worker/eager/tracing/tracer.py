"""The probes that feed a recording: ops, collectives, the backward pass and whatever else moves a tensor's values."""

import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import paddle
from paddle.autograd import py_layer

from progdiff.ir.names import gradient_name
from progdiff.ir.program import BACKWARD, Slots, Var
from progdiff.worker.compat import core
from progdiff.worker.eager.parameters import Parameters
from progdiff.worker.eager.tracing.autograd import Autograd, Node
from progdiff.worker.eager.tracing.recording import Observer, Recording
from progdiff.worker.failures import own_work
from progdiff.worker.ops.calls import Call
from progdiff.worker.ops.dispatch import Dispatch
from progdiff.worker.ops.tensors import ByTensor, Tensor, gradient_of, has_values, read, tensors_in
from progdiff.worker.source_lines import is_users
from progdiff.worker.workarounds import wrap

MOST_OPS = 500_000
_STATELESS_UPDATES = ("sgd_",)


class Take:
    """One recording, with its backward pass."""

    def __init__(self, dispatch: Dispatch, parameters: Parameters, observer: Observer | None = None) -> None:
        self.recording = Recording(parameters, observer)
        self.autograd = Autograd(self.recording, dispatch.hidden)
        self.tape, self.cells = self.recording.tape, self.recording.cells
        #: Where its first backward pass was over.
        self.end_of_first_pass: int | None = None
        self.losses: list[str] = []
        #: The number of each of the reducers' buckets, by its members.
        self.buckets: dict[tuple[str, ...], int] = {}
        #: The variables whose values the script has looked at.
        self.read_by_script: set[str] = set()
        self._updated: ByTensor[bool] = ByTensor()

    def is_idle_update(self, sgd: Call) -> bool:
        """A second update from a cleared gradient, which with plain SGD changes nothing."""
        (parameter,), (gradient,) = sgd.operands["0"], sgd.operands["2"]
        is_second, self._updated[parameter] = self._updated.get(parameter), True
        return bool(is_second) and not read(gradient).any()


class Tracer:
    def __init__(self, dispatch: Dispatch, parameters: Parameters) -> None:
        self.dispatch, self.parameters = dispatch, parameters
        self._take: Take | None = None
        self._hook_errors: list[Exception] = []
        #: Told of each op that a gradient will pass on its way to a parameter, before it is recorded.
        self.on_trained_op: Callable[[], None] = lambda: None

    @property
    def take(self) -> Take | None:
        """The one that is running, unless this happens out of its sight."""
        return self._take if self._take and self.dispatch.is_visible else None

    def switch_to(self, take: Take | None) -> None:
        self._take, self.dispatch.listener = take, self._before_op if take else None

    def install(self) -> None:
        wrap(Tensor, "_register_grad_hook", self._register_grad_hook)
        wrap(Tensor, "_register_backward_hook", self._register_backward_hook)
        wrap(py_layer.PyLayerBackward, "backward", self._python_backward)
        wrap(core.eager, "run_partial_grad", self._partial_backward)
        wrap(paddle, "to_tensor", self._to_tensor)
        wrap(Tensor, "detach", self._detach)
        for name in vars(Tensor).keys() & {"_use_gpudnn", "_new_shared_tensor"}:
            wrap(Tensor, name, self._rewrap)
        for name in vars(core).keys() & {"dtensor_from_local", "dtensor_to_local"}:
            wrap(core, name, self._rewrap)
        wrap(Tensor, "_slice", self._slice)
        wrap(Tensor, "_copy_gradient_from", self._set_gradient)
        wrap(Tensor, "reconstruct_from_", partial(self._share, True))
        for name in ("_share_buffer_to", "_share_underline_tensor_to"):
            wrap(Tensor, name, partial(self._share, False))
        for name in ("numpy", "_getitem_from_offset", "value", "get_tensor"):
            wrap(Tensor, name, self._read)
        own = Tensor.grad
        Tensor.grad = property(own.__get__, partial(self._set_gradient, own.__set__))

    @own_work
    def _before_op(self, call: Call) -> Callable[[Any], None] | None:
        is_differentiated = paddle.is_grad_enabled() and not all(t.stop_gradient for t in tensors_in(call.operands))
        if is_differentiated:
            self.parameters.add_loose(tensors_in(call.operands))
        if is_differentiated and any(found in self.parameters for found in tensors_in(call.operands)):
            self.on_trained_op()
        take = self._take
        if take is None or len(take.tape.ops) >= MOST_OPS:
            return None
        if call.op in _STATELESS_UPDATES and take.is_idle_update(call):
            return None
        after = take.recording.before(call)
        targets = take.autograd.targets(call.operands) if is_differentiated else {}

        @own_work
        def record(result: Any) -> None:
            op, made = after(result)
            if targets:
                take.autograd.attach(Node(op, targets), made)

        return record

    @contextmanager
    def in_phase(self, phase: int) -> Iterator[None]:
        take = self.take
        before = take.recording.phase if take else phase
        if take:
            take.recording.set_phase(phase)
        yield
        if take:
            take.recording.set_phase(before)

    def _run_backward(self, run: Callable[[], None]) -> None:
        """Paddle goes on after a hook has raised, and fails in the next Python call with an error that hides it."""
        known = len(self._hook_errors)  # a pass inside this one leaves its errors there too
        try:
            run()
        except Exception:
            if not self._hook_errors[known:]:
                raise
        if self._hook_errors[known:]:
            raise self._hook_errors[known]

    def backward(self, run: Callable[[], None], losses: list[Any], seeds: list[Any] | None) -> None:
        if (take := self.take) is None:
            return self._run_backward(run)
        was_running, take.autograd.is_running = take.autograd.is_running, True
        if not was_running:
            take.autograd.reached = ByTensor()
        with self.in_phase(BACKWARD):
            with self.dispatch.hidden():
                take.losses += map(take.cells.read, losses)
                take.autograd.start(losses, seeds or [])
            self._run_backward(run)
            with self.dispatch.hidden():
                take.autograd.finish()
        take.autograd.is_running = was_running
        return None

    def reduce_buckets(self, buckets: list[list[Any]], group: Any) -> bool:
        """What DataParallel's reducer does out of sight. False if it still waits, as the pass did not reach it."""
        if (take := self.take) is None:
            return True
        if not any(take.autograd.reached.get(parameter) for bucket in buckets for parameter in bucket):
            return False
        for bucket in buckets:
            names = tuple(take.cells.of_gradient(parameter).name for parameter in bucket)
            index = take.buckets.setdefault(names, len(take.buckets))
            members = [take.tape.vars[name] for name in names]
            size = sum(member.elements or 0 for member in members)
            buffer = (take.tape.declare(Var("", members[0].dtype, (size,)), gradient_name(f"bucket_{index}")),)
            emit = partial(take.recording.emit, role=BACKWARD)
            emit("coalesce_tensor", {"Input": names}, {"Output": names, "FusedOutput": buffer}, {"copy_data": True})
            attrs = {"ring_id": group.id, "ranks": list(group.ranks), "reduce_type": 4}
            op = emit("all_reduce", {"0": buffer}, {"0": buffer}, attrs)
            take.recording.observe(op, dict(zip(names, map(gradient_of, bucket))))
        return True

    def apply_python_layer(self, apply: Callable[[], Any], arguments: Any) -> Any:
        if (take := self.take) is None:
            return apply()
        operands = tensors_in(arguments)
        with self.dispatch.hidden():
            slots = {str(at): [found] for at, found in enumerate(operands)}
            targets = take.autograd.targets(slots) if paddle.is_grad_enabled() else {}
            inputs: Slots = {slot: (take.cells.read(found),) for slot, (found,) in slots.items()}
        start, result = len(take.tape.ops), apply()
        if any(map(any, targets.values())):
            with self.dispatch.hidden():
                results = {take.cells.read(found): found for found in tensors_in(result)}
                take.autograd.attach(take.autograd.python_node(inputs, targets, start), results)
        return result

    def _python_backward(self, backward: Any, context: Any, *gradients: Any) -> Any:
        if (take := self.take) is None or not take.autograd.is_running:
            return backward(context, *gradients)
        return take.autograd.around_python_backward(partial(backward, context, *gradients), gradients)

    def _partial_backward(self, run: Any, outputs: Any, inputs: Any, *rest: Any) -> Any:
        if (take := self.take) is None:
            return run(outputs, inputs, *rest)
        with self.dispatch.hidden():
            after = take.recording.before(Call("untraced", {"0": tensors_in([outputs, inputs])}, {}))
            after(result := run(outputs, inputs, *rest))
        return result

    def _register_grad_hook(self, register: Any, tensor: Any, hook: Any) -> Any:
        owner = weakref.ref(tensor)
        inbox = (take := self.take) and not tensor.is_leaf and take.autograd.inbox(tensor)

        def traced(gradient: Any) -> Any:
            if (take := self.take) is None or not take.autograd.is_running:
                return hook(gradient)
            return take.autograd.around_hook(inbox or take.autograd.of_leaf(owner()), hook, gradient)

        return register(tensor, traced)

    def _register_backward_hook(self, register: Any, tensor: Any, hook: Any) -> Any:
        owner = weakref.ref(tensor)

        def traced() -> Any:
            if (take := self.take) and take.autograd.is_running:
                take.autograd.deliver(owner())
            try:
                return hook()
            except Exception as error:
                self._hook_errors.append(error)
                raise

        return register(tensor, traced)

    def _to_tensor(self, make: Any, data: Any, *arguments: Any, **options: Any) -> Any:
        """A number that Paddle's own code turns into a tensor, such as that of the ranks, is a constant."""
        take = self.take
        is_constant = isinstance(data, int) or (
            isinstance(data, float) and not is_users(sys._getframe(2).f_code.co_filename)
        )
        if take is None or not is_constant:
            return make(data, *arguments, **options)
        with self.dispatch.hidden():
            take.recording.before(Call("full", {}, {"value": data}))(result := make(data, *arguments, **options))
        return result

    def _detach(self, detach: Any, tensor: Any) -> Any:
        result = detach(tensor)
        if take := self.take:
            take.cells.assign(result, take.cells.find(tensor))
        return result

    def _rewrap(self, make: Any, tensor: Any, *arguments: Any, **options: Any) -> Any:
        """The result is another Python object, with the same values and the same gradient."""
        result = make(tensor, *arguments, **options)
        if take := self.take:
            take.cells.assign(result, take.cells.find(tensor))
            take.autograd.alias(result, tensor)
        return result

    def _slice(self, cut: Any, tensor: Any, start: int, end: int) -> Any:
        result = cut(tensor, start, end)
        # A part of a parameter or a gradient is known by its memory.
        take = self.take
        if take and has_values(tensor) and not (cell := take.cells.known(tensor) or take.cells.find(tensor)).keeps_name:
            # A buffer that is still being shared out must not be taken for its first tenants.
            had_tenants, cell.has_tenants = cell.has_tenants, False
            take.recording.before(Call("slice", {"0": [tensor]}, {"axes": [0], "starts": [start], "ends": [end]}))(
                result
            )
            cell.has_tenants = had_tenants
        return result

    def _share(self, is_reversed: bool, share: Any, tensor: Any, other: Any, *arguments: Any) -> Any:
        source, target = (other, tensor) if is_reversed else (tensor, other)
        if (take := self.take) and has_values(source):
            name, cell = take.cells.read(source), take.cells.find(source)
            if take.cells.is_fixed(target):
                take.recording.copy(name, take.cells.find(target))
            else:
                take.cells.assign(target, cell)
        return share(tensor, other, *arguments)

    def _set_gradient(self, store: Any, tensor: Any, gradient: Any) -> Any:
        if (take := self.take) and has_values(gradient) and not tensor.stop_gradient:
            source, target = take.cells.find(gradient), take.cells.of_gradient(tensor)
            if source is not target:
                take.recording.copy(take.cells.read(gradient), target)
                for base in source.bases:
                    base.has_tenants = True
                take.cells.assign(gradient, target)
        return store(tensor, gradient)

    def _read(self, read: Any, tensor: Any, *arguments: Any, **options: Any) -> Any:
        if (take := self.take) and (cell := take.cells.known(tensor)):
            take.read_by_script.update(found.name for found in (cell, *cell.bases))
        return read(tensor, *arguments, **options)
