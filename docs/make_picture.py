"""Draws the README's picture from the fixtures. `make picture` calls it."""

import asyncio
import os
import re
from pathlib import Path

from progdiff_tui.app import ProgdiffApp
from progdiff_tui.browser import Browser
from progdiff_tui.workspace import Inputs

ROOT = Path(__file__).resolve().parents[1]


async def main() -> None:
    os.chdir(ROOT / "fixtures")
    app = ProgdiffApp(Inputs(["gm.txt", "gm_recompute.txt"]))
    async with app.run_test(size=(132, 22)) as pilot:
        while not isinstance(app.screen, Browser):
            if app.error:
                raise app.error
            await pilot.pause(0.05)
        await pilot.press("n")
        await pilot.pause()
        picture = app.export_screenshot(title="progdiff gm.txt gm_recompute.txt")
    # The picture should load no font from elsewhere.
    (ROOT / "docs" / "picture.svg").write_text(re.sub(r"@font-face \{.*?\}", "", picture, flags=re.DOTALL))


asyncio.run(main())
