"""The real command in a pseudo-terminal: time to the overview, and from each key to the screen's answer."""

import fcntl
import os
import pty
import select
import struct
import subprocess
import tempfile
import termios
import time
from contextlib import contextmanager
from pathlib import Path
from statistics import median

from tests.benchmarks.common import report, text_pair
from tests.support.commands import PROGDIFF

#: Keys in the order pressed. Each one changes the screen.
KEYS = (
    ["n"] * 12
    + ["j"] * 10
    + ["k", "N", "G", "g", "\x1b[6~", "\x1b[6~", "n", "z", "n", "z", "x", "x", "u", "u"]
    + ["]"] * 7
    + ["["] * 7
    + ["d"]
)
#: The screen counts as answered at its last output before this much silence.
QUIET_SECONDS = 0.25


@contextmanager
def terminal(paths):
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("HHHH", 48, 160, 0, 0))
    process = subprocess.Popen(
        [*PROGDIFF, *paths], stdin=theirs, stdout=theirs, stderr=theirs, env=os.environ | {"TERM": "xterm-256color"}
    )
    try:
        yield ours
    finally:
        process.kill()
        process.wait()
        os.close(ours)
        os.close(theirs)


def wait_for(screen, text, started):
    seen = b""
    while text not in seen:
        assert select.select([screen], [], [], 120)[0], f"{text} never appeared"
        seen += os.read(screen, 1 << 16)
    return time.perf_counter() - started


def settle(screen, quiet):
    last = None
    while select.select([screen], [], [], quiet)[0]:
        os.read(screen, 1 << 16)
        last = time.perf_counter()
    return last


def time_overview(paths):
    started = time.perf_counter()
    with terminal(paths) as screen:
        return wait_for(screen, b"Strategies", started)


def main():
    with tempfile.TemporaryDirectory() as folder:
        large, x10 = (text_pair(model, Path(folder)) for model in ("bert_large", "bert_large_x10"))
        overview = median(time_overview(large) for _ in range(5))
        started = time.perf_counter()
        with terminal(x10) as screen:
            progress, loaded = wait_for(screen, b"Reading", started), wait_for(screen, b"Strategies", started)
            settle(screen, 1)
            delays = []
            for key in KEYS:
                pressed = time.perf_counter()
                os.write(screen, key.encode())
                assert select.select([screen], [], [], 10)[0], f"{key!r} was not answered"
                delays.append(((settle(screen, QUIET_SECONDS) - pressed) * 1e3, key))
    print("slowest keys:", ", ".join(f"{key!r} {delay:.0f} ms" for delay, key in sorted(delays, reverse=True)[:8]))
    slowest = max(delays)[0]
    report(
        [
            (f"bert_large: overview after {overview:.2f} s (at most 3)", overview <= 3),
            (f"bert_large_x10: progress after {progress:.2f} s, overview after {loaded:.1f} s", progress <= 3),
            (
                f"bert_large_x10: {len(delays)} keys, median {median(delay for delay, _ in delays):.0f} ms, "
                f"slowest {slowest:.0f} ms (at most 50)",
                slowest <= 50,
            ),
        ]
    )


if __name__ == "__main__":
    main()
