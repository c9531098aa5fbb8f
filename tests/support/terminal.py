"""The real command in a pseudo-terminal, with the times at which it writes."""

import fcntl
import os
import pty
import re
import select
import struct
import subprocess
import termios
import time

from tests.support.commands import PROGDIFF

#: An answer ends at the last output before this much silence.
QUIET_SECONDS = 0.25
_COLOURS = re.compile(rb"\x1b\[[\d;]*m")
_SEQUENCES = {
    "enter": "\r",
    "escape": "\x1b",
    "pagedown": "\x1b[6~",
    "pageup": "\x1b[5~",
    "ctrl+p": "\x10",
    "wheel": "\x1b[<65;20;20M",
}


class Terminal:
    def __init__(self, arguments):
        self.screen, self._theirs = pty.openpty()
        fcntl.ioctl(self._theirs, termios.TIOCSWINSZ, struct.pack("HHHH", 48, 160, 0, 0))
        environment = {
            name: value for name, value in os.environ.items() if name not in ("NO_COLOR", "COLUMNS", "LINES")
        }
        self.started = time.perf_counter()
        self.process = subprocess.Popen(
            [*PROGDIFF, *arguments],
            stdin=self._theirs,
            stdout=self._theirs,
            stderr=self._theirs,
            env=environment | {"TERM": "xterm-256color"},
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self.screen)
        os.close(self._theirs)

    def wait_for(self, text, patience=120):
        """Seconds from the start of the command until it writes the text, or anything if that is empty."""
        seen = b""
        while not seen or text.encode() not in _COLOURS.sub(b"", seen):
            assert select.select([self.screen], [], [], patience)[0], f"{text or 'an answer'} never appeared"
            seen += os.read(self.screen, 1 << 16)
        return time.perf_counter() - self.started

    def settle(self, quiet=QUIET_SECONDS):
        """The time of the last output, or 0 if there was no more."""
        last = 0
        while select.select([self.screen], [], [], quiet)[0]:
            os.read(self.screen, 1 << 16)
            last = time.perf_counter() - self.started
        return last

    def press(self, key, expected=""):
        """Milliseconds until the last byte of the answer, which must hold the expected text."""
        pressed = time.perf_counter() - self.started
        os.write(self.screen, _SEQUENCES.get(key, key).encode())
        return (max(self.wait_for(expected, 10), self.settle()) - pressed) * 1e3
