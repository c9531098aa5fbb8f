"""Lets Fleet rewrite a program, and dumps what it made."""

from collections.abc import Callable
from typing import Any

import paddle

from progdiff.runner.worker.rank import Rank
from progdiff.runner.worker.static import selection


def own_programs(main: Any, startup: Any) -> tuple[Any, Any]:
    """This rank's programs. A pipeline leaves them inside the whole model's."""
    section = (main._pipeline_opt or {}).get("section_program", main)
    return section, (startup._pipeline_opt or {}).get("startup_program", startup)


def dump(rank: Rank, main: Any, startup: Any) -> None:
    for name, program in zip(("main", "startup"), own_programs(main, startup)):
        rank.write(f"{name}_program.txt", str(program))
        rank.write(f"{name}_program.pb", program.desc.serialize_to_string())


def observe_minimize(
    rank: Rank, minimize: Callable[[], Any], loss: Any, optimizer: Any, strategy: Any, requested: list[str]
) -> Any:
    """Call Fleet's `minimize`, and record the program before it and what it selected."""
    main = loss.block.program
    if rank.number == 0:
        rank.write("original_main_program.txt", str(main))
        rank.write("test_main_program.txt", str(main.clone(for_test=True)))
    try:
        result = minimize()
    except Exception:
        rank.write("main_program.txt", str(main))
        rank.write("startup_program.txt", str(paddle.static.default_startup_program()))
        raise
    finally:
        rank.facts["meta_optimizers"] = selection.applied_meta_optimizers()
    # Asking Fleet builds optimizers, which must not use up the script's generated names.
    with paddle.utils.unique_name.guard():
        rank.facts["not_selected"] = selection.explain(requested, loss, optimizer, strategy)
    return result
