"""Making a process end when the one that started it does."""

import ctypes
import signal
import sys

_PR_SET_PDEATHSIG = 1
_LIBC = ctypes.CDLL(None) if sys.platform == "linux" else None


def end_with_parent(with_signal: int = signal.SIGKILL) -> None:
    """On Linux, even if the parent is killed outright. Elsewhere, a rank's watchdog sees to it."""
    if _LIBC is not None:
        _LIBC.prctl(_PR_SET_PDEATHSIG, int(with_signal))
