"""Reports each of the user's files that a script looks for, there or not, so that a stale result can be told."""

from progdiff.ir.authors import is_users
from progdiff.protocol.digests import file_digest
from progdiff.sandbox.settings import GuardSettings, Journal
from progdiff.sandbox.view import View, is_within, mode_of

#: A script that looks for more is run again every time.
_MOST_FILES = 5000
_OF_THE_SYSTEM = ("/proc/", "/sys/", "/dev/", "/etc/", "/run/", "/lib/", "/lib64/", "/usr/lib", "/usr/share/")


class Looks:
    def __init__(self, settings: GuardSettings, view: View, journal: Journal) -> None:
        self._salt, self._view, self._journal = settings.salt, view, journal
        self._seen: set[str] = set()

    def note(self, path: str) -> None:
        view = self._view
        if path in self._seen or len(self._seen) > _MOST_FILES or not is_users(path) or path.startswith(_OF_THE_SYSTEM):
            return
        if is_within(path, view.scratch) or view.is_stored(path) or path.endswith(".pyc"):
            return
        if mode_of(view.store + path) and not mode_of(path):  # the script made it
            return
        self._seen.add(path)
        digest = file_digest(path, self._salt) if len(self._seen) <= _MOST_FILES else "one of too many"
        self._journal(looked_for=[path, digest])
