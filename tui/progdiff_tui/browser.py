"""The main screen: which view is on, and how one leads to another."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from textual import work
from textual.app import ComposeResult
from textual.binding import Binding
from textual.screen import Screen
from textual.widgets import ContentSwitcher, Footer

from progdiff.checks.findings import Finding, Place
from progdiff.diff.align import Row
from progdiff.diff.fold import Filter, Fold
from progdiff.diff.result import ProgramDiff
from progdiff.errors import ProgdiffError
from progdiff.ir.program import ROLE_NAMES, Op
from progdiff.readers.load import attach_callstacks
from progdiff.report import op_report, stats, words
from progdiff.report.diff_report import status_counts
from progdiff.report.document import Document, printable
from progdiff.report.variants_report import explaining_pair
from progdiff_tui import dialogs, keys
from progdiff_tui.header import VIEWS, Header
from progdiff_tui.line_list import LineList
from progdiff_tui.views.communication import Communication
from progdiff_tui.views.diff import DiffView
from progdiff_tui.views.findings import Findings
from progdiff_tui.views.matrix import Combination, Matrix
from progdiff_tui.views.overview import Overview
from progdiff_tui.views.roles import Roles
from progdiff_tui.views.runtime import Runtime
from progdiff_tui.workspace import Comparison, Workspace

_OP_KEYS = tuple(key for key in keys.GLOBAL if key.action.startswith(("related", "follow", "copy")))


class Visit(NamedTuple):
    """Where Esc goes back to."""

    view: str
    pair: tuple[int, int]
    comparison: Comparison
    program: ProgramDiff
    filter: Filter
    row: int


class SteadyFooter(Footer):
    """Every view has the same keys, and rebuilding the footer at each change of focus costs more than the view."""

    _is_built = False

    def bindings_changed(self, screen: Screen[Any]) -> None:
        if not self._is_built:
            self._is_built = self.app.app_focus and screen is self.screen
            super().bindings_changed(screen)


class Browser(Screen[None]):
    BINDINGS = [
        *keys.bindings(keys.GLOBAL),
        *(Binding(str(at), f"view('{name}')", show=False) for at, name in enumerate(VIEWS, 1)),
    ]

    def __init__(self, workspace: Workspace, view: str = "overview") -> None:
        super().__init__()
        self.workspace, self.view, self.search = workspace, view, ""
        self.diff_view = DiffView("diff")
        self.views: dict[str, Any] = {
            "overview": Overview(id="overview"),
            "diff": self.diff_view,
            "roles": Roles(id="roles"),
            "communication": Communication(id="communication"),
            "findings": Findings(id="findings"),
            "runtime": Runtime(id="runtime"),
            "matrix": Matrix(id="matrix"),
        }
        self.history: list[Visit] = []
        #: What each view was last drawn for, so that coming back to it costs nothing.
        self._presented: dict[str, object] = {}

    def compose(self) -> ComposeResult:
        yield Header()
        yield ContentSwitcher(*self.views.values(), initial=self.view)
        yield SteadyFooter(compact=True)

    def on_mount(self) -> None:
        self.action_view(self.view)
        if self.workspace.comparison.is_large:
            for name in VIEWS:
                self._present(name)

    def say(self, message: str) -> None:
        self.notify(printable(message), markup=False, timeout=4)

    def _selection(self) -> str:
        workspace, keep = self.workspace, self.workspace.filter
        shown, names = workspace.program.program, stats.short_names(workspace.comparison.jobs)
        parts = [
            " → ".join(names),
            f"{shown.name}, rank {shown.rank}" + f" of {len(workspace.ranks)}" * (len(workspace.ranks) > 1),
        ]
        only = [
            *keep.roles,
            *keep.types,
            *(cause or "unknown" for cause in keep.causes),
            *["collectives"] * keep.communication_only,
        ]
        parts += [f"only {', '.join(only)}"] * bool(only) + [f"/{self.search}"] * bool(self.search)
        return " · ".join(parts if workspace.comparison.is_single else [*parts, status_counts(workspace.program)])

    def _present(self, name: str) -> None:
        workspace, width = self.workspace, self.app.size.width
        state = (workspace.pair, id(workspace.program), workspace.filter if name == "diff" else None, width)
        if self._presented.get(name) != state:
            self._presented[name] = state
            self.views[name].present(workspace)

    def action_view(self, name: str) -> None:
        workspace, view = self.workspace, self.views[name]
        self.view = self.query_one(ContentSwitcher).current = name
        self._present(name)
        (view if isinstance(view, LineList) else view.query_one(LineList)).focus()
        self.query_one(Header).show(name, self._selection(), len(workspace.comparison.checks[-1].findings))

    def on_resize(self) -> None:
        self.action_view(self.view)

    def on_header_chosen(self, message: Header.Chosen) -> None:
        self.action_view(message.view)

    def action_step_view(self, by: int) -> None:
        self.action_view(VIEWS[(VIEWS.index(self.view) + by) % len(VIEWS)])

    def _remember(self) -> None:
        workspace = self.workspace
        self.history.append(
            Visit(
                self.view, workspace.pair, workspace.comparison, workspace.program, workspace.filter, self.diff_view.row
            )
        )

    def action_go_back(self) -> None:
        workspace = self.workspace
        if self.search:
            self.search = ""
        elif self.history:
            self.view, workspace.pair, workspace.comparison, workspace.program, workspace.filter, row = (
                self.history.pop()
            )
            if self.view == "diff":
                self.action_view("diff")
                self.diff_view.go_to_row(row)
        elif workspace.filter:
            workspace.filter = Filter()
        else:
            self.view = "overview"
        self.action_view(self.view)

    def go_to_op(self, op: Op) -> None:
        self._remember()
        if not self.workspace.select_holder(op):
            self.history.pop()
            self.say("That op is in a program that is not being compared")
            return
        self.action_view("diff")
        if not self.diff_view.shows(op):
            self.workspace.filter = Filter()
            self.action_view("diff")
        assert self.diff_view.listing is not None
        self.diff_view.go_to_row(self.diff_view.listing.row_of[op])

    def on_line_list_opened(self, message: LineList.Opened) -> None:
        self.open(message.target)

    def open(self, target: Any) -> None:
        """Lead to whatever a line is about."""
        if isinstance(target, Finding):
            target = target.places[0] if target.places else "findings"
        if isinstance(target, Place):
            self.workspace.select(target.program, target.rank)
        if isinstance(target, (Place, Fold, Op)):
            self.go_to_op(
                target.op if isinstance(target, Place) else target.entries[0].op if isinstance(target, Fold) else target
            )
        elif isinstance(target, Row):
            self._show_details(target)
        elif isinstance(target, keys.Key):
            self.call_next(self.run_action, target.action)
        elif isinstance(target, Combination):
            self._explain(target)
        elif isinstance(target, Filter):
            self._remember()
            self._set_filter(target)
        elif isinstance(target, str):
            self._remember()
            self.action_view(target)

    def _ask(self, dialog: Screen[Any], then: Callable[[Any], object] | None = None) -> None:
        def answered(answer: Any) -> None:
            if answer is not None:
                (then or self.open)(answer)

        self.app.push_screen(dialog, answered)

    @work(thread=True, exclusive=True, group="details")
    def _show_details(self, row: Row) -> None:
        job, program = self.workspace.side_of(row.op)
        attach_callstacks(job, program)
        document = op_report.op_document(
            job, program, row.op, None if self.workspace.comparison.is_single else row.entry
        )
        self.app.call_from_thread(self._ask, dialogs.Sheet(document, _OP_KEYS))

    def _current_op(self) -> Op | None:
        target = self.diff_view.target() if self.view == "diff" else None
        if target is None:
            self.say("Put the cursor on an op in the Diff view first")
        return target.op if target else None

    def action_related(self, relation: str) -> None:
        if op := self._current_op():
            _, program = self.workspace.side_of(op)
            found = (
                list(filter(None, [op_report.original_of(program, op)]))
                if relation == "original"
                else getattr(op_report, relation)(program, op)
            )
            if len(found) == 1:
                self.go_to_op(found[0])
            elif found:
                self._ask(
                    dialogs.choices(
                        relation.capitalize(),
                        [("".join(text for text, _ in words.op_spans(other)), other) for other in found],
                    )
                )
            else:
                self.say("This op is not a recomputed copy" if relation == "original" else f"This op has no {relation}")

    def action_follow(self) -> None:
        if op := self._current_op():
            parameter = op_report.parameter_of(self.workspace.side_of(op)[1], op)
            if parameter is None:
                self.say("This op handles no parameter and no parameter's gradient")
                return
            renamed = self.workspace.program.renamed_parameters
            names = (
                next((old for old, new in renamed.items() if new == parameter), parameter),
                renamed.get(parameter, parameter),
            )
            document = Document(parameter, "from gradient to update")
            for (job, program), name in zip(self.workspace.sides(), names):
                document.heading(job.name)
                document.add("", *op_report.journey(job, program, name))
            self._ask(dialogs.Sheet(document))

    def action_copy(self) -> None:
        if op := self._current_op():
            self.app.copy_to_clipboard(printable(words.op_in_full(op)))
            self.say(f"Copied {op.type}")

    def action_next(self, direction: int) -> None:
        arriving = self.view != "diff"
        if arriving:
            self._remember()
            self.action_view("diff")
        if not self.diff_view.step(direction, self.search, include_current=arriving):
            self.say(f"Nothing matches {self.search}" if self.search else "No changes here")

    def action_search(self) -> None:
        def search(text: str) -> None:
            self.search = text.strip()
            self.action_next(1)
            self.action_view("diff")

        self._ask(dialogs.Prompt(), search)

    def _set_filter(self, keep: Filter) -> None:
        self.workspace.filter = keep
        self.action_view("diff")

    def action_filter_role(self) -> None:
        keep = self.workspace.filter
        self._ask(
            dialogs.choices(
                "Role",
                [("any", replace(keep, roles=())), *((name, replace(keep, roles=(name,))) for name in ROLE_NAMES[:4])],
            ),
            self._set_filter,
        )

    def action_filter_cause(self) -> None:
        keep, causes = (
            self.workspace.filter,
            self.workspace.comparison.listing(self.workspace.program).causes,
        )
        self._ask(
            dialogs.choices(
                "Cause",
                [
                    ("any", replace(keep, causes=())),
                    *((name or "unknown", replace(keep, causes=(name,))) for name in causes),
                ],
            ),
            self._set_filter,
        )

    def action_filter_collectives(self) -> None:
        self._set_filter(
            replace(self.workspace.filter, communication_only=not self.workspace.filter.communication_only)
        )

    def action_unfold(self) -> None:
        self.action_view("diff")
        self.diff_view.toggle_folds()

    def action_unified(self) -> None:
        self.diff_view.unified = not self.diff_view.is_unified
        self.diff_view.refresh()

    def _select(self, name: str, rank: int) -> None:
        if not self.workspace.select(name, rank):
            self.say(f"There is no {name} program of rank {rank} here")
        self.action_view(self.view)

    def action_step_rank(self, by: int) -> None:
        shown, ranks = self.workspace.program.program, self.workspace.ranks
        self._select(shown.name, ranks[(ranks.index(shown.rank) + by) % len(ranks)])

    def action_switch_program(self) -> None:
        shown = self.workspace.program.program
        self._select("startup" if shown.name == "main" else "main", shown.rank)

    def action_choose_variants(self) -> None:
        options = [(name, at) for at, name in enumerate(stats.short_names(self.workspace.jobs))]
        self._ask(
            dialogs.choices("Compare", options),
            lambda a: self._ask(
                dialogs.choices(f"Compare {options[a][0]} with", options), lambda b: self._compare((a, b))
            ),
        )

    def _explain(self, combination: Combination) -> None:
        index = {job.name: at for at, job in enumerate(self.workspace.jobs)}
        records = [record for record in self.workspace.records if record["path"] in index]
        if combination.record["path"] in index:
            a, b = explaining_pair(combination.record, records)
            self._compare((index[a["path"]], index[b["path"]]))
        else:
            self.say(str(combination.record.get("reason") or "This run wrote no program"))

    @work(thread=True, exclusive=True, group="compare")
    def _compare(self, pair: tuple[int, int]) -> None:
        header = self.query_one(Header)
        try:
            comparison = self.workspace.prepare(
                pair, lambda doing: self.app.call_from_thread(header.show, self.view, f"{doing}…", 0)
            )
        except ProgdiffError as error:
            self.app.call_from_thread(self.say, str(error))
            self.app.call_from_thread(self.action_view, self.view)
            return

        def show() -> None:
            self._remember()
            self.workspace.choose(pair, comparison)
            self.action_view("overview")

        self.app.call_from_thread(show)

    def action_help(self) -> None:
        self._ask(dialogs.help_sheet())

    def action_switch_theme(self) -> None:
        self.app.theme = "textual-light" if self.app.current_theme.dark else "textual-dark"

    def action_quit(self) -> None:
        self.app.exit()
