import asyncio
import re

import pytest

from progdiff.ir.operands import source_line
from progdiff.report.as_text import render
from progdiff.report.words import op_place
from progdiff.runner import session
from progdiff.runner.plan import Options, planned
from progdiff.runner.variant import read_variants
from progdiff_tui.app import ProgdiffApp, WatchingApp
from progdiff_tui.browser import Browser
from progdiff_tui.header import VIEWS
from progdiff_tui.workspace import Inputs
from tests.support.pilot import FAULTY, RECOMPUTE, current, drive, press, text_of, until

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("size", [(80, 24), (160, 48)], ids=["80x24", "160x48"])
@pytest.mark.parametrize(
    ("paths", "keys"),
    [
        (FAULTY, ""),
        (RECOMPUTE, "n"),
        (RECOMPUTE, "n enter"),
        (RECOMPUTE, "3"),
        (RECOMPUTE, "4"),
        (FAULTY, "5"),
        (FAULTY, "6"),
        (["runs"], ""),
        (RECOMPUTE, "t n"),
        (RECOMPUTE, "8 enter j enter"),
        (RECOMPUTE, "9"),
        (["../v4/localsgd"], "P"),
        (["../v3/wrong"], "0"),
        (["../v3/sound", "../v3/wrong"], "0 right G k k enter"),
    ],
    ids=[
        "overview",
        "diff",
        "op",
        "roles",
        "communication",
        "findings",
        "runtime",
        "matrix",
        "light",
        "layers",
        "memory",
        "passes",
        "values",
        "values-layer",
    ],
)
def test_snapshots(snap_compare, monkeypatch, paths, keys, size):
    monkeypatch.delenv("NO_COLOR", raising=False)

    async def arrive(pilot):
        await until(pilot, lambda: isinstance(pilot.app.screen, Browser))
        await press(pilot, *keys.split())

    assert snap_compare(ProgdiffApp(Inputs(paths)), terminal_size=size, run_before=arrive)


def test_from_a_change_to_its_original_and_back():
    async def script(pilot, browser):
        await press(pilot, "n")
        copy = current(browser)
        assert (browser.view, copy.entry.status, copy.op.type) == ("diff", "added", "matmul_v2")
        await press(pilot, "o")
        assert current(browser).op is copy.entry.original
        await press(pilot, "p")
        assert current(browser).op.output_names[0] in copy.op.input_names
        await press(pilot, "escape", "escape")
        assert current(browser) is copy
        await press(pilot, "d", "enter")
        assert current(browser).op.type == "elementwise_add"
        await press(pilot, "n")
        assert current(browser).entry.status == "changed"
        await press(pilot, "N")
        assert current(browser) is copy

    drive(RECOMPUTE, script)


def test_details_following_and_copying():
    async def script(pilot, browser):
        await press(pilot, "n", "enter")
        for expected in ("added by recompute", "float32[32, 128]", "in each step, on cpu", "Copy of"):
            assert expected in text_of(pilot.app)
        await press(pilot, "f")
        assert [text_of(pilot.app).count(step) for step in ("accumulate ", "reduce   ", "update   ")] == [2, 2, 2]
        await press(pilot, "escape", "y")
        assert "matmul_v2(inputs={X=" in pilot.app.clipboard

    drive(RECOMPUTE, script)


def test_search_filters_and_folds():
    async def script(pilot, browser):
        await press(pilot, "slash", *"allreduce", "enter")
        assert current(browser).op.type == "c_allreduce_sum"
        first = current(browser)
        await press(pilot, "n")
        assert current(browser).op.index == first.op.index + 1
        await press(pilot, "escape", "x")
        assert browser.diff_view.count == 20
        await press(pilot, "x", "r", "G", "k", "enter")
        assert (browser.workspace.filter.roles, browser.diff_view.count) == (("optimize",), 36)
        await press(pilot, "slash", *"silu", "enter")
        await until(pilot, lambda: "Nothing matches silu among the ops that pass" in text_of(pilot.app))
        await press(pilot, "escape", "r", "enter", "c", "j", "enter")
        assert browser.diff_view.count == 32
        await press(pilot, "c", "enter", "g", "z")
        assert browser.diff_view.count == 162

    drive(RECOMPUTE, script)


def test_views_ranks_programs_variants_and_help():
    async def script(pilot, browser):
        seen = []
        for _ in VIEWS:
            await press(pilot, "]")
            seen.append(browser.view)
        assert seen == [*VIEWS[7:], *VIEWS[:7]]
        await press(pilot, "[", ">", "s")
        assert (browser.view, browser.workspace.program.program.rank, browser.workspace.program.program.name) == (
            "runtime",
            1,
            "startup",
        )
        await press(pilot, "v", "j", "enter", "G", "enter")
        assert "gm+recompute → sharding+gm" in text_of(pilot.app)
        await press(pilot, "?")
        assert "Next change" in text_of(pilot.app)
        await press(pilot, "escape", "q")
        assert not pilot.app.is_running or pilot.app._exit

    drive(["runs"], script)


@pytest.mark.parametrize("size", [(80, 24), (160, 48)])
def test_a_matrix_cell_opens_its_diff_and_a_finding_its_op(size):
    async def script(pilot, browser):
        assert browser.view == "matrix"
        await press(pilot, "j", "j", "enter")
        assert (browser.view, browser.workspace.comparison.diff.b.name) == ("overview", "runs/sharding+gm")
        await press(pilot, "enter")
        assert (browser.view, current(browser).op.type) == ("diff", "adam")

    drive(["runs"], script, size)


def test_the_mouse_and_the_palette():
    async def script(pilot, browser):
        await pilot.click("Header", offset=(18, 0))
        assert browser.view == "roles"
        for _ in range(2):
            await pilot.click("#roles", offset=(5, 4))
        await pilot.pause()
        assert (browser.view, list(browser.workspace.filter.roles)) == ("diff", ["forward"])
        await press(pilot, "ctrl+p")
        await pilot.press(*"View: findings")
        await until(pilot, lambda: "key 5" in text_of(pilot.app) and "key 1" not in text_of(pilot.app))
        await pilot.press("enter")
        await until(pilot, lambda: browser.view == "findings")

    drive(RECOMPUTE, script)


def test_a_mismatch_is_drawn_where_it_happens(tmp_path, built):
    for path in built["mlp/pipeline"].glob("[ms][at]*_program.txt.?"):
        text = path.read_text()
        (tmp_path / path.name).write_text(
            text.replace("out_shape = [4, 32]", "out_shape = [4, 64]") if path.name.endswith("1") else text
        )

    async def script(pilot, browser):
        await press(pilot, "4")
        lines = text_of(pilot.app).splitlines()
        marked = next(at for at, line in enumerate(lines) if "✗" in line)
        assert "recv" in lines[marked] and "rank 0's send of 128 × float32 meets" in lines[marked + 1]

    drive([tmp_path], script)


def test_a_load_error_is_a_message():
    async def script(pilot, screen):
        await until(pilot, lambda: "[red]absent: no such file" in text_of(pilot.app))

    drive(["[red]absent", "runs/gm"], script)


def test_no_color_keeps_the_symbols(monkeypatch):
    monkeypatch.setenv("NO_COLOR", "1")

    async def script(pilot, browser):
        await press(pilot, "n")
        assert next(line for line in text_of(pilot.app).splitlines() if line.startswith("▸")).split()[0] == "▸+"
        for key in ("enter", "escape", "6"):
            await press(pilot, key)
            styles = {segment.style for strip in pilot.app.screen._compositor.render_strips() for segment in strip}
            colours = {colour.get_truecolor() for style in styles for colour in (style.color, style.bgcolor) if colour}
            assert colours and all(red == green == blue for red, green, blue in colours)

    drive(RECOMPUTE, script, size=(80, 24))


@pytest.mark.paddle
def test_a_run_is_watched_live(tmp_path):
    options = Options(out=str(tmp_path), steps=200, device="cpu", profile=False, equivalence=False)

    def run(progress):
        with planned(options, read_variants(["gm"], None, [])) as plan:
            return session.run(plan, progress)

    async def main():
        app = WatchingApp(run)
        async with app.run_test(size=(120, 40)) as pilot:
            await until(
                pilot, lambda: app.screen is app.live and "gm: step" in text_of(app) and "steps/s" in text_of(app)
            )
            await until(pilot, lambda: isinstance(app.screen, Browser))
            assert (app.screen.view, app.records[0]["verdict"]) == ("runtime", "ok")
        app.thread.join()

    asyncio.run(main())


def test_a_point_on_the_memory_plot_leads_to_its_op():
    async def script(pilot, browser):
        await press(pilot, "9", "j", "h", "h", "h")
        named = re.search(r"gm: .* at (\S+) (\w+)", text_of(pilot.app))
        await press(pilot, "enter")
        assert (op_place(current(browser).a), current(browser).a.type) == named.groups()
        await press(pilot, "9")
        await pilot.click("#memory", offset=(12, 5))
        assert re.search(r"gm: .* at #0 matmul_v2", text_of(pilot.app))

    drive(RECOMPUTE, script)


def test_a_layer_leads_to_its_ops():
    async def script(pilot, browser):
        await press(pilot, "8")
        assert "4 × block0" in text_of(pilot.app)
        await press(pilot, "enter", "j", "enter", "j", "enter", "enter")
        assert (browser.view, current(browser).op.input_names[1]) == ("diff", "block0.up.w")

    drive(RECOMPUTE, script)


@pytest.mark.parametrize(("text", "found"), [("int64", "softmax_with_cross_entropy"), ("beta1=0.8999", "adam")])
def test_search_finds_dtypes_and_attributes(text, found):
    async def script(pilot, browser):
        await press(pilot, "slash", *text, "enter")
        assert current(browser).op.type == found

    drive(RECOMPUTE, script)


def test_search_finds_source_lines_and_lanes_name_global_ranks(built):
    async def script(pilot, browser):
        await press(pilot, "slash", *"mlp.py", "enter")
        assert "mlp.py" in source_line(current(browser).op)
        await press(pilot, "4")
        assert "send to rank 1" in text_of(pilot.app) and "recv from rank 0" in text_of(pilot.app)

    drive([built["mlp/pipeline"]], script)


def test_one_job_has_the_same_answer_as_in_a_pipe(cli):
    piped = cli("runs/gm")[:2]

    async def script(pilot, browser):
        comparison = browser.workspace.comparison
        assert piped == (int(not comparison.is_same), render(comparison.overview, 120, colour=False))

    drive(["runs/gm"], script)
