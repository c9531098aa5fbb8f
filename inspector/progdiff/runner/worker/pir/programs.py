"""Dumps the programs that `paddle.distributed.to_static` made for this rank."""

from typing import Any

from progdiff.runner.worker.rank import Rank


def dump(rank: Rank, engine: Any) -> None:
    rank.write("main_program.txt", str(engine._pir_dense_main_progs["train"]))
    rank.write("startup_program.txt", str(engine._startup_progs["train"]))
    rank.write("dist_main_program.txt", str(engine._pir_dist_main_progs["train"]))
    # A pipeline's schedule is only in its plan.
    for job_type in engine._job_plan.job_types() if engine._job_plan is not None else ():
        rank.write(f"job_{job_type}.txt", str(engine._job_plan.ir_program(job_type)))
