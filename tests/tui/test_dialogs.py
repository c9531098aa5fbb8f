from textual import events

from tests.support.pilot import RECOMPUTE, current, drive, press, text_of, until


def test_a_dialog_keeps_the_keys_from_the_view_under_it():
    async def script(pilot, browser):
        await press(pilot, "n")
        row = current(browser)
        await press(pilot, "?", "j", "n", "]", "x", "o", "tab", "j", "q")
        assert (browser.is_active, browser.view, bool(browser.workspace.filter)) == (True, "diff", False)
        assert current(browser) is row and pilot.app.is_running
        await press(pilot, "j")
        assert current(browser) is not row

    drive(RECOMPUTE, script)


def test_keys_typed_ahead_reach_the_dialog_that_they_follow():
    async def script(pilot, browser):
        for key, character in (("slash", "/"), *zip("adam", "adam"), ("enter", "\r")):
            pilot.app.post_message(events.Key(key, character))
        await pilot.pause()
        await pilot.pause()
        assert (browser.search, current(browser).op.type) == ("adam", "adam")

    drive(RECOMPUTE, script)


def test_a_click_chooses_inside_a_dialog_and_closes_it_outside():
    async def script(pilot, browser):
        await press(pilot, "r")
        await pilot.click(offset=(0, 3))
        assert (browser.is_active, browser.view) == (True, "overview")
        await press(pilot, "r")
        y = next(at for at, text in enumerate(text_of(pilot.app).splitlines()) if "│ backward" in text)
        for _ in range(2):
            await pilot.click(offset=(40, y))
        await pilot.pause()
        assert (browser.is_active, browser.workspace.filter.roles) == (True, ("backward",))
        await pilot.click(offset=(text_of(pilot.app).splitlines()[-1].index("help"), 47))
        await pilot.pause()
        assert "Unfold or fold everything" in text_of(pilot.app)

    drive(RECOMPUTE, script)


def test_an_open_dialog_follows_the_size_of_the_terminal():
    async def script(pilot, browser):
        await press(pilot, "?")
        await pilot.resize_terminal(80, 24)
        await press(pilot, "G")
        lines = text_of(pilot.app).splitlines()
        assert "╮" in lines[1] and "Change map" in lines[-4] + lines[-3] and "╯" in lines[-2]

    drive(RECOMPUTE, script)


def test_the_palette_runs_a_command():
    async def script(pilot, browser):
        await pilot.press("ctrl+p", *"collectives")
        await until(pilot, lambda: "key x" in text_of(pilot.app) and "key 1" not in text_of(pilot.app))
        await pilot.press("enter")
        await until(pilot, lambda: browser.workspace.filter.communication_only)

    drive(RECOMPUTE, script)


def test_a_message_is_shown_whole_and_as_text():
    async def script(pilot, browser):
        await press(pilot, "y")
        await until(pilot, lambda: "Put the cursor on an op" in text_of(pilot.app))
        browser.say("[red]word\x1b[2J " * 20 + "end")
        await until(pilot, lambda: text_of(pilot.app).count(r"[red]word\x1b[2J") == 20)

    drive(RECOMPUTE, script, size=(80, 24))


def test_a_return_to_the_terminal_leaves_the_keys_alive():
    async def script(pilot, browser):
        for key, part in (("2", browser.diff_view), ("slash", browser.prompt)):
            await press(pilot, key)
            for event in (events.AppBlur(), events.AppFocus()):
                pilot.app.post_message(event)
                await pilot.pause()
            assert browser.focused is part

    drive(RECOMPUTE, script)
