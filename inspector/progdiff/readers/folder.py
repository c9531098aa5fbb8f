"""Finding each rank's main and startup dump among the files of a folder."""

import re
from dataclasses import dataclass
from pathlib import Path

from progdiff.errors import NoProgram, ProgdiffError, unknown_name

#: Formats in order of preference, when a folder holds one program in several.
_EXTENSIONS = ("txt", "log", "trace", "", "pb", "desc", "pdmodel", "pbtxt", "prototxt", "json")
_NAME = re.compile(
    rf"(?:(?:trainer|rank|worker)[_-]?(?P<leading>\d+)[_.-])?(?P<stem>.*?)(?:[._-]?(?:rank[_-]?)?(?P<inner>\d+))?"
    rf"(?:\.(?P<extension>{'|'.join(filter(None, _EXTENSIONS))}))?(?:[._-]?(?P<trailing>\d+))?(?:\.gz|\.xz)?"
)
_STEM = re.compile(
    r"(?P<prefix>.*?)(?P<name>main|start(?:up)?)(?:[_-]?(?:program|prog|sharding))?(?P<suffix>(?:[_.-].*)?)"
)
_MODEL_FILES = re.compile(r"__model__|.*\.pdmodel")
_BESIDE_A_JOB = ("original", "test", "line", "eval", "accumulate", "reference", "optimizer")
#: Ends the name of the folder for a failed run, when the folder that it was meant for holds good results.
FAILED_SUFFIX = ".failed"
WITH_CALLSTACKS = ("pb", "desc", "pbtxt")


@dataclass(frozen=True)
class DumpFile:
    path: Path
    stem: str
    extension: str
    rank: int | None
    #: "main", "startup", or None if the file's name says neither.
    name: str | None
    #: The words around the name, as in `dp_main_program`: they tell jobs apart.
    job: str


def describe(path: Path) -> DumpFile:
    parts = _NAME.fullmatch(path.name)
    if parts is None:
        return DumpFile(path, path.name, "", None, None, "")
    stem = _STEM.fullmatch(parts["stem"].lower())
    if stem and stem["prefix"][-1:].isalnum():
        stem = None
    rank = parts["leading"] or parts["trailing"] or (parts["inner"] if stem else None)
    name = None if stem is None else "main" if stem["name"] == "main" else "startup"
    job = stem["prefix"] + stem["suffix"] if stem else ""
    if stem and "." in stem["suffix"]:
        name = None  # main.py, main_program.txt.bak
    return DumpFile(path, parts["stem"], parts["extension"] or "", int(rank) if rank else None, name, job)


def _files(folder: Path) -> list[DumpFile]:
    try:
        return [describe(path) for path in sorted(folder.iterdir()) if path.is_file() and path.name[0] != "."]
    except OSError as error:
        raise ProgdiffError(f"{folder}: {(error.strerror or '').lower()}") from None


def _candidates(folder: Path) -> list[DumpFile]:
    files = _files(folder)
    if not any(file.name for file in files) and (folder / "program_desc").is_dir():
        return _files(folder / "program_desc")
    return files


def has_dumps(folder: Path) -> bool:
    return any(file.name and not file.job.startswith(_BESIDE_A_JOB) for file in _candidates(folder))


def is_job_folder(folder: Path) -> bool:
    return folder.is_dir() and ((folder / "run.json").is_file() or has_dumps(folder))


def variant_folders(folder: Path) -> list[Path]:
    """The jobs inside a folder that `run` or `matrix` wrote; none if it is a job itself."""
    if not folder.is_dir() or is_job_folder(folder):
        return []
    found = [path for path in folder.iterdir() if path.name[0] != "." and is_job_folder(path)]
    found = [path for path in found if path.with_name(path.name + FAILED_SUFFIX) not in found]  # the latest counts
    return sorted(found, key=lambda path: (path.name != "baseline", path.name.count("+"), path.name))


def find_dumps(folder: Path, stem: str | None = None) -> dict[tuple[str, int], list[DumpFile]]:
    """The files for each (name, rank), best format first. `stem` picks other programs, such as `job_forward`."""
    files = _candidates(folder)
    if stem is not None:
        chosen = [
            file for file in files if stem in (file.stem, file.job.strip("_-")) or (file.name == stem and not file.job)
        ]
        if not chosen:
            raise ProgdiffError(f"{folder}: {unknown_name('program', stem, {file.stem for file in files})}")
    else:
        chosen = _default_dumps(folder, files)
    places: dict[tuple[str, int], list[DumpFile]] = {}
    for file in sorted(chosen, key=lambda file: _EXTENSIONS.index(file.extension)):
        places.setdefault((file.name or "main", file.rank or 0), []).append(file)
    for (name, rank), found in places.items():
        rival = next(
            (file for file in found[1:] if file.stem != found[0].stem or file.extension == found[0].extension), None
        )
        if rival is not None and rival.path.name.rpartition(".")[0] != found[0].path.name:
            raise ProgdiffError(
                f"{folder}: ambiguous: {found[0].path.name} and {rival.path.name} could each be rank {rank}'s "
                f"{name} program; name the file, or pick with {folder}#{found[0].stem}"
            )
    return places


def _is_saved_model(path: Path) -> bool:
    if path.suffix != ".json":
        return _MODEL_FILES.fullmatch(path.name) is not None
    with path.open("rb") as file:
        return b'"base_code"' in file.read(100)


def _default_dumps(folder: Path, files: list[DumpFile]) -> list[DumpFile]:
    named = [file for file in files if file.name] or [file for file in files if _is_saved_model(file.path)]
    if not named:
        inside = ", ".join(path.name for path in variant_folders(folder)[:6])
        advice = f"it holds the jobs {inside}: name one" if inside else "expected names like main_program.txt.0"
        raise NoProgram(f"{folder}: no program dumps in this folder; {advice}")
    jobs = sorted({file.job for file in named})
    if "" not in jobs and len(jobs) > 1:
        examples = " and ".join(next(file.path.name for file in named if file.job == job) for job in jobs[:2])
        raise ProgdiffError(
            f"{folder}: ambiguous: {examples} look like different jobs; "
            f"name the file, or pick with {folder}#{jobs[0].strip('_-')}"
        )
    return [file for file in named if file.job == jobs[0]]
