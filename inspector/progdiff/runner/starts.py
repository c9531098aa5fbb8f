"""What every start of ranks needs around it: a way to meet, and a guard."""

import secrets
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace

from progdiff.protocol.task import Task, free_port
from progdiff.runner.private_files import Guard


@contextmanager
def guarded(task: Task, hidden: list[str]) -> Iterator[tuple[Task, Guard]]:
    """The task as its ranks are to get it. No folder's listing shows them the `hidden` paths."""
    task = replace(task, channel=f"progdiff-{secrets.token_hex(8)}", password=secrets.token_hex(16))
    with closing(Guard(task, hidden)) as guard:
        yield replace(task, guard=guard.pid), guard


def on_one_machine(task: Task) -> Task:
    return replace(task, store_port=free_port("127.0.0.1"))
