"""The probe on process groups, Paddle's own and the stand-in alike."""

import importlib
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import paddle

from progdiff.ir.kinds import Kind
from progdiff.ir.program import Op
from progdiff.worker.eager.tracing.tracer import StepTrace, Tracer
from progdiff.worker.ops.calls import Call
from progdiff.worker.ops.group_calls import METHODS, Exchange, exchange_of, group_around
from progdiff.worker.ops.tensors import extent, gradient_of
from progdiff.worker.patches import with_subclasses, wrap
from progdiff.worker.source_lines import is_called_by_script, line_of_op


class _Task:
    """Tells when the script waits for a collective."""

    def __init__(self, task: Any, on_wait: Callable[[], None]) -> None:
        self._task, self._on_wait = task, on_wait

    def __getattr__(self, name: str) -> Any:
        self._on_wait()  # `wait`, `synchronize` or `is_completed`
        return getattr(self._task, name)


class Collectives:
    def __init__(self, tracer: Tracer, on_call: Callable[[Exchange, int | None], None]) -> None:
        """`on_call` is also told the other rank, if the script itself sends or receives."""
        self._tracer, self._on_call = tracer, on_call
        #: The script's own collectives whose result went into a tensor that nothing else holds.
        self._private: dict[StepTrace, list[tuple[Op, list[Any]]]] = {}
        #: How many transfers the batch that is under way has had.
        self._batched: int | None = None
        #: The rings with a collective that the script has started and not waited for.
        self._unawaited: set[int] = set()

    @contextmanager
    def _batch(self, guard: Any, *arguments: Any, **options: Any) -> Iterator[None]:
        self._batched = 0
        with guard(*arguments, **options):
            yield
        self._batched = None

    def install(self, group_class: Any) -> None:
        batches = importlib.import_module("paddle.distributed.communication.batch_isend_irecv")
        for name in vars(batches).keys() & {"_coalescing_manager", "_with_batch_p2p_guard"}:
            wrap(batches, name, self._batch)
        for device in (paddle.device, paddle.device.cuda):
            wrap(device, "synchronize", self._synchronise_device)
        for owner in with_subclasses(group_class):
            for name in [name for name in vars(owner) if name.removesuffix("_on_calc_stream") in METHODS]:
                wrap(owner, name, partial(self._call, name))

    def _awaits(self, ring: int) -> None:
        if ring in self._unawaited and (step_trace := self._tracer.step_trace):
            self._unawaited.remove(ring)
            step_trace.recording.emit("sync_comm_stream", {}, {}, {"ring_id": ring})

    def _synchronise_device(self, synchronise: Any, *arguments: Any, **options: Any) -> Any:
        for ring in sorted(self._unawaited):
            self._awaits(ring)
        return synchronise(*arguments, **options)

    def _is_shared_by_stages(self, exchange: Exchange) -> bool:
        shared = self._tracer.parameters.shared
        own = {extent(found) for found in (*shared, *map(gradient_of, shared)) if found is not None}
        return any(extent(found) in own - {None} for found in exchange.given)

    def _attrs(self, exchange: Exchange, group: Any) -> dict[str, Any]:
        attrs = {"ring_id": group.id, "ranks": list(group.ranks), "reduce_type": exchange.reduction}
        attrs |= {"root": exchange.root, "peer": exchange.peer, "num": exchange.parts if exchange.parts > 1 else None}
        attrs["shared_weight"] = (exchange.peer is None and self._is_shared_by_stages(exchange)) or None
        if self._batched is not None:
            attrs["with_previous"], self._batched = bool(self._batched) or None, self._batched + 1
        return {name: value for name, value in attrs.items() if value is not None}

    def _call(self, method: str, perform: Any, process_group: Any, *arguments: Any, **options: Any) -> Any:
        dispatch = self._tracer.dispatch
        exchange, group = exchange_of(method, arguments, options), group_around(process_group)
        is_own_transfer = exchange.peer is not None and group is not None and is_called_by_script()
        self._on_call(exchange, group.ranks[exchange.peer] if is_own_transfer else None)
        if (step_trace := self._tracer.step_trace) is None or group is None:
            with dispatch.hidden():
                return perform(process_group, *arguments, **options)
        is_blocking = options.get("sync_op", [None, *arguments][-1]) is not False
        is_left_running = not is_blocking and exchange.peer is None and is_called_by_script()
        if is_blocking:
            self._awaits(group.id)  # a ring's collectives run in order
        with dispatch.hidden():
            operands = {"0": exchange.given} if exchange.given else {}
            attrs = self._attrs(exchange, group) | ({"use_calc_stream": False} if is_left_running else {})
            after = step_trace.recording.before(Call(exchange.op, operands, attrs), exchange.result)
            for part in exchange.given:  # a stage frees what it has sent, which leaves a tensor of one element
                var = step_trace.tape.vars[step_trace.cells.find(part).name]
                if var.name.startswith("%"):
                    var.shape = tuple(part.shape)
            task = perform(process_group, *arguments, **options)
            op, _ = after(exchange.result)
        cells = [step_trace.cells.find(found) for found in exchange.result]
        is_private = cells and not any(cell.keeps_name or cell.bases for cell in cells)
        if is_private and op.kind is not Kind.RECV and is_called_by_script():
            self._private.setdefault(step_trace, []).append((op, [weakref.ref(found) for found in exchange.result]))
        if is_left_running:
            self._unawaited.add(group.id)
            return _Task(task, partial(self._awaits, group.id))
        return task

    def results_used(self, step_trace: StepTrace) -> dict[str, bool]:
        """For each of the script's collectives, by its place: whether its result was used, or still may be."""
        read = step_trace.read_by_script.union(*(op.input_names for op in step_trace.tape.ops))
        found: dict[str, bool] = {}
        for op, tensors in self._private.pop(step_trace, ()):
            is_kept = any(tensor() is not None for tensor in tensors)
            place = f"{op.spec.name} at {line_of_op(op)}"
            found[place] = found.get(place, False) or is_kept or not read.isdisjoint(op.output_names)
        return found
