"""What a guard is told at its start, and what it reports."""

from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

if TYPE_CHECKING:  # the guard starts faster without it
    from progdiff.protocol.task import Task


class PythonSettings(NamedTuple):
    """What each Python under the guard needs to know."""

    may_reach_servers: bool
    #: The folders of earlier downloads, and the one for those of this start.
    kept_downloads: list[str]
    new_downloads: str
    #: Whether a shell script is being followed up to its job.
    looks_for_the_job: bool


def python_settings(task: "Task") -> PythonSettings:
    may_reach_servers = task.network or not task.runs_users_code
    return PythonSettings(
        may_reach_servers, task.kept_downloads, f"{task.folder}/work/downloads", task.action == "shell"
    )


class GuardSettings(NamedTuple):
    #: The ranks' work folder, and the folder around it, which they write for real.
    work: str
    scratch: str
    has_private_files: bool
    #: The work folder of an earlier start, whose changes to the files this one begins with.
    earlier: str | None
    #: No listing shows these paths.
    hidden: list[str]
    #: Paddle's store, if it listens on this port, is kept to the loopback interface.
    store_port: int | None
    python: PythonSettings
    #: Which of a shell script's calls of Python is its job, if that is known.
    job_number: int | None
    #: If there is one, each file that is looked for is reported with its digest.
    salt: str


class Journal(Protocol):
    def __call__(self, **entry: Any) -> None: ...
