"""Finds the logs of a launch on all its nodes, and which rank and launch each is of.

The launcher's environment files hold secrets, so nothing but these few numbers is taken from them.
"""

import re
from dataclasses import dataclass
from pathlib import Path

from progdiff.errors import ProgdiffError

_LOG_NAME = re.compile(r"workerlog\.(\d{1,6})")
_NUMBER = re.compile(rb"""["']PADDLE_(TRAINER_ID|TRAINERS_NUM|LOCAL_RANK|LOCAL_SIZE)["']: ["'](\d{1,6})["']""")
_MOST_BYTES = 2**22
#: Launches begin further apart than this, and the files of a copied folder are written closer together.
_SECONDS_APART = 0.5


@dataclass
class LogFile:
    path: Path
    rank: int
    world_size: int = 0
    #: How many launches have left their mark in its folder.
    launches: int = 1
    #: Whether the last launch wrote to it. None if the files' times do not tell.
    is_written_to: bool | None = None
    is_of_last_launch: bool = True


def _numbers(path: Path) -> dict[str, int]:
    """The last of each, since a file may be added to."""
    try:
        with path.open("rb") as file:
            file.seek(max(path.stat().st_size - _MOST_BYTES, 0))
            return {name.decode(): int(number) for name, number in _NUMBER.findall(file.read())}
    except OSError:
        return {}


def _logs_in(folder: Path) -> dict[int, Path]:
    names = ((_LOG_NAME.fullmatch(path.name), path) for path in folder.glob("workerlog.*") if path.is_file())
    return dict(sorted((int(name[1]), path) for name, path in names if name))


def _of_node(folder: Path) -> list[LogFile]:
    """Logs and `envlog`s are numbered within the node, and `backup_env`s over all nodes."""
    backups = sorted(folder.glob("backup_env.*.json"), key=lambda path: path.stat().st_mtime)
    described = {}
    for path in backups:
        numbers = _numbers(path)
        described[numbers.get("LOCAL_RANK", int(re.sub(r"\D", "", path.name) or 0))] = numbers
    starts = sorted(path.stat().st_mtime for path in folder.glob("*.*.log") if not path.name.endswith(".gpu.log"))
    logs, files = _logs_in(folder), []
    known = {number: _numbers(folder / f"envlog.{number}") or described.get(number, {}) for number in logs}
    for number, path in logs.items():
        numbers = known[number]
        file = LogFile(path, numbers.get("TRAINER_ID", number), numbers.get("TRAINERS_NUM", 0), max(len(starts), 1))
        if len(starts) > 1 and starts[-1] - starts[-2] > _SECONDS_APART:
            file.is_written_to = path.stat().st_mtime >= starts[-1]
        file.is_of_last_launch = number < known.get(0, {}).get("LOCAL_SIZE", number + 1)
        files.append(file)
    return files


def _natural_order(path: Path) -> list[object]:
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", str(path))]


def _share_a_rank(files: list[LogFile]) -> bool:
    ranks = [file.rank for file in files if file.is_of_last_launch]
    return len(set(ranks)) < len(ranks)


def _number_in_order(files: list[LogFile]) -> None:
    for number, file in enumerate(files):
        file.rank = number


def log_files(folder: Path) -> list[LogFile]:
    """They are in this folder, or in one for each node, up to two levels down."""
    if _logs_in(folder):
        return _of_node(folder)
    below = {path.parent for pattern in ("*/workerlog.*", "*/*/workerlog.*") for path in folder.glob(pattern)}
    places = sorted((place for place in below if not (place / "run.json").exists()), key=_natural_order)
    nodes = [node for node in map(_of_node, places) if node]
    files = [file for node in nodes for file in node]
    if _share_a_rank(files):
        named = ", ".join(str(node[0].path.parent.relative_to(folder)) for node in nodes[:4])
        if any(file.world_size for file in files) or not re.search("node|host|worker|pod", named):
            raise ProgdiffError(f"{folder}: holds the logs of several jobs ({named}); name one of them")
        _number_in_order(files)  # only the folders' names tell
    return files


def log_files_of_nodes(folders: list[Path]) -> list[LogFile]:
    """The user says that these are the nodes of one launch. Their order counts if nothing else gives the ranks."""
    files = []
    for folder in folders:
        if not folder.is_dir() or not _logs_in(folder) or (folder / "run.json").exists():
            raise ProgdiffError(
                f"{folder}: is no folder of a launcher's workerlog files. Give one job, or the log folder of each node"
            )
        files += _of_node(folder)
    sizes = {file.world_size for file in files if file.is_of_last_launch}
    if len(sizes - {0}) > 1 or (any(sizes) and _share_a_rank(files)):
        named = ", ".join(map(str, folders[:4]))
        raise ProgdiffError(f"{named}: their ranks do not fit together as the nodes of one launch; name one of them")
    if _share_a_rank(files):
        _number_in_order(files)
    return files
