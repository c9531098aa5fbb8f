"""The model as a tree, with each layer's ops, changes, collectives and cost. Repeated layers are folded."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from progdiff.cost.estimate import cost_of
from progdiff.cost.memory import ACTIVATIONS
from progdiff.diff.result import Entry, ProgramDiff
from progdiff.ir.flow import flow_of
from progdiff.ir.gradients import gradients_of
from progdiff.ir.job import Job
from progdiff.ir.kinds import COMMUNICATION
from progdiff.ir.layers import Path, layers_of
from progdiff.ir.lineage import lineage_of
from progdiff.ir.names import without_numbers
from progdiff.report import words
from progdiff.report.document import Span, Table, shortened

_LONGEST_PERIOD = 64
_ROLES = ("forward", "backward", "optimize")
WHOLE_MODEL = "(whole model)"


@dataclass(eq=False)
class Layer:
    name: str
    children: list["Layer"] = field(default_factory=list)
    #: Its own ops, without its children's.
    entries: list[Entry] = field(default_factory=list)
    #: With its children's: ops by role, `changed`, `collectives`, `parameters`, `flops` and `held` (bytes at the peak).
    totals: Counter[str] = field(default_factory=Counter)
    #: Equal for layers that repeat each other.
    form: object = None


def _group(name: str, members: list[Layer]) -> Layer:
    group = Layer(name, members, form=tuple(member.form for member in members))
    for member in members:
        group.totals.update(member.totals)
    return group


def _folded(layers: list[Layer]) -> list[Layer]:
    codes: dict[object, int] = {}
    # As a string, a long stretch is compared at C speed.
    text, result, at = "".join(chr(codes.setdefault(layer.form, len(codes))) for layer in layers), [], 0
    while at < len(layers):
        period, times = 1, 1
        for length in range(1, min(_LONGEST_PERIOD, (len(layers) - at) // 2) + 1):
            count = 1
            while text.startswith(text[at : at + length], at + count * length):
                count += 1
            if count > 1 and length * count > period * times:
                period, times = length, count
        run = [layers[start : start + period] for start in range(at, at + period * times, period)]
        repeats = [part[0] if period == 1 else _group(f"{part[0].name} … {part[-1].name}", part) for part in run]
        result.append(repeats[0] if times == 1 else _group(f"{times} × {repeats[0].name}", repeats))
        at += period * times
    return result


def _finish(layer: Layer) -> None:
    layer.form = (without_numbers(layer.name), layer.totals["parameters"])
    for child in layer.children:
        _finish(child)
        layer.totals.update(child.totals)
    layer.form = (layer.form, *(child.form for child in layer.children))
    layer.children = _folded(layer.children)


def layer_named(diff: ProgramDiff, path: str) -> Layer:
    """With the ops of all layers inside it."""
    layer, paths, flow = Layer(path), layers_of(diff.program), flow_of(diff.program)
    for entry in diff.entries:
        if entry.op in flow.position and f"{'.'.join(paths[flow.position[entry.op]])}.".startswith(f"{path}."):
            layer.entries.append(entry)
    return layer


def layer_tree(diff: ProgramDiff, job: Job) -> Layer:
    """`job` holds the program that the diff leads to. Ops that only the other side has count as changes."""
    program, root = diff.program, Layer("")
    layers: dict[Path, Layer] = {(): root}

    def layer_at(path: Path) -> Layer:
        if path not in layers:
            layer_at(path[:-1]).children.append(layers.setdefault(path, Layer(path[-1])))
        return layers[path]

    flow, paths, cost = flow_of(program), layers_of(program), cost_of(job, program)
    homes = [layer_at(path) if path else root for path in paths]
    homes = [layer_at((WHOLE_MODEL,)) if home is root else home for home in homes]
    for op, home in zip(flow.ops, homes):
        home.totals[op.phase] += 1
        home.totals["collectives"] += op.kind in COMMUNICATION
    for entry in diff.entries:
        if entry.op in flow.position:
            home = homes[flow.position[entry.op]]
        elif diff.a is not None:
            home = layer_at(layers_of(diff.a)[flow_of(diff.a).position[entry.op]] or (WHOLE_MODEL,))
        home.entries.append(entry)
        home.totals["changed"] += entry.status != "same"
    for position, flops in cost.flops_by_op.items():
        homes[position].totals["flops"] += flops
    root_of, unplaced = lineage_of(program).root, set(gradients_of(program).parameters)
    for reads, home in zip(flow.reads, homes):
        for name in (
            unplaced.intersection(flow.name[root_of[value]] for value in reads) if home.name != WHOLE_MODEL else ()
        ):
            unplaced.remove(name)
            home.totals["parameters"] += flow.var(name).bytes or 0
    for found, size in cost.memory.at_peak:
        if found.start >= 0 and cost.memory.part_of(found) == ACTIVATIONS:
            homes[found.start].totals["held"] += size
    _finish(root)
    return root


def _rows(layer: Layer, depth: int, opened: set[Layer], name_cells: int) -> Iterator[tuple[list[str | Span], Layer]]:
    sign, totals = "  " if not layer.children else "- " if layer in opened else "+ ", layer.totals
    name = "  " * depth + sign
    yield (
        [
            name + shortened(layer.name, max(name_cells - len(name), 8)),
            ("/".join(str(totals[role]) for role in _ROLES), "dim"),
            (f"{totals['changed']:,}" * bool(totals["changed"]), "changed"),
            f"{totals['collectives']:,}" * bool(totals["collectives"]),
            *(words.size(totals[key]) * bool(totals[key]) for key in ("parameters", "held")),
            words.flops(totals["flops"]).removesuffix("FLOP") * bool(totals["flops"]),
        ],
        layer,
    )
    for child in layer.children if layer in opened else ():
        yield from _rows(child, depth + 1, opened, name_cells)


def layer_table(root: Layer, opened: set[Layer], width: int) -> Table:
    header = ["layer", "ops F/B/O", "diff", "comm", "weights", "at peak", "FLOP"]
    table = Table(header, [])
    for name_cells in (60, 40, 30, 24, 20, 16, 12):
        found = [row for child in root.children for row in _rows(child, 0, opened, name_cells)]
        table = Table(header, [cells for cells, _ in found], [layer for _, layer in found])
        if table.width <= width:
            break
    return table
