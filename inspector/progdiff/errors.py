"""The exceptions that end a command with a message, and no traceback."""

from collections.abc import Iterable


class ProgdiffError(Exception):
    """Input or usage that progdiff cannot work with. The message names the place and the cause."""


class OwnFailure(ProgdiffError):
    """progdiff could not go on, through no fault of the script's."""


class NoProgram(ProgdiffError):
    """A file or a folder holds no program. It may be a log or a checkpoint."""

    def __init__(self, message: str, path: str = "", data: bytes = b"") -> None:
        super().__init__(message)
        self.path, self.data = path, data


class Refusal(ProgdiffError):
    """The script does something that progdiff cannot run here."""


class StartsLauncher(ProgdiffError):
    """A rank has started Paddle's launcher."""


def unknown_name(what: str, name: str, known: Iterable[str]) -> ProgdiffError:
    """An error for a mistyped name, with the nearest right one."""
    import difflib

    choices = sorted(known)
    nearest = difflib.get_close_matches(name, choices, n=1, cutoff=0.5)
    hint = f"did you mean '{nearest[0]}'?" if nearest else f"choose from {', '.join(choices[:30])}"
    return ProgdiffError(f"unknown {what} '{name}': {hint}")
