"""Trains the script's plain program in one process, on what a variant's ranks recorded.

Each batch runs by itself, and each update applies the mean of the gradients. So batch statistics and a loss that is
no plain mean come out as they do on the ranks.
"""

from typing import Any

import numpy as np
import paddle

from progdiff.ir import operands
from progdiff.ir.flow import flow_of
from progdiff.ir.kinds import COMMUNICATION, MARKERS, Kind
from progdiff.ir.names import (
    base_name,
    is_gradient,
)
from progdiff.ir.program import Op
from progdiff.protocol.task import work_folder
from progdiff.worker.one_card.arrays import ArraySteps
from progdiff.worker.one_card.summaries import NotComparable, perturbed
from progdiff.worker.scopes import tensor_in, widened
from progdiff.worker.static import recording
from progdiff.worker.static.dropout import NoDropout, PinDropout, seed_for
from progdiff.worker.static.examination import batch_label
from progdiff.worker.static.programs import ScriptProgram
from progdiff.worker.static.rewriting import Copy, Feed, Rewrite
from progdiff.worker.watch import Arrays, Watch, as_float


class _DenseGradients(Rewrite):
    """Rows that are picked out cannot be averaged as arrays."""

    def begin(self, desc: Any) -> None:
        for var in (var for block in desc.blocks for var in block.vars if var.type.HasField("selected_rows")):
            dense = getattr(var.type, "lod_tensor" if hasattr(var.type, "lod_tensor") else "dense_tensor")
            dense.tensor.CopyFrom(var.type.selected_rows)
            var.type.ClearField("selected_rows")
            var.type.type = 7

    def op(self, op: Op, descs: list[Any], block: Any) -> list[Any]:
        if op.attrs.get("lazy_mode"):
            raise NotComparable("lazy updates depend on how the batch is divided")
        for attr in descs[0].attrs:
            attr.b &= attr.name != "is_sparse"
        return descs


def _sections(program: ScriptProgram) -> list[list[Op]]:
    """The schedule, the gradients and the update. What only serves to reduce a metric over ranks is left out."""
    kept, reduced = [], set[str]()
    for op in flow_of(program.ir).ops:
        if op.kind in COMMUNICATION or (op.kind not in MARKERS and not reduced.isdisjoint(op.input_names)):
            if op.block or op.phase != "forward":
                raise NotComparable("the model itself communicates, so one process cannot train it")
            reduced.update(op.output_names)
        elif not op.block and op.kind not in MARKERS | {Kind.FEED}:
            kept.append(op)
    last = max(op.index for op in kept if op.phase == "backward")
    others = [op for op in kept if op.phase != "lr"]
    return [
        [op for op in kept if op.phase == "lr"],
        [op for op in others if op.index <= last],
        [op for op in others if op.index > last],
    ]


class _Recordings:
    """All ranks' recordings, put together again."""

    def __init__(self, folder: str) -> None:
        ranks = sorted(int(path.name.split(".")[1]) for path in work_folder(folder).glob("recording.*.state0.npz"))
        self._files: dict[int, list[recording.Files]] = {}
        self._parts: dict[str, dict[int, Any]] = {}
        for files in (recording.Files(folder, rank) for rank in ranks):
            place, state = files.load("state0")
            self._files.setdefault(int(place["batch"]), []).append(files)
            for name, values in state.items():
                self._parts.setdefault(name, {}).setdefault(int(place["part"]), values)

    def whole(self, name: str, shape: tuple[int, ...]) -> Any:
        parts = [values for _, values in sorted(self._parts.get(name, {}).items()) if values.ndim == len(shape)]
        axes = [axis for axis, size in enumerate(shape) if parts and parts[0].shape[axis] != size]
        joined = np.concatenate(parts, axes[0]) if len(axes) == 1 else next(iter(parts), None)
        return joined if joined is not None and joined.shape == shape else None

    def step(self, step: int) -> tuple[float | None, dict[str, Feed]]:
        """The learning rate, and each micro-batch by its label. A pipeline's stages each recorded what they read."""
        rates, batches = [], dict[str, Feed]()
        for batch, holders in self._files.items():
            for rate, feeds in (recording.load_step(files, f"0.{step}") for files in holders):
                rates.append(rate)
                for at, feed in enumerate(feeds):
                    batches[batch_label(step, batch, at)] = feed | batches.get(batch_label(step, batch, at), {})
        return rates[0], batches


def _load_state(program: ScriptProgram, scope: Any, place: Any, recorded: _Recordings, rounding: float) -> None:
    for name, values in recording.state_of([program], scope).items():
        if (found := recorded.whole(name, values.shape)) is not None:
            found = (found if values.dtype == found.dtype else widened(found)).astype(values.dtype)
            is_perturbed = rounding and name in program.update_of
            tensor_in(scope, name).set(perturbed(found, rounding, seed_for(name)) if is_perturbed else found, place)
        elif name in program.update_of:
            raise NotComparable(f"with no strategy, the script has a parameter {name} that the ranks do not have")


def train(watch: Watch, program: ScriptProgram, executor: Any, scope: Any) -> None:
    request, place, recorded = watch.task.extra, watch.place, _Recordings(watch.task.extra["recording"])
    dropout = (NoDropout if request["dropout"] == "off" else PinDropout)(program.ir)
    paddle.set_flags({"FLAGS_new_executor_sequential_run": True})
    copy = Copy(program.own, program.ir, [dropout, _DenseGradients(), *program.stand_ins], _sections(program))
    gradients = [name for name in copy.handed_on if is_gradient(name)]
    # After an overflow Adam skips its update, and the other optimizers apply a gradient of zero.
    can_skip = all(operands.operand(op, "step count") for op in program.update_of.values())
    _load_state(program, scope, place, recorded, request["rounding"])

    def weights() -> Arrays:
        return {name: widened(np.array(tensor_in(scope, name))) for name in program.update_of}

    compared = ArraySteps(watch.rank, weights(), request["merged_steps"])
    totals: Arrays = {}
    losses: list[float] = []
    for step in range(1, request["steps"] + 1):
        rate, batches = recorded.step(step)
        program.set_learning_rate(scope, place, rate)
        copy.run_section(0, executor, scope, next(iter(batches.values())))
        for label, feed in batches.items():
            paddle.seed(seed_for(label))
            losses += map(
                as_float, copy.run_section(1, executor, scope, feed | dropout.seeds(label), [program.loss or ""])
            )
            for name in gradients:
                totals[name] = totals.get(name, 0) + np.array(tensor_in(scope, name)).astype("float64")
            watch.rank.report_progress()
        if step % request["merged_steps"] == 0:
            is_skipped = step in request["skipped"]
            for name, total in totals.items():
                tensor = tensor_in(scope, name)
                tensor.set((total / len(losses) * (not is_skipped)).astype(np.array(tensor).dtype), place)
            if not (is_skipped and can_skip):
                copy.run_section(2, executor, scope, feed)
            compared.see_loss(as_float(losses))
            compared.see_gradients({base_name(name): total / len(losses) for name, total in totals.items()})
            compared.see_update(weights(), is_skipped)
            totals, losses = {}, []
