"""The layer of the user's model that each op belongs to, from a trace or from names, scopes and call stacks."""

import re

from progdiff.ir.authors import Author, author_of
from progdiff.ir.flow import ENTRY, Flow, flow_of
from progdiff.ir.gradients import gradients_of
from progdiff.ir.kinds import MARKERS, Kind
from progdiff.ir.lineage import lineage_of
from progdiff.ir.names import base_name, differentiated, is_gradient
from progdiff.ir.program import Op, Program, derived

#: From the outermost layer inwards. Empty for an op that serves the whole model.
Path = tuple[str, ...]
_FORWARD = re.compile(r'File "((?:.*[/\\])?(.+))", line (\d+), in forward')


def _scope(op: Op) -> Path:
    named = str(op.attrs.get("struct_name") or op.attrs.get("op_namescope") or "")
    if scope := tuple(filter(None, named.split("/"))):
        return scope
    # The innermost call is the parameter's own layer.
    calls = filter(None, map(_FORWARD.search, op.callstack))
    return tuple(f"{found[2]}:{found[3]}" for found in calls if author_of(found[1]) is not Author.PADDLE)[:-1]


def _of_parameter(name: str, user: Op) -> Path:
    *owners, last = re.split(r"[./]", name.removesuffix(".dist"))
    owners = owners or [re.sub(r"_(?:[wb]|weight|bias|scale)(?:_\d+)?$", "", last)]
    # A generated name, such as linear_3.w_0, says nothing of the layers around it.
    return tuple(owners) if owners[1:] or not last[-1:].isdigit() else (*_scope(user), *owners)


def _latest(flow: Flow, values: list[int], paths: list[Path]) -> Path:
    makers = [flow.producer[value] for value in values if flow.producer[value] != ENTRY and paths[flow.producer[value]]]
    return paths[max(makers)] if makers else ()


@derived
def layers_of(program: Program) -> list[Path]:
    """By position. An op with no parameter goes with the layer before it, and a gradient with its forward op."""
    flow, gradients, lineage = flow_of(program), gradients_of(program), lineage_of(program)
    parameters = gradients.parameters | gradients.computed.keys()
    served: dict[int, set[str]] = {at: set(names) for at, names in gradients.carried.items()}
    for route in gradients.routes:
        for position in (*route.steps, route.update):
            served.setdefault(position, set()).add(route.parameter)
    homes: dict[str, Path] = {}
    paths: list[Path] = []
    for position, op in enumerate(flow.ops):
        reads = flow.reads[position] if op.kind not in MARKERS and op.kind is not Kind.COALESCE else []
        named = [flow.name[lineage.root[value]] for value in reads[:8]]
        if op.phase == "optimize" and not op.sub_blocks:
            named += map(base_name, op.output_names[:1])
        own = served.get(position) or [name for name in named if name in parameters]
        if op.kind is Kind.DECLARE or position in lineage.original:
            path = paths[lineage.original[position]] if position in lineage.original else ()
        elif op.layer is not None:
            path = tuple(filter(None, op.layer.split(".")))
        elif own:
            found = {homes.setdefault(name, _of_parameter(program.parameter_paths.get(name, name), op)) for name in own}
            path = homes[next(iter(own))] if len(found) == 1 or position not in served else ()
        elif op.phase == "backward":
            results = (differentiated(name) for name in op.input_names if is_gradient(name))
            maker = next((at for name in results if (at := flow.last_writer(name, position)) != ENTRY), None)
            path = _latest(flow, reads, paths) if maker is None else paths[maker]
        else:
            path = _latest(flow, reads, paths) if op.phase == "forward" else ()
        paths.append(path)
    for position in reversed(range(len(paths))):
        is_supplier = not flow.reads[position] or flow.ops[position].kind is Kind.DECLARE
        if is_supplier and not paths[position] and flow.ops[position].kind is not Kind.COALESCE:
            paths[position] = next((paths[user] for user in flow.users(position, 1)), ())
    return paths
