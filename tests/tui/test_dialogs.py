from textual import events

from tests.support.pilot import RECOMPUTE, current, drive, press, text_of


def test_a_dialog_keeps_the_keys_from_the_view_under_it():
    async def script(pilot, browser):
        await press(pilot, "n")
        row = current(browser)
        await press(pilot, "?", "j", "n", "]", "x", "o", "tab", "j", "q")
        assert (browser.dialog, browser.view, bool(browser.workspace.filter)) == (None, "diff", False)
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
        assert (browser.dialog, browser.view) == (None, "overview")
        await press(pilot, "r")
        y = next(at for at, text in enumerate(text_of(pilot.app).splitlines()) if "│ backward" in text)
        for _ in range(2):
            await pilot.click(offset=(40, y))
        assert (browser.dialog, browser.workspace.filter.roles) == (None, ("backward",))
        await pilot.click(offset=(text_of(pilot.app).splitlines()[-1].index("help"), 47))
        assert "Unfold or fold everything" in text_of(pilot.app)

    drive(RECOMPUTE, script)


def test_an_open_dialog_follows_the_size_of_the_terminal():
    async def script(pilot, browser):
        await press(pilot, "?")
        await pilot.resize_terminal(80, 24)
        await press(pilot, "G")
        lines = text_of(pilot.app).splitlines()
        assert "╮" in lines[1] and "Changes" in lines[-3] and "╯" in lines[-2]

    drive(RECOMPUTE, script)


def test_the_palette_takes_corrections_and_says_when_nothing_matches():
    async def script(pilot, browser):
        await press(pilot, "ctrl+p", *"collectivesq", "enter")
        assert "No command matches" in text_of(pilot.app)
        await press(pilot, "backspace", "enter")
        assert (browser.dialog, browser.workspace.filter.communication_only) == (None, True)

    drive(RECOMPUTE, script)


def test_a_message_lasts_until_the_next_key_and_a_long_one_is_shown_whole():
    async def script(pilot, browser):
        await press(pilot, "y")
        assert "Put the cursor on an op" in text_of(pilot.app).splitlines()[-1]
        await press(pilot, "j")
        assert "q quit" in text_of(pilot.app).splitlines()[-1]
        browser.say("[red]word\x1b[2J " * 20 + "end")
        await pilot.pause()
        assert text_of(pilot.app).count(r"[red]word\x1b[2J") == 20 and "end" in text_of(pilot.app)

    drive(RECOMPUTE, script, size=(80, 24))


def test_late_events_and_a_return_to_the_terminal_leave_the_keys_alive():
    async def script(pilot, browser):
        for key, part in (("2", browser.diff_view), ("slash", browser.prompt)):
            await press(pilot, key)
            part.post_message(events.Hide())  # as if from just before it was shown again
            await pilot.pause()
            assert browser.focused is part
            for event in (events.AppBlur(), events.AppFocus()):
                pilot.app.post_message(event)
                await pilot.pause()
            assert browser.focused is part

    drive(RECOMPUTE, script)
