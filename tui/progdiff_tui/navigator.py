"""Going to an op, a program or a pair of variants, and back again."""

import asyncio
import gc
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple, TypeVar

from textual.worker import Worker

from progdiff.diff.fold import Filter
from progdiff.diff.result import ProgramDiff
from progdiff.errors import ProgdiffError
from progdiff.ir.program import Op
from progdiff_tui.frame import Frame
from progdiff_tui.workspace import Progress, Workspace

Result = TypeVar("Result")


class Visit(NamedTuple):
    """Where Esc goes back to."""

    view: str
    pair: tuple[int, int]
    program: ProgramDiff
    filter: Filter
    row: int


class Navigator(Frame):
    def __init__(self, workspace: Workspace, view: str = "overview") -> None:
        super().__init__(workspace, view)
        self.history: list[Visit] = []
        self._one_at_a_time = threading.Lock()

    @property
    def is_waiting(self) -> bool:
        return any(worker.node is self and not (worker.is_finished or worker.is_cancelled) for worker in self.workers)

    def in_background(self, work: Callable[[Progress], Result], then: Callable[[Result], None]) -> None:
        """Keys stay alive meanwhile. Esc or a later request discards the result."""
        outcome: Future[Result] = Future()

        def show_progress(doing: str) -> None:
            if not (worker.is_cancelled or worker.is_finished):
                self.show_status(f"{doing}…")

        def carry_out() -> None:
            with self._one_at_a_time:
                if outcome.set_running_or_notify_cancel():
                    try:
                        outcome.set_result(work(lambda doing: self.call_later(show_progress, doing)))
                    except Exception as error:
                        outcome.set_exception(error)

        async def wait() -> None:
            # Textual's own threads would make quitting wait for the work.
            threading.Thread(target=carry_out, daemon=True).start()
            try:
                result = await asyncio.wrap_future(outcome)
            except Exception as error:
                self.say(str(error) if isinstance(error, ProgdiffError) else f"internal error: {error!r}")
            else:
                gc.freeze()  # or a later collection would walk every new object while a key waits
                then(result)
            self.action_view(self.view)

        worker: Worker[None] = self.run_worker(wait, exclusive=True)

    def remember(self) -> None:
        workspace = self.workspace
        self.history.append(Visit(self.view, workspace.pair, workspace.program, workspace.filter, self.diff_view.row))

    def action_go_back(self) -> None:
        workspace = self.workspace
        if self.is_waiting:
            self.workers.cancel_node(self)
        elif self.search:
            self.search = ""
        elif self.history:
            self.view, workspace.pair, workspace.program, workspace.filter, row = self.history.pop()
            if self.view == "diff":
                self.action_view("diff")
                self.diff_view.go_to_row(row)
        elif workspace.filter:
            workspace.filter = Filter()
        else:
            self.view = "overview"
        self.action_view(self.view)

    def _when_ready(self, program: ProgramDiff, then: Callable[[], None]) -> None:
        comparison = self.workspace.comparison

        def prepare(report: Progress) -> None:
            report(f"Aligning the {program.program.name} programs of rank {program.program.rank}")
            comparison.listing(program)

        if comparison.is_slow_to_show(program):
            self.in_background(prepare, lambda _: then())
        else:
            self.workers.cancel_node(self)
            then()

    def go_to_op(self, op: Op, preferred: ProgramDiff | None = None) -> None:
        program = self.workspace.comparison.holder(op, preferred or self.workspace.program)
        if program is None:
            self.say("That op is in a program that is not being compared")
            return

        def arrive() -> None:
            self.remember()
            self.workspace.program = program
            self.action_view("diff")
            if not self.diff_view.shows(op):
                self.set_filter(Filter())
            self.diff_view.go_to_row(self.workspace.comparison.listing(program).row_of[op])

        self._when_ready(program, arrive)

    def set_filter(self, keep: Filter) -> None:
        self.workspace.filter = keep
        self.action_view("diff")

    def _go_to_program(self, name: str, rank: int) -> None:
        program = self.workspace.comparison.program(name, rank)
        if program is None:
            self.say(f"There is no {name} program of rank {rank} here")
            return

        def arrive() -> None:
            self.workspace.program = program
            self.action_view(self.view)

        self._when_ready(program, arrive)

    def action_step_rank(self, by: int) -> None:
        shown, ranks = self.workspace.program.program, self.workspace.ranks
        if len(ranks) == 1:
            self.say(f"There is only rank {shown.rank} here")
        else:
            self._go_to_program(shown.name, ranks[(ranks.index(shown.rank) + by) % len(ranks)])

    def action_switch_program(self) -> None:
        shown = self.workspace.program.program
        diff = self.workspace.comparison.diff
        others = (found.program for found in diff.programs if found.program.rank == shown.rank)
        names = list(dict.fromkeys(["main", "startup", *(program.name for program in others)]))
        self._go_to_program(names[(names.index(shown.name) + 1) % len(names)], shown.rank)

    def compare(self, pair: tuple[int, int]) -> None:
        workspace, shown = self.workspace, self.workspace.program.program

        def prepare(report: Progress) -> ProgramDiff:
            comparison = workspace.prepare(pair, report)
            program = comparison.program(shown.name, shown.rank) or comparison.diff.programs[0]
            comparison.listing(program)
            return program

        def arrive(program: ProgramDiff) -> None:
            self.remember()
            workspace.pair, workspace.program = pair, program
            self.action_view("overview")

        self.in_background(prepare, arrive)
