"""A job as the rules see it: its ranks, what the analysis leaves of them, and what a run has added."""

from functools import cached_property

from progdiff.analysis.interpret import interpret
from progdiff.analysis.ranks import RankGroup, Ranks
from progdiff.analysis.state import State
from progdiff.ir.gradients import gradients_of
from progdiff.ir.job import REFERENCE, Job, Request
from progdiff.ir.program import Op, Program


class Context(Ranks):
    def __init__(self, job: Job, request: Request | None, whole: Job | None = None) -> None:
        """`whole` is the job as it was, if another of its programs stands in main's place."""
        super().__init__(job, request)
        self._whole = whole or job

    @cached_property
    def updated_by_other_programs(self) -> set[str]:
        """A GAN's generator step gives the discriminator a gradient too, and leaves its update to another step."""
        own = {id(main.cache) for main in self.mains.values()}
        others = (program for program in self._whole.programs if program.name not in ("startup", REFERENCE))
        return {name for program in others if id(program.cache) not in own for name in gradients_of(program).updated}

    @cached_property
    def kept_in_step(self) -> set[str]:
        """The parameters that a run saw averaged, or saw move and stay equal on different batches."""
        run = self.job.run or {}
        measured, losses = run.get("measured", {}), {tuple(rank.get("loss") or ()) for rank in run.get("ranks", ())}
        equal = measured.get("equal_throughout", ()) if len(losses - {()}) > 1 else ()
        return {*equal, *measured.get("averaged", ())}

    @cached_property
    def states(self) -> dict[RankGroup, State]:
        return interpret(self)

    def placements(self, program: Program, op: Op) -> dict[str, str]:
        group = self.group_of.get(program.rank)
        return self.states[group].placements(op) if group and op in group.flow.position else {}
