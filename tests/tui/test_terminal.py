import re

from tests.support.paths import ROOT
from tests.support.pilot import RECOMPUTE
from tests.support.terminal import Terminal


def test_no_private_name_of_textual_is_used():
    from textual.app import App
    from textual.screen import Screen
    from textual.widgets import Input

    private = {name for kind in (App, Screen, Input) for name in dir(kind) if re.match("_[a-z]", name)}
    for path in (ROOT / "tui").rglob("*.py"):
        text = path.read_text()
        assert not re.search(r"textual\S*\._|textual.* import .*\b_", text), path
        assert not private & set(re.findall(r"(?:def |\.)(_\w+)", text)), path


def test_the_real_command_reads_a_real_terminal():
    with Terminal(RECOMPUTE) as terminal:
        terminal.wait_for("Roles")
        for key, expected in (("n", "[Diff]"), ("escape", "[Overview]"), ("/é\r", "Nothing matches é")):
            terminal.press(key, expected)
        terminal.press("q")
        assert terminal.process.wait(60) == 1
