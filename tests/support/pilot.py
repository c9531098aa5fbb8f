"""Driving the TUI without a terminal."""

import asyncio

from progdiff_tui.app import ProgdiffApp
from progdiff_tui.browser import Browser
from progdiff_tui.workspace import Inputs

RECOMPUTE, FAULTY = ("runs/gm", "runs/gm+recompute"), ("runs/gm", "runs/sharding+gm")


async def until(pilot, is_done):
    for _ in range(1500):
        if is_done():
            return await pilot.pause()
        await pilot.pause(0.02)
    raise AssertionError("the app never got there")


async def press(pilot, *keys):
    for key in keys:
        await pilot.press(key)
        await pilot.app.workers.wait_for_complete()
        await pilot.pause()


def text_of(app):
    return "\n".join(strip.text for strip in app.screen._compositor.render_strips())


def drive(paths, script, size=(160, 48)):
    async def main():
        app = ProgdiffApp(Inputs([str(path) for path in paths]))
        async with app.run_test(size=size, notifications=True) as pilot:
            await until(pilot, lambda: isinstance(app.screen, Browser) or app.error)
            await script(pilot, app.screen)

    asyncio.run(main())


def current(browser):
    return browser.diff_view.target()
