"""From a path, or a live Paddle program, to a Job."""

import os
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from progdiff.errors import NoProgram, ProgdiffError
from progdiff.ir.job import Job
from progdiff.ir.kinds import SETUP, Kind
from progdiff.ir.program import Program
from progdiff.ir.run import RunRecord
from progdiff.readers import folder, records, source
from progdiff.readers.dump import read_programs
from progdiff.readers.readable import ReadableParser

if TYPE_CHECKING:
    from progdiff.readers.log_folders import LogFile

_INITIALISERS = SETUP | {Kind.CONSTANT, Kind.RANDOM}
#: The files of a folder that was copied differ in their times by up to about this much.
_COPYING_SECONDS = 10


def _job_of_launch(name: str, files: "list[LogFile]") -> Job:
    from progdiff.readers import logs

    request = records.request_in_log(files[0].path)
    return Job([], name, request=request, is_folder=True, launch=logs.read_launch(files))


class Loader:
    """Reads identical files once, and shares what is derived from them."""

    def __init__(
        self, partial: bool = False, on_file: Callable[[str], object] | None = None, batch_size: int | None = None
    ) -> None:
        self.partial, self.on_file, self.batch_size = partial, on_file, batch_size
        self._parser = ReadableParser()
        self._seen: dict[tuple[int, int, int], list[Program]] = {}

    def load(self, what: Any, logs_suffice: bool = False) -> Job:
        """`what` is a Job, a Program, a live Paddle program, or a path with an optional `#pick`."""
        job = self._logs_alone(Path(what)) if isinstance(what, (str, os.PathLike)) and logs_suffice else None
        job = job or self._load(what)
        job.batch_size = self.batch_size or job.batch_size
        return job

    @staticmethod
    def _logs_alone(path: Path) -> Job | None:
        from progdiff.readers import log_folders

        if (path / "run.json").is_file() and not folder.has_dumps(path):
            return Job([], str(path), records.read_run(path / "run.json"), is_folder=True)
        if not path.is_dir() or folder.is_job_folder(path) or not (files := log_folders.log_files(path)):
            return None
        return _job_of_launch(str(path), files)

    @staticmethod
    def load_nodes(paths: Sequence[str]) -> Job:
        """A launch, from the log folder of each of its nodes."""
        from progdiff.readers import log_folders

        folders = {Path(path).resolve(): Path(path) for path in paths}
        return _job_of_launch(", ".join(paths), log_folders.log_files_of_nodes(list(folders.values())))

    def _load(self, what: Any) -> Job:
        if isinstance(what, Job):
            return what
        if isinstance(what, Program):
            return Job([what], what.source or what.name)
        if not isinstance(what, (str, os.PathLike)):
            return self._load_live(what)
        path, pick = os.fspath(what), None
        if not os.path.exists(path) and "#" in path:
            path, _, pick = path.rpartition("#")
        job = self._load_folder(Path(path), pick) if os.path.isdir(path) else self._load_file(path, pick)
        job.name = "standard input" if path == "-" else os.fspath(what).rstrip("/") or "/"
        return job

    def _read(self, path: str) -> list[Program]:
        if self.on_file:
            self.on_file(path)
        data = source.read_bytes(path)
        key = (len(data), zlib.crc32(data), zlib.adler32(data))
        if key not in self._seen:
            self._seen[key] = read_programs(data, "standard input" if path == "-" else path, self.partial, self._parser)
        return [replace(program, source=path) for program in self._seen[key]]

    def _load_live(self, live: Any) -> Job:
        if not type(live).__module__.startswith("paddle") or "Program" not in type(live).__name__:
            raise ProgdiffError(f"expected a path, a Job or a Paddle Program, not {type(live).__name__}")
        data = live.desc.serialize_to_string() if hasattr(live, "desc") else str(live).encode()
        (program,) = read_programs(data, "Program")
        program.name = _guess_name(program)
        return Job([program], "Program")

    def _load_file(self, path: str, pick: str | None) -> Job:
        programs, file = self._read(path), folder.describe(Path(path))
        for program in programs:
            program.name = (file.name if len(programs) == 1 else None) or _guess_name(program)
            program.rank = file.rank or 0
        if pick is not None:
            programs = _with_startup(_pick(programs, pick, path), programs)
        job = Job(programs)
        if not job.is_sequence:
            programs.sort(key=lambda program: program.name)
        if "workerlog" in Path(path).name:
            job.request = records.request_in_log(Path(path))
        return job

    def _load_folder(self, path: Path, pick: str | None) -> Job:
        from progdiff.readers import log_folders, logs

        run = records.read_run(path / "run.json") if (path / "run.json").is_file() else None
        files = [] if run or pick else log_folders.log_files(path)
        if files and not folder.has_dumps(path):
            raise NoProgram(f"{path}: holds logs but no program dumps; `progdiff check` says how that launch ended")
        job = self.load_folder(path, run, pick)
        if files:
            job.launch = logs.read_launch(files, len(job.ranks))
            first_dump = min(os.stat(program.source).st_mtime for program in job.programs if program.source)
            last_log = max(file.path.stat().st_mtime for file in files)
            job.launch.is_older_than_dumps = first_dump > last_log + _COPYING_SECONDS
        return job

    def load_folder(self, path: Path, run: RunRecord | None, pick: str | None = None) -> Job:
        job = Job([], run=run, is_folder=pick is None)
        if run is not None and not folder.has_dumps(path):
            raise ProgdiffError(f"{path}: this run wrote no program: {run.get('reason') or 'no reason is recorded'}")
        self._parser.start_job(has_ranks=True)
        for (name, rank), files in sorted(folder.find_dumps(path, pick).items(), key=lambda item: item[0][::-1]):
            programs = self._read(str(files[0].path))
            if len(programs) > 1:
                raise ProgdiffError(f"{files[0].path}: ambiguous: it holds {len(programs)} programs; pick with FILE#1")
            paths = (run or {}).get("parameter_paths", {})
            job.programs.append(replace(programs[0], name=name, rank=rank, parameter_paths=paths))
            for other in files[1:]:
                if other.extension in folder.WITH_CALLSTACKS:
                    job.callstack_files.setdefault((name, rank), str(other.path))
        self._parser.start_job(has_ranks=False)
        if pick is None:
            job.programs += self._other_programs(job, path)
            job.programs.sort(key=lambda program: program.rank)
            job.request = (records.request_in_run(job.run) if job.run else None) or records.request_in_logs(path)
        else:
            job.run = None  # its figures belong to the main programs
        return job

    def _other_programs(self, job: Job, path: Path) -> Iterator[Program]:
        for name in (job.run or {}).get("other_programs", ()):
            for (_, rank), (text, *binary) in folder.find_dumps(path, f"{name}_main_program").items():
                yield replace(self._read(str(text.path))[0], name=name, rank=rank)
                for file in binary[:1]:
                    job.callstack_files[name, rank] = str(file.path)


def _guess_name(program: Program) -> str:
    label = re.search(r"(main|start(?:up)?)[ _]?prog", program.label, re.IGNORECASE)
    if label:
        return "main" if label[1].lower() == "main" else "startup"
    block = program.blocks[0]
    written: set[str] = set()
    for op in block.ops:
        if op.kind in (Kind.DECLARE, Kind.FEED, Kind.GRADIENT) or not written.issuperset(op.input_names):
            return "main"
        written.update(op.output_names)
    fills_state = any(block.vars[name].persistable for name in written & block.vars.keys())
    return "startup" if fills_state and any(op.kind in _INITIALISERS for op in block.ops) else "main"


def _pick(programs: list[Program], pick: str, path: str) -> Program:
    if pick.isdecimal():
        found = programs[int(pick) - 1 : int(pick)] if int(pick) else []
    else:
        found = [program for program in programs if pick == program.name or pick in program.label]
    if len(found) != 1:
        raise ProgdiffError(f"{path}: '#{pick}' matches {len(found)} programs; it holds {list_programs(programs)}")
    return found[0]


def _with_startup(picked: Program, programs: list[Program]) -> list[Program]:
    """The last one before it in the log, or else the first after it."""
    at = programs.index(picked)
    nearest = (*reversed(programs[:at]), *programs[at:]) if picked.name == "main" else ()
    return [picked, *[found for found in nearest if found.name == "startup" and found.dialect == picked.dialect][:1]]


def list_programs(programs: list[Program]) -> str:
    listed = [f"#{at} ({program.label or program.name})" for at, program in enumerate(programs[:8], 1)]
    return ", ".join(listed) + (f" and {len(programs) - 8} more" if len(programs) > 8 else "")


def require_single(job: Job) -> Job:
    if job.is_sequence:
        raise ProgdiffError(f"{job.name}: holds {list_programs(job.programs)}; pick one, as in {job.name}#1")
    return job


def attach_callstacks(job: Job, program: Program) -> None:
    """Give a text dump's ops the call stacks from the binary dump beside it, if that is the same program."""
    path = job.callstack_files.pop((program.name, program.rank), None)
    if path is None:
        return
    try:
        others = list(read_programs(source.read_bytes(path), path)[0].live_ops())
    except ProgdiffError:
        return  # source lines are an extra, and the text dump stands without them
    ops = list(program.live_ops())
    if [op.type for op in ops] == [op.type for op in others]:
        for op, other in zip(ops, others):
            op.callstack = other.callstack
