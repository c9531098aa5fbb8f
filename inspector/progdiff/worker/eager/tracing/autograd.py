"""The backward pass, whose ops run inside C++.

A hook on each result of a forward op tells when that op's gradient is computed. The gradient op is written down at the
next event, since the script's own hooks on the same result come first.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from progdiff.ir.catalogue import plain_name
from progdiff.ir.kinds import COMMUNICATION
from progdiff.ir.names import NO_VARIABLE, gradient_name
from progdiff.ir.program import BACKWARD, LOSS, Op, Slots, Var
from progdiff.worker.eager.tracing.cells import Cell
from progdiff.worker.eager.tracing.recording import Recording, users_stack
from progdiff.worker.ops.tensors import ByTensor, Tensor, gradient_of, has_values, tensors_in

_register_hook = Tensor._register_grad_hook


@dataclass(eq=False)
class Inbox:
    """The contributions to one value's gradient that have not been used yet."""

    of: Var
    parts: list[str] = field(default_factory=list)
    #: Set for a leaf, whose gradient outlasts the pass. It is weak, or a stage's inputs would never be freed.
    leaf_reference: Callable[[], Any] | None = None

    @property
    def leaf(self) -> Any:
        return self.leaf_reference() if self.leaf_reference else None


@dataclass(eq=False)
class Node:
    op: Op
    #: For each input, where its gradient goes.
    targets: dict[str, list[Inbox | None]]
    results: list[Inbox] = field(default_factory=list)
    #: For a PyLayer: whether its forward function communicated.
    is_python: bool = False
    communicates: bool = False
    is_settled: bool = False


class Autograd:
    def __init__(self, recording: Recording, hidden: Callable[[], Any]) -> None:
        self._recording, self._tape, self._cells, self._hidden = recording, recording.tape, recording.cells, hidden
        self._inboxes: ByTensor[Inbox] = ByTensor()
        self._reached_leaves: dict[Inbox, Any] = {}
        #: The leaves that the latest pass gave a gradient to.
        self.reached: ByTensor[bool] = ByTensor()
        self._makers: dict[str, Op] = {}
        self.pending: Node | None = None
        #: Hooks fire in passes that are not recorded too.
        self.is_running = False

    def inbox(self, tensor: Any) -> Inbox | None:
        if tensor.stop_gradient:
            return None
        if (found := self._inboxes.get(tensor)) is None:
            found = self._inboxes[tensor] = Inbox(self._tape.vars[self._cells.find(tensor).name])
            found.leaf_reference = weakref.ref(tensor) if tensor.is_leaf else None
        return found

    def alias(self, tensor: Any, original: Any) -> None:
        if inbox := self.inbox(original):
            self._inboxes[tensor] = inbox

    def targets(self, operands: dict[str, list[Any]]) -> dict[str, list[Inbox | None]]:
        return {slot: [self.inbox(tensor) for tensor in tensors] for slot, tensors in operands.items()}

    def attach(self, node: Node, results: dict[str, Any]) -> None:
        for name, tensor in results.items():
            if not tensor.stop_gradient and not tensor.is_leaf:
                node.results.append(inbox := Inbox(self._tape.vars[name]))
                self._inboxes[tensor] = inbox
                _register_hook(tensor, partial(self._reach, node, inbox))

    def _reach(self, node: Node, inbox: Inbox, gradient: Any) -> None:
        if self.is_running:
            if self.pending is not node:
                self.settle()
            self.pending = node
            self._observe(inbox, gradient)

    def _observe(self, inbox: Inbox, gradient: Any) -> None:
        """Only the sum of the parts can be seen, so each is taken to be like it."""
        if self._recording.observer and has_values(gradient):
            with self._hidden():
                for name in dict.fromkeys([*inbox.parts, self.total(inbox)]):
                    if name in self._makers:
                        self._recording.observe(self._makers[name], {name: gradient})

    def _part(self, inbox: Inbox) -> str:
        return self._tape.declare(inbox.of, f"{gradient_name(inbox.of.name)}@{self._tape.number()}")

    def _emit(self, op: str, inputs: Slots, outputs: Slots, like: Op | None = None) -> None:
        attrs, stack = (like.attrs, like.callstack) if like else ({}, None)
        added = self._recording.emit(op, inputs, outputs, attrs, BACKWARD, stack)
        if like:
            added.layer, added.wrapper = like.layer, like.wrapper
        self._makers.update(dict.fromkeys(added.output_names, added))

    def total(self, inbox: Inbox) -> str | None:
        """The sum of what has come in so far."""
        if len(inbox.parts) > 1:
            parts, inbox.parts = tuple(inbox.parts), [self._part(inbox)]
            self._emit("add_n", {"0": parts}, {"0": tuple(inbox.parts)})
        return inbox.parts[0] if inbox.parts else None

    def _take_totals(self, node: Node) -> list[str | None]:
        given = [self.total(inbox) for inbox in node.results]
        for inbox in node.results:
            inbox.parts = []
        return given

    def _contribute(self, inbox: Inbox | None, part: str | None = None) -> str:
        if inbox is None:
            return NO_VARIABLE
        if inbox.leaf is not None:
            self._reached_leaves[inbox], self.reached[inbox.leaf] = inbox.leaf, True
        inbox.parts.append(part or self._part(inbox))
        return inbox.parts[-1]

    def _differentiate(self, node: Node, given: tuple[str, ...]) -> None:
        op, first = node.op, next(iter(node.targets.values()))[0]
        if op.spec.transposed and given:
            inputs = op.inputs | {"0": given[:1]}
            self._emit(op.spec.transposed, inputs, {"0": (self._contribute(first),)}, op)
            return
        outputs = {
            gradient_name(slot): tuple(map(self._contribute, inboxes))
            for slot, inboxes in node.targets.items()
            if any(inboxes)
        }
        self._emit(f"{plain_name(op.type)}_grad", op.inputs | {gradient_name("Out"): given}, outputs, op)

    def settle(self) -> None:
        node, self.pending = self.pending, None
        # A stand-in is several of Paddle's ops, so the hooks on one node's results may fire apart.
        if node is not None and ((given := tuple(filter(None, self._take_totals(node)))) or not node.is_settled):
            self._differentiate(node, given)
            node.is_settled = True

    def start(self, losses: list[Any], seeds: list[Any]) -> None:
        self.settle()
        for loss, seed in zip(losses, [*seeds, *[None] * len(losses)]):
            if (inbox := self.inbox(loss)) is None:
                continue
            if seed is None:
                inputs: Slots = {"0": (self._cells.read(loss),)}
                outputs: Slots = {"0": (self._contribute(inbox),)}
                self._recording.emit("full_like", inputs, outputs, {"value": 1.0}, BACKWARD | LOSS)
            else:
                self._recording.mark_as_gradient(self._contribute(inbox, self._cells.read(seed)))

    def deliver(self, leaf: Any) -> None:
        """Paddle has added what came in to a leaf's gradient."""
        self.settle()
        if (inbox := self.of_leaf(leaf)) and inbox.parts:
            self._observe(inbox, gradient_of(leaf))
            total, inbox.parts, cell = self.total(inbox), [], self._cells.of_gradient(leaf)
            op = self._recording.copy(total or "", cell, "add_" if cell.version and not cell.is_cleared else "assign")
            cell.is_cleared = False
            if self._recording.observer:
                with self._hidden():
                    self._recording.observe(op, {cell.name: gradient_of(leaf)})

    def finish(self) -> None:
        self.settle()
        reached, self._reached_leaves = self._reached_leaves, {}
        for leaf in reached.values():
            self.deliver(leaf)

    def of_leaf(self, tensor: Any) -> Inbox | None:
        return None if tensor is None else self._inboxes.get(tensor)

    def around_hook(self, inbox: Inbox | None, hook: Callable[[Any], Any], gradient: Any) -> Any:
        """The script's or Fleet's hook, which sees a gradient and may change it or store it."""
        if inbox is None or inbox.leaf is not None:
            self.settle()
        if inbox is None or gradient is None or (total := self.total(inbox)) is None:
            return hook(gradient)
        self._cells.assign(gradient, Cell(total))
        stored = self._cells.of_gradient(inbox.leaf) if inbox.leaf is not None else Cell("")
        version, result = stored.version, hook(gradient)
        name = self._cells.read(gradient if result is None else result)
        inbox.parts = [name] if stored.version == version else []
        return result

    def python_node(self, inputs: Slots, targets: dict[str, list[Inbox | None]], start: int) -> Node:
        """For a PyLayer whose forward function added the ops from `start` on."""
        op = Op("pd_op.py_layer", inputs, {}, {}, callstack=users_stack())
        return Node(op, targets, is_python=True, communicates=self._communicates(start))

    def _communicates(self, start: int) -> bool:
        return any(op.kind in COMMUNICATION or op.spec.forward or op.spec.transposed for op in self._tape.ops[start:])

    def around_python_backward(self, backward: Callable[[], Any], gradients: tuple[Any, ...]) -> Any:
        node = self.pending
        if node is None or not node.is_python:
            with self._hidden():  # a stand-in's, inside one op
                return backward()
        self.pending, given = None, self._take_totals(node)
        wanted = [found for found in tensors_in(gradients) if has_values(found)]
        for gradient, name in zip(wanted, given if len(given) == len(wanted) else filter(None, given)):
            if name:
                self._cells.assign(gradient, Cell(name))
        start, result = len(self._tape.ops), backward()
        if not (node.communicates or self._communicates(start)):
            # What it does on one rank is the model's own business, like any op's gradient.
            self._differentiate(node, tuple(filter(None, given)))
            return result
        results = result if isinstance(result, (tuple, list)) else (result,)
        inboxes = [inbox for found in node.targets.values() for inbox in found]
        results = results if len(results) == len(inboxes) else tensors_in(results)
        for inbox, gradient in zip(inboxes if len(results) == len(inboxes) else filter(None, inboxes), results):
            if inbox and isinstance(gradient, Tensor):
                self._contribute(inbox, self._cells.read(gradient))
        return result
