"""A rank's side of a compared step, in any mode: it tapes what one card will need, and summarises what it gets."""

from collections.abc import Iterable
from math import prod

from progdiff.ir.values import BACKWARD, WEIGHTS, Summary
from progdiff.recording.compared import Row, Tensor
from progdiff.worker.one_card.held import MASTER, Held, changes
from progdiff.worker.one_card.summaries import summarise
from progdiff.worker.one_card.tape import Page, Tape
from progdiff.worker.rank import Rank


def _row(tensor: Tensor, held: Held, summary: Summary) -> Row:
    row = Row.of(tensor, summary)
    row.line, row.part, row.start = held.line, held.place.part, held.place.start
    return row


class Taping:
    def __init__(self, rank: Rank) -> None:
        self.tape = Tape(rank.task.folder, rank.number, rank.number - rank.local_number)
        self._has_card = rank.task.equivalence
        self._pages: dict[int, Page] = {}
        self._started: set[str] = set()
        self._last_step = 0
        #: Of the last step: the bytes on the tape, and those of the state.
        self.taped = self.kept = 0

    def page(self, step: int) -> Page:
        return self._pages.setdefault(step, Page())

    def drop(self, step: int) -> None:
        self._pages.pop(step, None)

    def start_from(self, step: int, state: Iterable[Held]) -> None:
        """One card has the optimizer's state by itself if it has taken part in the step before."""
        for held in state:
            if held.is_weight or (self._has_card and step != self._last_step + 1):
                self.page(step).state[held.key] = self.tape.store(held.read, held.place)

    def see_gradient(self, step: int, gradient: Held) -> list[Row]:
        summary = summarise(gradient.read(), gradient.place.start or 0)
        if self._has_card and summary.is_finite:
            self.page(step).gradients[gradient.name] = self.tape.store(gradient.read, gradient.place)
        return [_row(Tensor(BACKWARD, gradient.name), gradient, summary)]

    def _rows_of(self, page: Page, held: Held) -> Iterable[Row]:
        start = held.place.start or 0
        if held.is_count:
            return
        if not held.is_weight:
            yield _row(held.tensor, held, summarise(held.read(), start))
            return
        # A master weight is made in the first update, from its parameter.
        before = page.state.get(held.key) or page.state.get((held.name, "") if held.slot == MASTER else held.key)
        if before is None or (before.place.shape, before.place.start) != (held.place.shape, held.place.start):
            return
        before.place.part = held.place.part  # a script's own split shows only in its first trace
        if held.is_parameter and not held.slot and held.name not in self._started:
            self._started.add(held.name)
            yield _row(Tensor(WEIGHTS, held.name), held, summarise(self.tape.pieces(before), start))
        yield _row(held.tensor, held, summarise(changes(held.read(), self.tape.pieces(before)), start))

    def end_step(self, step: int, state: list[Held]) -> list[Row]:
        page = self._pages.pop(step, Page())
        rows = [row for held in state for row in self._rows_of(page, held)]
        self.kept = sum(4 * prod(held.place.shape) for held in state)
        self.taped = sum(4 * prod(own.place.shape) for own in (*page.state.values(), *page.gradients.values()))
        self._last_step = step
        if self._has_card:
            self.tape.write(step, page)
        return rows
