"""A job: the programs of one or more ranks, and what is known about how they were made."""

from dataclasses import dataclass, field
from typing import Any

from progdiff.ir.launch import Launch
from progdiff.ir.program import Program
from progdiff.ir.run import RunRecord

#: The trace of a model that each rank trains for itself, beside the distributed one.
REFERENCE = "reference"


@dataclass
class Request:
    """The strategies that somebody asked for, with any settings, and where that is written."""

    strategies: dict[str, dict[str, Any]]
    origin: str


@dataclass(eq=False)
class Job:
    """`programs` is ordered by rank, main first. A single dump is a job of one program."""

    programs: list[Program]
    name: str = ""
    #: The contents of run.json, if the folder has one.
    run: RunRecord | None = None
    request: Request | None = None
    is_folder: bool = False
    #: Other dumps of the same programs that hold call stacks, by (name, rank).
    callstack_files: dict[tuple[str, int], str] = field(default_factory=dict, repr=False)
    #: What the launcher's logs say, if they lie beside the dumps or are all that there is.
    launch: Launch | None = None
    #: What open batch dimensions are taken to be.
    batch_size: int | None = None

    @property
    def ranks(self) -> list[int]:
        return sorted({program.rank for program in self.programs})

    @property
    def is_sequence(self) -> bool:
        """Whether it holds several programs for one place in a job, as a log with one per pass does."""
        return len({(program.name, program.rank) for program in self.programs}) < len(self.programs)

    @property
    def other_names(self) -> list[str]:
        """The programs that a script ran besides main and startup, such as its evaluation."""
        return list(dict.fromkeys(found.name for found in self.programs if found.name not in ("main", "startup")))

    def program(self, name: str, rank: int) -> Program | None:
        return next((found for found in self.programs if found.name == name and found.rank == rank), None)

    def named(self, name: str) -> dict[int, Program]:
        return {program.rank: program for program in self.programs if program.name == name}

    def distinct_mains(self, from_rank: int = 0) -> list[Program]:
        """Of main programs with the same content, the lowest rank's."""
        mains = [main for rank, main in self.named("main").items() if rank >= from_rank]
        return list({id(main.cache): main for main in reversed(mains)}.values())[::-1]
