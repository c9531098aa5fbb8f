"""Turns a recorded step's ops and marks into a trace: a program with dataflow and roles."""

from collections.abc import Iterable
from typing import Any

from progdiff.ir.catalogue import kind_of
from progdiff.ir.kinds import Kind
from progdiff.ir.program import BACKWARD, FORWARD, OPTIMIZE
from progdiff.readers.trace import FORMAT, VERSION
from progdiff.runner.worker.eager.log import LoggedOp, LoggedSlots, LoggedTensor

Json = dict[str, Any]
_ACCUMULATION = "GradNodeAccumulation"


class TraceBuilder:
    def __init__(self, state: set[str]) -> None:
        """`state` names the optimizer's persistent tensors."""
        self.state = state
        self.vars: list[Json] = []
        self.ops: list[Json] = []
        self.role = FORWARD
        self._at: dict[str, Json] = {}
        self._named: dict[str, Json] = {}
        self._cast_from: dict[str, list[Json]] = {}
        self._accumulated: set[str] = set()
        #: The parameter whose gradient is being accumulated, and that gradient.
        self._accumulating: tuple[str, LoggedTensor] | None = None

    def _new(self, tensor: LoggedTensor, name: str | None = None, **flags: bool) -> Json:
        var = self._named.get(name or "")
        if var is None:
            var = {"name": name or f"%{len(self.vars)}", "dtype": tensor.dtype, "shape": list(tensor.shape), **flags}
            self.vars.append(var)
            self._named[var["name"]] = var
        self._at[tensor.address] = var
        return var

    def _read(self, tensor: LoggedTensor) -> Json:
        var = self._at.get(tensor.address)
        if var is not None and (var["shape"], var["dtype"]) == (list(tensor.shape), tensor.dtype):
            return var
        return (
            self._new(tensor, tensor.name, persistable=True)
            if tensor.name in self.state
            else self._new(tensor, fed=True)
        )

    def _add(self, op_type: str, inputs: dict[str, list[Json]], outputs: dict[str, list[Json]], **attrs: Any) -> None:
        self.ops.append({"type": op_type, "role": self.role, "inputs": inputs, "outputs": outputs, "attrs": attrs})

    def _add_logged(self, op: LoggedOp) -> None:
        inputs = {str(at): [self._read(tensor) for tensor in tensors] for at, (_, tensors) in enumerate(op.inputs)}
        if op.api == _ACCUMULATION:
            if self._accumulating and inputs.get("0"):
                self._accumulate(*self._accumulating, inputs["0"][0])
            self._accumulating = None
            return
        # Only an op that says so works in place; any other just got a freed address.
        overwritten = {tensor.address for tensor in _tensors(op.inputs)} if op.api.endswith("_") else set()
        outputs = {
            str(at): [
                self._at[tensor.address] if tensor.address in overwritten else self._new(tensor) for tensor in tensors
            ]
            for at, (_, tensors) in enumerate(op.outputs)
        }
        if op.api == "cast" and inputs.get("0") and outputs.get("0") and inputs["0"][0].get("persistable"):
            self._cast_from[outputs["0"][0]["name"]] = inputs["0"]
        elif kind_of(op.api) is Kind.UPDATE and inputs.get("0"):
            # Updating a widened copy that is then written back is updating the parameter.
            inputs["0"] = outputs["0"] = self._cast_from.get(inputs["0"][0]["name"], inputs["0"])
        self._add(f"pd_op.{op.api}", inputs, outputs)

    def _accumulate(self, parameter: str, tensor: LoggedTensor, incoming: Json) -> None:
        gradient = self._new(tensor, f"{parameter}@GRAD")
        if incoming is not gradient:
            incoming["name"] = f"{parameter}@GRAD@{incoming['name']}"
            earlier = [gradient] if parameter in self._accumulated else []
            self._add("pd_op.add_", {"0": earlier, "1": [incoming]}, {"0": [gradient]})
        self._accumulated.add(parameter)

    def _add_mark(self, mark: Json, tensors: list[LoggedTensor]) -> None:
        if "role" in mark:
            self.role = mark["role"]
        elif "name" in mark:
            for tensor in tensors:
                self._new(tensor, mark["name"], **mark.get("flags", {}))
        elif "gradient_of" in mark:
            self._accumulating = (mark["gradient_of"], tensors[0]) if tensors else None
        elif "buffer" in mark:
            members = [self._named[name] for name in mark["members"] if name in self._named]
            self._add(
                "coalesce_tensor",
                {},
                {"FusedOutput": [self._named[mark["buffer"]]], "Output": members},
                **mark["attrs"],
            )
        elif "collective" in mark and tensors:
            if mark["collective"] == "p_recv":
                self._add("pd_op.p_recv", {}, {"0": [self._new(tensors[0])]}, **mark["attrs"])
            else:
                read = [self._read(tensor) for tensor in tensors]
                self._add(
                    f"pd_op.{mark['collective']}",
                    {"0": read[-1:]},
                    {} if mark["collective"] == "p_send" else {"0": read[:1]},
                    **mark["attrs"],
                )

    def _add_bucket(self, index: int, reducer: Json) -> None:
        """DataParallel averages buckets of gradients from C++, and logs only which bucket."""
        members = [self._named[f"{name}@GRAD"] for name in reducer["buckets"][index] if f"{name}@GRAD" in self._named]
        if members:
            buffer = self._new(LoggedTensor(f"bucket {index}", "", members[0]["dtype"], (0,)), f"bucket_{index}@GRAD")
            self._add(
                "coalesce_tensor", {"Input": members}, {"FusedOutput": [buffer], "Output": members}, copy_data=True
            )
            self._add("pd_op.all_reduce", {"0": [buffer]}, {"0": [buffer]}, reduce_type=4, **reducer["attrs"])

    def build(self, entries: Iterable[LoggedOp | Json], reducer: Json | None) -> Json:
        probed: list[LoggedTensor] | None = None
        buckets: list[int] = []
        for entry in entries:
            if isinstance(entry, LoggedOp) and probed is not None:
                probed += _tensors(entry.inputs)[:1]
            elif isinstance(entry, LoggedOp):
                self._add_logged(entry)
                # The reducer's hook runs inside the accumulation of a bucket's last gradient.
                while buckets and reducer and entry.api == _ACCUMULATION:
                    self._add_bucket(buckets.pop(0), reducer)
            elif "probe" in entry:
                probed = []
            elif "bucket" in entry:
                buckets.append(entry["bucket"])
            else:
                self._add_mark(entry, probed or [])
                probed = None
        self._settle_roles()
        for op in self.ops:
            for side in ("inputs", "outputs"):
                op[side] = {slot: [var["name"] for var in found] for slot, found in op[side].items()}
        used = {
            name for op in self.ops for side in ("inputs", "outputs") for names in op[side].values() for name in names
        }
        return {
            "format": FORMAT,
            "version": VERSION,
            "vars": [var for var in self.vars if var["name"] in used],
            "ops": self.ops,
        }

    def _settle_roles(self) -> None:
        """Outside `backward` and `step`, an op that handles a gradient is no forward op."""
        gradients: set[int] = set()
        first_use: dict[int, int] = {}
        for op in self.ops:
            read = [var for found in op["inputs"].values() for var in found]
            if op["role"] == FORWARD and any(id(var) in gradients or "@GRAD" in var["name"] for var in read):
                op["role"] = BACKWARD if op["type"] == "pd_op.p_send" else OPTIMIZE
            if op["role"] != FORWARD:
                gradients.update(
                    id(var) for found in op["outputs"].values() for var in found if not var.get("parameter")
                )
            for var in read:
                first_use.setdefault(id(var), op["role"])
        for op in self.ops:
            if op["type"] == "pd_op.p_recv":
                op["role"] = first_use.get(id(op["outputs"]["0"][0]), op["role"])


def _tensors(slots: LoggedSlots) -> list[LoggedTensor]:
    return [tensor for _, tensors in slots for tensor in tensors]
