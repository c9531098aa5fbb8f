"""A diff in words: the answer first, on one screen."""

from collections import Counter
from dataclasses import replace

from progdiff.checks.findings import ERROR, NOTE, CheckResult, rank_list
from progdiff.checks.run import measured_findings
from progdiff.diff.fold import Fold, fold, group_ranks
from progdiff.diff.result import STATUSES, Diff, ProgramDiff
from progdiff.ir import operands
from progdiff.ir.flow import flow_of
from progdiff.ir.inventory import role_counts
from progdiff.ir.program import ROLE_NAMES, Program
from progdiff.report import check_report, cost_report, program_report, words
from progdiff.report.document import Document, Line, Span, line
from progdiff.report.op_listing import listing
from progdiff.report.program_report import live_op_count
from progdiff.strategies.recompute import RUN_AGAIN, segments

FOLDS_SHOWN, STARTUP_FOLDS_SHOWN, GROUPS_SHOWN, _OTHERS_SHOWN = 6, 2, 8, 4
_PARTIAL = "Partial"
_ORDER = ("added", "removed", "fused", "split", "moved", "changed")
_INDENT = 8
_TRAFFIC_ROWS_SHOWN = 6


def group_title(program: ProgramDiff, ranks: list[int]) -> str:
    across = program.a and program.b and program.a.rank != program.b.rank
    where = f"rank {program.a.rank} → rank {program.b.rank}" if across and program.a and program.b else rank_list(ranks)
    return f"{program.program.name} program, {where}"


def blame(diff: Diff, cause: str | None) -> str:
    """`by recompute` would say that B has it. The cause may be a pass."""
    if cause in diff.strategies_a and cause not in diff.strategies_b:
        return f"as only A has {cause}"
    return f"by {cause}" if cause else "of unknown cause"


def _strategies(diff: Diff) -> Line:
    parts: list[Span] = []
    for name in (*diff.strategies_a, *(name for name in diff.strategies_b if name not in diff.strategies_a)):
        before, after = diff.strategies_a.get(name), diff.strategies_b.get(name)
        if before is None or after is None:
            sign, style = ("+", "added") if before is None else ("-", "removed")
            parts.append((f"{sign} {words.strategy(name, before or after or {})}", style))
        else:
            changed = {
                key: f"{words.value(given)} → {words.value(after[key])}"
                for key, given in before.items()
                if after.get(key, given) != given
            }
            parts.append((words.strategy(name, before | after | changed), "changed" if changed else ""))
    parts.sort(key=lambda part: bool(part[1]))
    return line(
        *[span for part in parts for span in (("   " if part[1] in ("added", "removed") else ", ", ""), part)][1:]
        or [("none on either side", "")],
        target="roles",
    )


def _segment_patterns(program: Program, found: Fold) -> tuple[int, list[Line]]:
    ops, wanted = flow_of(program).ops, {entry.op for entry in found.entries}
    runs = [run for run in ([ops[at] for at in segment if ops[at] in wanted] for segment in segments(program)) if run]
    patterns = Counter(tuple(sorted(op.type for op in run)) for run in runs)
    listed = [f"{times} × [{words.histogram(Counter(types))}]" for types, times in patterns.most_common(2)]
    return len(runs), [line((" " * _INDENT + text, "dim"), target=found, hang=_INDENT + 2) for text in listed]


def _fold_lines(diff: ProgramDiff, found: Fold, blamed: str) -> list[Line]:
    number, what, types, below = len(found.entries), found.what, words.histogram(found.types, 3), list[Line]()
    first = found.entries[0]
    if found.status in ("fused", "split"):
        number, types = sum(len(entry.a) for entry in found.entries), ""
        what = f"{what} became {sum(len(entry.b) for entry in found.entries):,}"
    elif what == RUN_AGAIN and (program := diff.b if found.status == "added" else diff.a):
        count, below = _segment_patterns(program, found)
        what, types = f"{what}, in {words.count(count, 'segment')}", ""
    elif first.changes and what.endswith("differs"):
        values = {
            repr(change[2:4]): change
            for entry in found.entries
            for change in entry.changes
            if what.endswith(change.summary)
        }
        if len(values) == 1:
            what = what.removesuffix(" differs") + " {} → {}".format(
                *(words.value(side, 30) for side in next(iter(values.values()))[2:4])
            )
    if found.constants:
        what += f"{', ' * bool(what)}with {words.count(len(found.constants), 'constant')}"
    cause = blamed and f"  [{blamed.removeprefix('by ').removeprefix('as ') if found.origin else 'cause unknown'}]"
    detail = (f": {types}" if types else "", "dim") if what else (types, "")
    lines = [line((f"{number:>6,}  ", found.status), what, detail, (cause, "dim"), target=found, hang=_INDENT), *below]
    if found.status == "added" and (source := operands.source_line(first.op)):
        lines.append(line((" " * _INDENT + source, "dim"), target=found, hang=None))
    return lines


def _status_lines(whole: Diff, diff: ProgramDiff, status: str, folds: list[Fold], shown: int) -> list[Line]:
    causes: Counter[str | None] = Counter()
    for found in folds:
        causes[found.origin] += sum(len(entry.a) or 1 for entry in found.entries + found.constants)
    by = [(blame(whole, cause), number) for cause, number in causes.most_common()]
    told = (
        f", {'all ' * (causes.total() > 1 and not by[0][0].startswith('as '))}{by[0][0]}"
        if len(by) == 1
        else ": " + ", ".join(f"{number:,} {text}" for text, number in by)
    )
    lines = [line((words.count(causes.total(), "op"), status), told, target=folds[0], hang=2)]
    for found in folds[:shown]:
        lines += _fold_lines(diff, found, blame(whole, found.origin) if len(causes) > 1 else "")
    if rest := folds[shown:]:
        lines.append(
            line(
                (
                    f"{sum(len(found.entries) for found in rest):>6,}  more, of "
                    f"{words.count(len(rest), 'kind')} (--ops lists them)",
                    "dim",
                ),
                target=rest[0],
            )
        )
    return lines


def _variable_lines(diff: ProgramDiff) -> list[Line]:
    groups: dict[str, list[str]] = {}
    for change in diff.var_changes:
        groups.setdefault(f"{change.property} {change.before} → {change.after}", []).append(change.name)
    lines = [
        line(f"{names[0]}{f' and {len(names) - 1:,} more' * (len(names) > 1)}: {what}")
        for what, names in groups.items()
    ]
    return lines[:4] + [line((f"and {len(lines) - 4} more kinds of change", "dim"))] * (len(lines) > 4)


def _rename_lines(diff: ProgramDiff) -> list[Line]:
    stored = {"parameter": diff.renamed_parameters, "optimizer variable": diff.renamed_state}
    lines = []
    for kinds, effect in (
        (stored, "checkpoints will not load by name"),
        ({"input": diff.renamed_inputs}, "feeds change"),
    ):
        if renames := [f"{old} → {new}" for names in kinds.values() for old, new in names.items()]:
            counted = " and ".join(words.count(len(names), noun) for noun, names in kinds.items() if names)
            examples = ", ".join(renames[:2]) + ", …" * (len(renames) > 2)
            lines.append(line(f"{counted}, so {effect}", (f": {examples}", "dim"), hang=2))
    return lines


def _roles(a: Program, b: Program) -> Line:
    before, after = ({role: types.total() for role, types in role_counts(program).items()} for program in (a, b))
    changes = {role: after.get(role, 0) - before.get(role, 0) for role in ROLE_NAMES if role in before or role in after}
    is_inferred = any(op.role_inferred for program in (a, b) for op in program.blocks[0].ops)
    spans = (
        span
        for role, change in changes.items()
        for span in ((role, role), (f" {change:+,}   " if change else " =   ", ""))
    )
    return line(*spans, ("(inferred)" * is_inferred, "dim"), target="roles")


def _add_totals(document: Document, diff: Diff, a: Program, b: Program) -> None:
    document.add("Roles", _roles(a, b))
    before, after = program_report.traffic_of(diff.a, a), program_report.traffic_of(diff.b, b)
    if before == after:
        told = [
            f"{row.count:,} {row.kind}"
            + (f" on ring {row.ring} ({words.size(row.bytes)}), {row.when}" if not row.kind.startswith("sync") else "")
            for row in before
        ]
        document.add(
            "Communication", line(("unchanged: ", "dim"), "; ".join(told) or "none", target="communication", hang=2)
        )
    else:
        table = program_report.communication_table([before, after], ["before", "after"])
        changed, folded = [row for row in table.rows if row[-2] != row[-1]], list[Line]()
        if len(table.rows) > _TRAFFIC_ROWS_SHOWN and 0 < len(changed) < len(table.rows) - 1:
            rest = f"{len(table.rows) - len(changed)} other rows are unchanged (`progdiff show` lists them)"
            table.rows, folded = changed, [line((rest, "dim"), target="communication")]
        table.targets = ["communication"] * len(table.rows)
        document.add("Communication", table, *folded)
    if "startup" not in (a.name, b.name):
        document.add("Cost", *cost_report.cost_lines([(diff.a, a), (diff.b, b)]))


def _add_program(document: Document, diff: Diff, program: ProgramDiff, is_brief: bool) -> None:
    folds = fold(program)
    for status in _ORDER:
        if of_status := [found for found in folds if found.status == status]:
            document.add(
                status.capitalize(),
                *_status_lines(diff, program, status, of_status, STARTUP_FOLDS_SHOWN if is_brief else FOLDS_SHOWN),
            )
    if not (is_brief and folds):
        document.add("Renamed", *_rename_lines(program))
        document.add("Variables", *_variable_lines(program))
    if is_brief:
        return
    if program.counts["fused"] or program.counts["split"]:
        document.add(
            "Buffers",
            *program_report.buffer_lines(
                program.b if program.counts["fused"] and program.b else program.a or program.program
            ),
        )
    if program.a and program.b:
        _add_totals(document, diff, program.a, program.b)
    before, after = program_report.never_run(program.a), program_report.never_run(program.b)
    document.add(
        "Never run",
        *(
            after
            if before == after or not before
            else program_report.never_run(program.a, " of A") + program_report.never_run(program.b, " of B")
        ),
    )


def _lines_of_others(groups: list[tuple[ProgramDiff, list[int]]]) -> list[Line]:
    alike: dict[str, list[int]] = {}
    for program, ranks in groups:
        alike.setdefault(f"{program.program.name} program: {status_counts(program)}", []).extend(ranks)
    lines = [line(f"{rank_list(ranks)}, {counts}", hang=2) for counts, ranks in alike.items()]
    return lines if len(lines) <= _OTHERS_SHOWN else [*lines[: _OTHERS_SHOWN - 1], line(("…", "dim"))]


def _worth_showing(groups: list[tuple[ProgramDiff, list[int]]], only_one: bool) -> list[tuple[ProgramDiff, list[int]]]:
    """Those that show a kind of difference that no group before them has. Of many, one stands for all."""
    if only_one or len(groups) > GROUPS_SHOWN:
        return [next((group for group in groups if not group[0].same), groups[0])]
    shown, told = [], set[tuple[str, str | None, str]]()
    for program, ranks in groups:
        kinds = {(own.status, own.cause, own.op.type) for own in program.entries if own.status != "same"}
        if not (kinds and kinds <= told and program.a and program.b):
            shown.append((program, ranks))
        told |= kinds if program.program.name != "startup" else set()
    return shown


def with_findings(document: Document, result: CheckResult) -> Document:
    """`result` has the findings that B introduces. They come first, after any word that a dump is partial."""
    found = Document("")
    found.add("Findings", *(check_report.headline(finding) for finding in result.findings if finding.severity != NOTE))
    if result.coverage.parameters:
        found.add("Coverage", check_report.coverage_line(result.coverage.as_record(), " in B"))
    at = sum(section.label == _PARTIAL for section in document.sections)
    return replace(document, sections=[*document.sections[:at], *found.sections, *document.sections[at:]])


def diff_document(diff: Diff, with_ops: bool = False, with_runtime: bool = True, is_brief: bool = False) -> Document:
    groups, first = group_ranks(diff), diff.programs[0]
    document = Document(
        f"{diff.a.name} → {diff.b.name}", f"{live_op_count(first.a):,} → {live_op_count(first.b):,} ops"
    )
    document.add(_PARTIAL, *program_report.partial_lines(diff.a, diff.b))
    if with_runtime and diff.a is not diff.b:
        document.add(
            "In A", *(check_report.headline(found) for found in measured_findings(diff.a) if found.severity == ERROR)
        )
    document.add("Strategies", _strategies(diff))
    if diff.a.run and diff.b.run and diff.a.run is not diff.b.run:
        from progdiff.report import values_report

        document.add("Values", *values_report.summary_lines(diff.values))
    if unseen := sorted({name for program in diff.programs for name in program.not_compared}):
        listed = ", ".join(unseen[:12]) + f" and {len(unseen) - 12} more" * (len(unseen) > 12)
        document.add("Not compared", line(f"only one of the dumps shows {listed}", hang=2))
    if diff.same:
        is_filtered = len(first.entries) < live_op_count(first.a)
        document.add(
            "", line(), line(("No differences", "ok"), " among the ops that the filters admit." if is_filtered else ".")
        )
    elif diff.has_same_programs:
        document.add("", line(), line("The programs are the same, and ", ("their values part", "warning"), "."))
    shown = groups if with_ops else _worth_showing(groups, is_brief)
    for program, ranks in shown:
        if len(diff.programs) > 1 and (with_ops or not diff.has_same_programs):
            absent = next((job.name for job, side in ((diff.a, program.a), (diff.b, program.b)) if side is None), None)
            document.heading(
                group_title(program, ranks) + (f": not in {absent}" if absent else ": no differences" * program.same)
            )
        if program.a and program.b and not program.same:
            is_aside = program.program.name == "startup" and first.program.name == "main"
            _add_program(document, diff, program, is_brief or is_aside)
        if with_ops:
            document.add("", line(), *listing(program, with_same=True))
    others = [group for group in groups if not any(group[0] is own for own, _ in shown)]
    if others and not diff.has_same_programs and not is_brief:
        document.heading("The other programs and ranks (--rank picks one, and --ops shows all)")
        document.add("", *_lines_of_others(others))
    if with_runtime and diff.a.run and diff.b.run:
        from progdiff.report import stats

        stats.add_runtime(document, [diff.a, diff.b])
    return document


def status_counts(program: ProgramDiff) -> str:
    told = [f"{number:,} {status}" for status in STATUSES[1:] if (number := program.counts[status])]
    renamed = [f"{len(program.renames):,} renamed"] * bool(program.renames)
    return ", ".join(told + renamed) or ("no differences" if program.same else "variables differ")
