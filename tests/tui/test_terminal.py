import os

import pytest

from progdiff_tui.driver import read_input
from tests.support.pilot import RECOMPUTE
from tests.support.terminal import Terminal


@pytest.mark.parametrize(("typed", "read"), [(b"\x1b", b"\x1b[27u"), (b"\x1b[A", b"\x1b[A"), (b"j\x1b", b"j\x1b")])
def test_only_a_lone_escape_byte_is_taken_for_the_key(typed, read):
    output, source = os.pipe()
    os.write(source, typed)
    assert read_input(output) == read
    os.close(output)
    os.close(source)


def test_the_real_command_reads_a_real_terminal():
    with Terminal(RECOMPUTE) as terminal:
        terminal.wait_for("Strategies")
        for key, expected in (("n", "[Diff]"), ("escape", "[Overview]"), ("/é\r", "Nothing matches é")):
            terminal.press(key, expected)
        terminal.press("q")
        assert terminal.process.wait(60) == 1
