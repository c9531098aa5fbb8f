import threading

from progdiff.errors import ProgdiffError
from progdiff_tui import workspace
from tests.support.pilot import RECOMPUTE, drive, press, text_of, until


def test_a_large_program_is_aligned_in_the_background(monkeypatch):
    monkeypatch.setattr(workspace, "_QUICK_ENTRIES", 0)
    may_finish, align = threading.Event(), workspace.align

    async def script(pilot, browser):
        monkeypatch.setattr(workspace, "align", lambda program: may_finish.wait(60) and align(program))
        await pilot.press("s")
        await until(pilot, lambda: "Aligning the startup programs of rank 0…" in text_of(pilot.app))
        await pilot.press("2")
        assert (browser.view, browser.workspace.program.program.name) == ("diff", "main")
        may_finish.set()
        await until(pilot, lambda: "startup, rank 0" in text_of(pilot.app))
        assert browser.diff_view.listing.program is browser.workspace.program

    drive(RECOMPUTE, script)


def test_escape_gives_up_on_slow_work_and_a_failure_is_a_message():
    may_finish, results = threading.Event(), []

    def slow(report):
        report("Working")
        may_finish.wait(60)
        return "slow"

    def fail(report):
        raise ProgdiffError("it went wrong")

    async def script(pilot, browser):
        browser.in_background(slow, results.append)
        await until(pilot, lambda: "Working…" in text_of(pilot.app))
        await pilot.press("escape")
        may_finish.set()
        await until(pilot, lambda: not browser.workers and "Working…" not in text_of(pilot.app))
        browser.in_background(lambda report: "quick", results.append)
        await until(pilot, lambda: results)
        browser.in_background(fail, results.append)
        await until(pilot, lambda: "it went wrong" in text_of(pilot.app))
        assert results == ["quick"]

    drive(RECOMPUTE, script)


def test_the_lanes_follow_the_program_on_show():
    async def script(pilot, browser):
        await press(pilot, "4")
        assert "× all-reduce" in text_of(pilot.app)
        await press(pilot, "s")
        assert "× all-reduce" not in text_of(pilot.app) and "× broadcast" in text_of(pilot.app)

    drive(RECOMPUTE, script)
