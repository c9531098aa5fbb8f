"""The main screen's commands: what each key does, and where each kind of line leads."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from progdiff.analysis.ranks import Place
from progdiff.checks.findings import Finding
from progdiff.diff.align import Row
from progdiff.diff.fold import Filter, Fold
from progdiff.ir.program import Op, variables
from progdiff.readers.load import attach_callstacks
from progdiff.report import op_report, stats, words
from progdiff.report.document import printable
from progdiff.report.layer_tree import Layer, layer_named
from progdiff.report.values_report import LayerPath
from progdiff.report.variants_report import explaining_pair
from progdiff_tui import keys, sheets
from progdiff_tui.navigator import Navigator
from progdiff_tui.views.matrix import Combination
from progdiff_tui.workspace import Progress


class Browser(Navigator, inherit_bindings=False):
    BINDINGS = [*keys.bindings((*keys.GLOBAL, *keys.VIEW_KEYS))]

    def open(self, target: Any) -> None:
        match target:
            case Finding():
                self.open(target.places[0] if target.places else "findings")
            case Place():
                self.go_to_op(target.op, self.workspace.comparison.program(target.program, target.rank))
            case Fold():
                self.go_to_op(target.entries[0].op)
            case Op():
                self.go_to_op(target)
            case Row():
                self._show_details(target)
            case keys.Key():
                self.call_next(self.run_action, target.action)
            case LayerPath():
                self.open(layer_named(self.workspace.program, target.path))
            case Layer():
                self.ask(sheets.layer_ops(target, variables(self.workspace.program.program), self.size.width))
            case Combination():
                self._explain(target)
            case Filter():
                self.remember()
                self.set_filter(target)
            case str():
                self.remember()
                self.action_view(target)

    def _show_details(self, row: Row) -> None:
        job, program = self.workspace.side_of(row.op)
        entry = None if self.workspace.comparison.is_single else row.entry

        def show(_: None = None) -> None:
            if self.is_active and self.view == "diff" and self.diff_view.target() is row:
                self.ask(
                    op_report.op_document(
                        self.workspace.comparison.check_of(job), program, row.op, entry, self.workspace.comparison.diff
                    ),
                    is_about_op=True,
                )

        self._with_source_lines(show)

    def _with_source_lines(self, then: Callable[[None], None]) -> None:
        """They are in a binary dump beside the text, which is read when they are first needed."""
        sides, listing = self.workspace.sides(), self.workspace.comparison.listing(self.workspace.program)

        def read(report: Progress) -> None:
            report("Reading source lines")
            for side in sides:
                attach_callstacks(*side)
            listing.index_text()

        if self.is_waiting or any((program.name, program.rank) in job.callstack_files for job, program in sides):
            self.in_background(read, then)
        else:
            then(None)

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
                self.ask(sheets.op_choices(relation.capitalize(), found))
            else:
                self.say("This op is not a recomputed copy" if relation == "original" else f"This op has no {relation}")

    def action_follow(self) -> None:
        if op := self._current_op():
            parameter = op_report.parameter_of(self.workspace.side_of(op)[1], op)
            if parameter is None:
                self.say("This op handles no parameter and no parameter's gradient")
            else:
                self.ask(sheets.journeys(self.workspace, parameter))

    def action_copy(self) -> None:
        if op := self._current_op():
            self.app.copy_to_clipboard(printable(words.op_in_full(op)))
            self.say(f"Copied {op.type}")

    def action_next(self, direction: int) -> None:
        arriving = self.view != "diff"
        if arriving:
            self.remember()
            self.action_view("diff")
        if not self.diff_view.step(direction, self.search, include_current=arriving):
            where = "among the ops that pass the filter" if self.workspace.filter else "here"
            self.say(f"Nothing matches {self.search} {where}" if self.search else f"No changes {where}")

    def action_search(self) -> None:
        def find(_: None = None) -> None:
            self.action_next(1)
            self.action_view("diff")

        def search(text: str) -> None:
            self.search = text.strip()
            self._with_source_lines(find)

        self.ask_for_text(search)

    def action_filter_role(self) -> None:
        self.ask(sheets.role_choices(self.workspace.filter), self.set_filter)

    def action_filter_cause(self) -> None:
        causes = self.workspace.comparison.listing(self.workspace.program).causes
        self.ask(sheets.cause_choices(self.workspace.filter, causes), self.set_filter)

    def action_filter_collectives(self) -> None:
        keep = self.workspace.filter
        self.set_filter(replace(keep, communication_only=not keep.communication_only))

    def action_unfold(self) -> None:
        self.action_view("diff")
        self.diff_view.toggle_folds()

    def action_unified(self) -> None:
        self.action_view("diff")
        self.diff_view.unified = not self.diff_view.is_unified
        self.diff_view.refresh()

    def action_choose_variants(self) -> None:
        options = [(name, at) for at, name in enumerate(stats.short_names(self.workspace.jobs))]

        def choose_second(first: int) -> None:
            document = sheets.choices(f"Compare {options[first][0]} with", options)
            self.ask(document, lambda second: self.compare((first, second)))

        self.ask(sheets.choices("Compare", options), choose_second)

    def _explain(self, combination: Combination) -> None:
        index = {job.name: at for at, job in enumerate(self.workspace.jobs)}
        records = [record for record in self.workspace.records if record["folder"] in index]
        if combination.record["folder"] in index:
            a, b = explaining_pair(combination.record, records)
            self.compare((index[a["folder"]], index[b["folder"]]))
        else:
            self.say(str(combination.record.get("reason") or "This run wrote no program"))
