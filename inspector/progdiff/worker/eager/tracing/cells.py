"""Which variable a tensor is.

Most tensors are known by their Python object. Gradients get a new object on every access, and fused buffers hold many
tensors, so those are known by the memory that they occupy at the moment.
"""

import re
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from operator import methodcaller
from typing import Any, NamedTuple

from progdiff.ir.names import gradient_name
from progdiff.ir.program import FORWARD, Op, Slots
from progdiff.worker.eager.parameters import Parameters
from progdiff.worker.eager.tracing.tape import Tape
from progdiff.worker.ops.tensors import ByTensor, extent, gradient_of, has_values

_MADE_UP_NAME = re.compile(r"generated_tensor|eager_tmp|dygraph_tmp|_generated_var|eager_in_tmp|^$")
_MASTER = re.compile(r"_fp32_master_\d+$")
_OPTIMIZER_STATE = re.compile(r"_(moment\d?|moment2_max|beta\d_pow_acc|velocity|fp32_master)_\d+$")
Extent = tuple[int, int]


@dataclass(eq=False)
class Cell:
    """One stretch of memory."""

    name: str
    #: Otherwise each write makes a new variable.
    keeps_name: bool = False
    #: For a view, the cells whose memory it shares, and how often they had been written when it last agreed with them.
    bases: list["Cell"] = field(default_factory=list)
    seen: int = 0
    is_whole_view: bool = True
    members: list["Cell"] = field(default_factory=list)
    version: int = 0
    #: Whether it is a gradient that the script has cleared since the last backward pass.
    is_cleared: bool = False
    #: A gradient has moved into it, so it is to be looked up by its memory.
    holds_gradients: bool = False

    @property
    def writes_to_bases(self) -> int:
        return sum(base.version for base in self.bases)


class Region(NamedTuple):
    """A parameter or a gradient, as the tensor that holds it at the moment and as a cell."""

    tensor: Callable[[], Any]
    cell: Callable[[], Cell]


def _weakly(ask: Callable[[Any], Any], tensor: Any) -> Callable[[], Any]:
    """Asks later, and gives None if the tensor has been freed by then."""
    reference = weakref.ref(tensor)
    return lambda: None if (alive := reference()) is None else ask(alive)


class Cells:
    def __init__(self, tape: Tape, parameters: Parameters, emit: Callable[[str, Slots, Slots], Op]) -> None:
        self._tape, self._parameters, self._emit = tape, parameters, emit
        self._known: ByTensor[Cell] = ByTensor()
        self._named: dict[str, Cell] = {}
        self._leaves: ByTensor[Cell] = ByTensor()
        self._regions: dict[Extent, Region] = {}
        self._buffers: dict[tuple[str, ...], Cell] = {}
        #: Whether an unknown tensor is taken for a batch, unless it was computed from something with a gradient.
        self.expects_batch = True
        self.on_batch: Callable[[str, Any], None] = lambda name, tensor: None

    def members_of(self, name: str) -> list[str]:
        return [member.name for member in self._named[name].members] if name in self._named else []

    def named(self, like: Any, name: str, **flags: bool) -> Cell:
        if name not in self._named:
            self._named[name] = Cell(self._tape.declare(like, name, **flags), keeps_name=True)
        return self._named[name]

    def of_parameter(self, parameter: Any) -> Cell:
        known = self._parameters.known(parameter)
        return self.named(known, known.name, persistable=True, parameter=True, distributed=known.distributed)

    def of_gradient(self, tensor: Any) -> Cell:
        tensor = self._parameters.whole_of(tensor)
        if tensor in self._parameters:
            known = self._parameters.known(tensor)
            return self.named(known, gradient_name(known.name))
        cell = self._leaves.get(tensor) or self.named(tensor, gradient_name(f"%{self._tape.number()}"))
        self._leaves[tensor] = cell
        return cell

    def see_gradient(self, leaf: Any, gradient: Any) -> None:
        """It may outlive the leaf by which its memory is found, such as a stage's or a recomputed block's input."""
        if cell := self._leaves.get(leaf):
            self._known[gradient] = cell

    def assign(self, tensor: Any, cell: Cell) -> None:
        self._known[tensor] = cell

    def known(self, tensor: Any) -> Cell | None:
        return self._known.get(tensor)

    def is_fixed(self, tensor: Any) -> bool:
        """Whether it stays the same variable when it is given other memory."""
        return self._parameters.whole_of(tensor) in self._parameters or (
            has_values(tensor) and self.find(tensor).keeps_name
        )

    def _owner_of(self, span: Extent) -> Region | None:
        """The region that is exactly this stretch, if it has not moved since the last survey."""
        region = self._regions.get(span)
        return region if region and extent(region.tensor()) == span else None

    def _survey_memory(self) -> None:
        regions = []
        for owner in (*self._parameters, *(leaf for leaf, _ in self._leaves.items())):
            gradient = _weakly(self.of_gradient, owner)
            for holder in (owner, getattr(owner, "fw_storage", None)):  # sharding's third level keeps a slice there
                if holder is not None:
                    regions.append(Region(_weakly(methodcaller("_grad_ivar"), holder), gradient))
                    regions.append(Region(_weakly(lambda own: getattr(own, "main_grad", None), holder), gradient))
            if owner in self._parameters:
                regions.append(Region(lambda owner=owner: owner, partial(self.of_parameter, owner)))  # type: ignore[misc]
        self._regions = {span: region for region in regions if (span := extent(region.tensor())) and span[0] < span[1]}

    def _by_memory(self, tensor: Any) -> Cell | None:
        if (span := extent(tensor)) is None:
            return self._by_name(tensor)
        if owner := self._owner_of(span) or self._owner_by_name(tensor, span):
            return owner.cell()
        self._survey_memory()
        if span in self._regions:
            return self._regions[span].cell()
        met = [found for found in sorted(self._regions) if found[0] < span[1] and span[0] < found[1]]
        if not met:
            return None
        cells = [self._regions[found].cell() for found in met]
        if self._parameters.are_sliced and len(cells) == 1:
            return cells[0]
        if span[0] <= met[0][0] and met[-1][1] <= span[1]:
            return self._buffer(tensor, cells, {})
        offset = (span[0] - met[0][0]) // tensor.element_size()
        part = self.named(tensor, f"{cells[0].name}[{offset}:{offset + int(tensor._numel())}]")
        if not part.bases:
            part.bases, part.is_whole_view, part.seen = cells, False, -1
        return part

    def _owner_by_name(self, tensor: Any, span: Extent) -> Region | None:
        """Paddle names a gradient after its parameter, which spares a survey of all of them."""
        owner = self._parameters.with_paddles_name(tensor.name.removesuffix("@GRAD").removeprefix("main_grad@"))
        if owner is None or extent(gradient_of(owner)) != span:
            return None
        return Region(partial(gradient_of, owner), partial(self.of_gradient, owner))

    def _by_name(self, tensor: Any) -> Cell | None:
        """A sparse gradient has no one stretch of memory."""
        owners = (found for found in self._parameters if gradient_name(found.name) == tensor.name)
        return next(map(self.of_gradient, owners), None)

    def _buffer(self, tensor: Any, members: list[Cell], attrs: dict[str, Any]) -> Cell:
        names = tuple(member.name for member in members)
        if names not in self._buffers:
            is_state = self._tape.vars[names[0]].persistable
            number = sum(self._tape.vars[cell.name].persistable == is_state for cell in self._buffers.values())
            name = f"fused_{number}" if is_state else gradient_name(f"fused_{number}")
            self._buffers[names] = cell = self.named(tensor, name, persistable=is_state)
            cell.members = members
            outputs = {"Output": names, "FusedOutput": (name,)}
            self._tape.declarations.append(Op("pd_op.coalesce_tensor", {"Input": names}, outputs, attrs, FORWARD))
        return self._buffers[names]

    def _fused_by_paddle(self, tensor: Any) -> Cell | None:
        """A parameter that has left its buffer is still meant to be in it."""
        for fusion in self._parameters.fusions:
            if (span := extent(tensor)) and span == extent(fusion.gradients):
                return self._buffer(tensor, [self.of_gradient(member) for member in fusion.members], {})
            if span and span == extent(fusion.buffer):
                detached = [self._parameters.known(member).name for member in fusion.detached()]
                members = [self.of_parameter(member) for member in fusion.members]
                return self._buffer(tensor, members, {"detached": detached})
        return None

    def find(self, tensor: Any) -> Cell:
        tensor = self._parameters.whole_of(tensor)
        known = self._known.get(tensor)
        if known and not known.holds_gradients:
            return known
        # A parameter that is alone in its buffer has the buffer's memory, and is still itself.
        cell = self.of_parameter(tensor) if tensor in self._parameters else self._fused_by_paddle(tensor)
        is_state = (tensor.persistable and not _MADE_UP_NAME.search(tensor.name)) or _MASTER.search(tensor.name)
        if cell is None and not (is_state and _OPTIMIZER_STATE.search(tensor.name)):
            cell = self._by_memory(tensor) or known
        if cell is None and is_state:
            cell = self.named(tensor, tensor.name, persistable=True)
        elif cell is None:
            is_batch = self.expects_batch and tensor.is_leaf
            cell = Cell(self._tape.declare(tensor, fed=is_batch))
            self.on_batch(cell.name, tensor)
            if not is_batch:
                self._emit("untraced", {}, {"0": (cell.name,)})
        self._known[tensor] = cell
        return cell

    def _renew(self, cell: Cell) -> str:
        if not cell.keeps_name:
            cell.name = self._tape.declare(self._tape.vars[cell.name])
        cell.version += 1
        for member in cell.members:
            member.version += 1
        return cell.name

    def read(self, tensor: Any) -> str:
        cell = self.find(tensor)
        if cell.seen != cell.writes_to_bases:
            names, cell.seen = tuple(base.name for base in cell.bases), cell.writes_to_bases
            self._emit("assign" if cell.is_whole_view else "untraced", {"0": names}, {"0": (self._renew(cell),)})
        return cell.name

    def overwrite(self, cell: Cell, tensor: Any) -> str:
        """The variable that an op writes in place. `write_through` must follow the op."""
        if not cell.keeps_name:
            cell.name = self._tape.declare(tensor)
            cell.version += 1
            return cell.name
        return self._renew(cell)

    def write_through(self, cell: Cell) -> None:
        if cell.bases:
            inputs = (cell.name, *(base.name for base in cell.bases if not cell.is_whole_view))
            outputs = tuple(map(self._renew, cell.bases))
            self._emit("assign" if cell.is_whole_view else "untraced", {"0": inputs}, {"0": outputs})
            cell.seen = cell.writes_to_bases

    def create(self, tensor: Any, operands: list[Any]) -> str:
        """For an op's new result, which may be a view of its first operand."""
        cell = self._known[tensor] = Cell(self._tape.declare(tensor))
        own, viewed = extent(tensor), operands and extent(operands[0])
        if own and viewed and viewed[0] <= own[0] < viewed[1]:
            base = self.find(operands[0])
            cell.bases, cell.is_whole_view = base.bases or [base], own == viewed and base.is_whole_view
            cell.seen = cell.writes_to_bases
        return cell.name
