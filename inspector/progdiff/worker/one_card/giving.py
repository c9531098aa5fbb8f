"""One card's side of a compared step, in any mode. It starts from the job's state, and updates from its gradients."""

import zlib
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import numpy as np

from progdiff.ir.values import BACKWARD, ROUNDING, WEIGHTS
from progdiff.recording.compared import Row, Tensor
from progdiff.recording.records import AVERAGE
from progdiff.worker.one_card import layouts
from progdiff.worker.one_card.held import MASTER, Held, changes
from progdiff.worker.one_card.layouts import ByRank, Layout, Part
from progdiff.worker.one_card.names import Names
from progdiff.worker.one_card.summaries import NotComparable, nudged, pieces_of_array, summarise
from progdiff.worker.one_card.tape import Page, Stored, Tape, digest_of
from progdiff.worker.rank import Rank


class Giving:
    def __init__(self, rank: Rank) -> None:
        self._experiment, self.tape, self.names = rank.task.experiment, Tape(rank.task.tape_from), Names()
        self.pages = lru_cache(2)(self.tape.pages)
        #: The ranks that this process stands for, where it is one of several copies.
        self.group = self._experiment.groups[rank.number] if rank.task.is_one_card and rank.task.ranks > 1 else None
        self._layouts: dict[str, Layout] = {}
        #: In this step: what has been given, what is still nudged, and whose gradients were rounded when given.
        self._given: set[tuple[str, str]] = set()
        #: Each with the step that it was given for. One that an evaluation meets is given for the next.
        self._nudged: dict[str, tuple[int, Held]] = {}
        self._rounded: set[str] = set()
        self._first_rows: list[Row] = []
        self._digests: dict[str, str] = {}
        self._last_step = 0
        #: Those whose optimizer state is not the job's, since a step has passed that was not compared.
        self._behind: set[str] = set()
        self.has_taken_weights, self._has_seen_all = False, True
        #: The weights that are split by columns, in an order that nothing showed.
        self.joined: list[str] = []

    def _on_ranks(self, step: int, name: str, slot: str | None = "") -> ByRank:
        """A slot of None stands for the gradient."""
        if (match := self.names.matches.get(name)) is None:
            return {}
        pages = {rank: page for rank, page in self.pages(step).items() if rank in match.ranks}
        if slot is None:
            return {rank: page.gradients[match.name] for rank, page in pages.items() if match.name in page.gradients}
        return {rank: page.state[match.name, slot] for rank, page in pages.items() if (match.name, slot) in page.state}

    def _rows(self, tensor: Tensor, held: Held, values: Any, last_digits_of: Any = None) -> list[Row]:
        match, rows = self.names.matches[held.name], []
        for part in self._layouts[held.name].parts:
            row = Row.of(
                tensor._replace(name=match.prefix + match.name), summarise(pieces_of_array(values[part.index]))
            )
            row.ranks = [rank for rank in part.ranks if rank in (self.group or part.ranks)]
            if last_digits_of is not None:
                row.last_digits = ROUNDING.get(held.dtype, 0) * float(
                    np.linalg.norm(last_digits_of[part.index].ravel())
                )
            if held.name in self._rounded or not held.is_weight:
                row.last_digits += (
                    4 * ROUNDING.get("bfloat16" if held.name in self._rounded else held.dtype, 0) * row.summary.norm
                )
            rows += [row] * bool(row.ranks)
        return rows

    def _split_layout(self, step: int, held: Held, layout: Layout) -> tuple[Layout, bool]:
        """With whether the script has cut this very weight, so that one card keeps its own."""
        layer, on_ranks = held.name.rpartition(".")[0], self._on_ranks(step, held.name)
        parts = [layouts.assembled(self.tape, on_ranks, part.ranks) for part in layout.parts]
        if all(part is not None for part in parts) and (cut := layouts.as_cut_from(held.values(), layout, parts)):
            return cut, True
        weight = self._layouts.get(f"{layer}.weight")
        if weight and weight.axis == 1 and layout.shape == weight.shape[1:]:  # a bias goes with its weight's columns
            return layout.ordered([part.index[1] for part in weight.parts]), False
        if layout.axis != 1 or len(layout.shape) != 2:
            return layout, False
        self.joined.append(held.name)
        own = next((page.cuts[layer] for page in self.pages(step).values() if page.cuts.get(layer)), None)
        whole = dict(self._experiment.cuts).get(layer)
        columns = layouts.interleaved(own, whole, len(parts)) if own and whole else None
        return layout.ordered(columns) if columns else layout, False

    def _give_parameter(self, step: int, held: Held, on_ranks: ByRank) -> Any:
        """What it is to start from."""
        is_new, keeps_own = held.name not in self._layouts, False
        if is_new or next(iter(on_ranks.values())).place.offsets is not None:  # a mesh's placements may change
            layout = layouts.in_rank_order(held.name, on_ranks, held.place.shape)
            if layout.axis is not None:
                layout, keeps_own = self._split_layout(step, held, layout)
            self._layouts[held.name] = layout
        values = held.values() if keeps_own else self._layouts[held.name].whole(self.tape, on_ranks)
        if values is None:
            raise NotComparable(f"the ranks' parts of {held.name} do not make up one card's")
        if is_new:
            self.has_taken_weights = self.has_taken_weights or not np.array_equal(values, held.values())
            self._first_rows += self._rows(Tensor(WEIGHTS, held.name), held, values)
        if self._experiment.nudge and values.dtype.kind == "f" and (held.is_trained or values.ndim > 1):
            self._nudged[held.name] = step, held
            return nudged(values, self._experiment.nudge, [self._experiment.nudge_seed, zlib.crc32(held.name.encode())])
        return values

    def _give_buffer(self, held: Held, on_ranks: ByRank) -> Any:
        """A constant that differs between the ranks is the script's own work, and one card makes its own."""
        own = {rank: stored for rank, stored in on_ranks.items() if rank in (self.group or on_ranks)}
        first: Stored | None = next(iter(own.values()), None)
        if first is None or any(stored.place.shape != held.place.shape for stored in own.values()):
            return None
        has_changed = self._digests.setdefault(held.name, first.digest) != first.digest
        is_shared = len({stored.digest for stored in own.values()}) == 1
        if not (is_shared or has_changed or digest_of(held.read) == first.digest):
            return None
        self._layouts[held.name] = Layout(held.place.shape, [Part(list(own), (...,))])
        return self.tape.array(first)

    def _before(self, step: int, held: Held) -> Any:
        """As the job began this step. A master weight is made in the first update, from its parameter."""
        if (layout := self._layouts.get(held.name)) is None:
            return None
        if held.is_count:
            return next(map(self.tape.array, self._on_ranks(step, held.name, held.slot).values()), None)
        for slot in (held.slot, "") if held.slot == MASTER else (held.slot,):
            if (values := layout.whole(self.tape, self._on_ranks(step, held.name, slot))) is not None:
                return values
        return None

    def start_from(self, step: int, state: list[Held]) -> None:
        self.names.meet(state, self.pages(step))
        if step != self._last_step + 1:
            self._has_seen_all = False
            self._behind |= {held.name for held in state if held.key not in self._given and not held.is_weight}
        missing = set()
        for held in (held for held in state if held.key not in self._given):
            if held.slot:
                values = self._before(step, held)
                missing |= {held.name} if values is None and not held.is_weight else set()
            elif not (on_ranks := self._on_ranks(step, held.name)):
                continue
            elif held.is_parameter and (held.is_trained or len(held.place.shape) > 1 or not self.group):
                values = self._give_parameter(step, held, on_ranks)
            else:
                values = self._give_buffer(held, on_ranks)
            if values is not None and held.write:
                self._given.add(held.key)
                held.write(values)
        self._behind -= {name for name, slot in self._given if slot not in ("", MASTER)} - missing

    def undo_nudge(self, names: Iterable[str]) -> None:
        for step, held in [self._nudged.pop(name) for name in names if name in self._nudged]:
            assert held.write is not None
            held.write(self._before(step, held))

    def see_gradient(self, step: int, gradient: Held) -> list[Row]:
        if (gradient.name, "") not in self._given:
            raise NotComparable(f"there it trains a parameter {gradient.name}, which no rank has or uses in time")
        rows = self._rows(Tensor(BACKWARD, gradient.name), gradient, gradient.values())
        given = self._layouts[gradient.name].whole(self.tape, self._on_ranks(step, gradient.name, None))
        if given is not None and gradient.write:
            gradient.write(given)
            if gradient.dtype in ("float16", "bfloat16") and not np.array_equal(given, gradient.values()):
                self._rounded.add(gradient.name)
        return rows

    def _rows_of(self, step: int, held: Held) -> list[Row]:
        if (held.name, "") not in self._given or held.name in self._behind:
            return []
        if held.is_count or held.place.shape != self._layouts[held.name].shape:
            return []
        if held.slot == AVERAGE and (self.has_taken_weights or not self._has_seen_all):
            return []  # it began from other weights than the job's
        if not held.is_weight:
            return self._rows(held.tensor, held, held.values())
        if (before := self._before(step, held)) is None:
            return []
        after = held.values()
        return self._rows(held.tensor, held, next(changes([after], [before])), after)

    def end_step(self, step: int, state: list[Held]) -> list[Row]:
        self.undo_nudge(list(self._nudged))
        rows = self._first_rows + [row for held in state for row in self._rows_of(step, held)]
        self._first_rows, self._given, self._rounded, self._last_step = [], set(), set(), step
        return rows

    def page(self, step: int) -> Page:
        """Of the first rank that it stands for."""
        pages = self.pages(step)
        return pages.get(self.group[0] if self.group else min(pages, default=0), Page())
