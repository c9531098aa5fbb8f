"""The probes that feed a recording: ops, collectives, the backward pass and whatever else moves a tensor's values."""

import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import paddle
from paddle.autograd import py_layer

from progdiff.ir.authors import is_users
from progdiff.ir.names import gradient_name
from progdiff.ir.program import BACKWARD, Slots, Var
from progdiff.worker import patches
from progdiff.worker.compat import core
from progdiff.worker.eager.parameters import Parameters, given_to
from progdiff.worker.eager.tracing.autograd import Autograd, Node
from progdiff.worker.eager.tracing.recording import Observer, Recording
from progdiff.worker.failures import own_work
from progdiff.worker.ops.calls import Call
from progdiff.worker.ops.dispatch import Dispatch
from progdiff.worker.ops.tensors import ByTensor, Tensor, gradient_of, has_values, read, tensors_in
from progdiff.worker.patches import wrap

MOST_OPS = 500_000
_STATELESS_UPDATES = ("sgd_",)


class StepTrace:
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
        self._step_trace: StepTrace | None = None
        self._hook_errors: list[Exception] = []
        #: Told of each op that a gradient will pass on its way to a parameter, before it is recorded.
        self.on_trained_op: Callable[[], None] = lambda: None

    @property
    def step_trace(self) -> StepTrace | None:
        """The one that is running, unless this happens out of its sight."""
        return self._step_trace if self._step_trace and self.dispatch.is_visible else None

    def switch_to(self, step_trace: StepTrace | None) -> None:
        self._step_trace, self.dispatch.listener = step_trace, self._before_op if step_trace else None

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
        wrap(paddle.optimizer.Optimizer, "clear_grad", self._clear_gradients)
        wrap(Tensor, "_grad_ivar", self._get_gradient)
        own = Tensor.grad
        patches.assign(
            Tensor, "grad", property(partial(self._get_gradient, own.__get__), partial(self._set_gradient, own.__set__))
        )

    @own_work
    def _before_op(self, call: Call) -> Callable[[Any], None] | None:
        is_differentiated = paddle.is_grad_enabled() and not all(t.stop_gradient for t in tensors_in(call.operands))
        if is_differentiated:
            self.parameters.add_loose(tensors_in(call.operands))
        if is_differentiated and any(found in self.parameters for found in tensors_in(call.operands)):
            self.on_trained_op()
        step_trace = self._step_trace
        if step_trace is None or len(step_trace.tape.ops) >= MOST_OPS:
            return None
        if call.op in _STATELESS_UPDATES and step_trace.is_idle_update(call):
            return None
        after = step_trace.recording.before(call)
        targets = step_trace.autograd.targets(call.operands) if is_differentiated else {}

        @own_work
        def record(result: Any) -> None:
            op, made = after(result)
            if targets:
                step_trace.autograd.attach(Node(op, targets), made)

        return record

    @contextmanager
    def in_phase(self, phase: int) -> Iterator[None]:
        step_trace = self.step_trace
        before = step_trace.recording.phase if step_trace else phase
        if step_trace:
            step_trace.recording.set_phase(phase)
        yield
        if step_trace:
            step_trace.recording.set_phase(before)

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
        if (step_trace := self.step_trace) is None:
            return self._run_backward(run)
        was_running, step_trace.autograd.is_running = step_trace.autograd.is_running, True
        if not was_running:
            step_trace.autograd.reached = ByTensor()
        with self.in_phase(BACKWARD):
            with self.dispatch.hidden():
                step_trace.losses += map(step_trace.cells.read, losses)
                step_trace.autograd.start(losses, seeds or [])
            self._run_backward(run)
            with self.dispatch.hidden():
                step_trace.autograd.finish()
        step_trace.autograd.is_running = was_running
        return None

    def reduce_buckets(self, buckets: list[list[Any]], group: Any) -> bool:
        """What DataParallel's reducer does out of sight. False if it still waits, as the pass did not reach it."""
        if (step_trace := self.step_trace) is None:
            return True
        if not any(step_trace.autograd.reached.get(parameter) for bucket in buckets for parameter in bucket):
            return False
        for bucket in buckets:
            names = tuple(step_trace.cells.of_gradient(parameter).name for parameter in bucket)
            index = step_trace.buckets.setdefault(names, len(step_trace.buckets))
            members = [step_trace.tape.vars[name] for name in names]
            size = sum(member.elements or 0 for member in members)
            buffer = (step_trace.tape.declare(Var("", members[0].dtype, (size,)), gradient_name(f"bucket_{index}")),)
            emit = partial(step_trace.recording.emit, role=BACKWARD)
            fused = emit(
                "coalesce_tensor", {"Input": names}, {"Output": names, "FusedOutput": buffer}, {"copy_data": True}
            )
            attrs = {"ring_id": group.id, "ranks": list(group.ranks), "reduce_type": 4}
            op = emit("all_reduce", {"0": buffer}, {"0": buffer}, attrs)
            fused.wrapper = op.wrapper = "EagerReducer"
            step_trace.recording.observe(op, dict(zip(names, map(gradient_of, bucket))))
        return True

    def apply_python_layer(self, apply: Callable[[], Any], arguments: Any) -> Any:
        if (step_trace := self.step_trace) is None:
            return apply()
        operands = tensors_in(arguments)
        with self.dispatch.hidden():
            slots = {str(at): [found] for at, found in enumerate(operands)}
            targets = step_trace.autograd.targets(slots) if paddle.is_grad_enabled() else {}
            inputs: Slots = {slot: (step_trace.cells.read(found),) for slot, (found,) in slots.items()}
        start, result = len(step_trace.tape.ops), apply()
        if any(map(any, targets.values())):
            with self.dispatch.hidden():
                results = {step_trace.cells.read(found): found for found in tensors_in(result)}
                step_trace.autograd.attach(step_trace.autograd.python_node(inputs, targets, start), results)
        return result

    def _python_backward(self, backward: Any, context: Any, *gradients: Any) -> Any:
        if (step_trace := self.step_trace) is None or not step_trace.autograd.is_running:
            return backward(context, *gradients)
        return step_trace.autograd.around_python_backward(partial(backward, context, *gradients), gradients)

    def _partial_backward(self, run: Any, outputs: Any, inputs: Any, *rest: Any) -> Any:
        if (step_trace := self.step_trace) is None:
            return run(outputs, inputs, *rest)
        with self.dispatch.hidden():
            after = step_trace.recording.before(Call("untraced", {"0": tensors_in([outputs, inputs])}, {}))
            after(result := run(outputs, inputs, *rest))
        return result

    def _register_grad_hook(self, register: Any, tensor: Any, hook: Any) -> Any:
        owner = weakref.ref(tensor)
        inbox = (step_trace := self.step_trace) and not tensor.is_leaf and step_trace.autograd.inbox(tensor)

        def traced(gradient: Any) -> Any:
            if (step_trace := self.step_trace) is None or not step_trace.autograd.is_running:
                return hook(gradient)
            return step_trace.autograd.around_hook(inbox or step_trace.autograd.of_leaf(owner()), hook, gradient)

        return register(tensor, traced)

    def _register_backward_hook(self, register: Any, tensor: Any, hook: Any) -> Any:
        owner = weakref.ref(tensor)

        def traced() -> Any:
            if (step_trace := self.step_trace) and step_trace.autograd.is_running:
                step_trace.autograd.deliver(owner())
            try:
                return hook()
            except Exception as error:
                self._hook_errors.append(error)
                raise

        return register(tensor, traced)

    def _to_tensor(self, make: Any, data: Any, *arguments: Any, **options: Any) -> Any:
        """A number that Paddle's own code turns into a tensor, such as that of the ranks, is a constant."""
        step_trace = self.step_trace
        is_constant = isinstance(data, int) or (
            isinstance(data, float) and not is_users(sys._getframe(2).f_code.co_filename)
        )
        if step_trace is None or not is_constant:
            return make(data, *arguments, **options)
        with self.dispatch.hidden():
            step_trace.recording.before(Call("full", {}, {"value": data}))(result := make(data, *arguments, **options))
        return result

    def _detach(self, detach: Any, tensor: Any) -> Any:
        result = detach(tensor)
        if step_trace := self.step_trace:
            step_trace.cells.assign(result, step_trace.cells.find(tensor))
        return result

    def _rewrap(self, make: Any, tensor: Any, *arguments: Any, **options: Any) -> Any:
        """The result is another Python object, with the same values and the same gradient."""
        result = make(tensor, *arguments, **options)
        if step_trace := self.step_trace:
            step_trace.cells.assign(result, step_trace.cells.find(tensor))
            step_trace.autograd.alias(result, tensor)
        return result

    def _slice(self, cut: Any, tensor: Any, start: int, end: int) -> Any:
        result = cut(tensor, start, end)
        # A part of a parameter or a gradient is known by its memory.
        step_trace = self.step_trace
        if (
            step_trace
            and has_values(tensor)
            and not (cell := step_trace.cells.known(tensor) or step_trace.cells.find(tensor)).keeps_name
        ):
            # A buffer that is still being shared out must not be taken for the first gradients in it.
            held_gradients, cell.holds_gradients = cell.holds_gradients, False
            step_trace.recording.before(
                Call("slice", {"0": [tensor]}, {"axes": [0], "starts": [start], "ends": [end]})
            )(result)
            cell.holds_gradients = held_gradients
        return result

    def _share(self, is_reversed: bool, share: Any, tensor: Any, other: Any, *arguments: Any) -> Any:
        source, target = (other, tensor) if is_reversed else (tensor, other)
        if (step_trace := self.step_trace) and has_values(source):
            name, cell = step_trace.cells.read(source), step_trace.cells.find(source)
            if step_trace.cells.is_fixed(target):
                step_trace.recording.copy(name, step_trace.cells.find(target))
            else:
                step_trace.cells.assign(target, cell)
        return share(tensor, other, *arguments)

    def _get_gradient(self, get: Any, tensor: Any) -> Any:
        gradient = get(tensor)
        if gradient is not None and (step_trace := self.step_trace):
            step_trace.cells.see_gradient(tensor, gradient)
        return gradient

    def _clear_gradients(self, clear: Any, optimizer: Any, *arguments: Any, **options: Any) -> Any:
        if step_trace := self.step_trace:
            for parameter in given_to(optimizer):
                if parameter in self.parameters and has_values(parameter.grad):
                    step_trace.cells.of_gradient(parameter).is_cleared = True
        return clear(optimizer, *arguments, **options)

    def _set_gradient(self, store: Any, tensor: Any, gradient: Any) -> Any:
        if (step_trace := self.step_trace) and has_values(gradient) and not tensor.stop_gradient:
            source, target = step_trace.cells.find(gradient), step_trace.cells.of_gradient(tensor)
            if source is not target:
                step_trace.recording.copy(step_trace.cells.read(gradient), target)
                for base in source.bases:
                    base.holds_gradients = True
                step_trace.cells.assign(gradient, target)
        return store(tensor, gradient)

    def _read(self, read: Any, tensor: Any, *arguments: Any, **options: Any) -> Any:
        if (step_trace := self.step_trace) and (cell := step_trace.cells.known(tensor)):
            step_trace.read_by_script.update(found.name for found in (cell, *cell.bases))
        return read(tensor, *arguments, **options)
