"""Puts the hollow kernels and groups in place, beside the other stand-ins."""

from typing import Any, NoReturn

import paddle

from progdiff.worker.failures import CannotRun
from progdiff.worker.hollow import groups, native
from progdiff.worker.hollow.fused import FusedKernels
from progdiff.worker.ops import tensors
from progdiff.worker.ops.dispatch import Dispatch
from progdiff.worker.patches import wrap
from progdiff.worker.rank import Rank
from progdiff.worker.workarounds import workaround


def _refuse_programs(*arguments: Any, **options: Any) -> NoReturn:
    raise CannotRun("--shapes-only is for eager scripts", "A static program is built at any size without it")


def _refuse_meshes(*arguments: Any, **options: Any) -> NoReturn:
    raise CannotRun(
        "--shapes-only cannot run semi-automatic scripts, whose ranks meet inside Paddle's C++", "Leave it out"
    )


def _set_unless_hollow(set_value: Any, tensor: Any, value: Any) -> None:
    """Paddle copies through numpy, which would touch every page. Sharding fills its buffers so."""
    is_alike = isinstance(value, tensors.Tensor) and (value.shape, value.dtype) == (tensor.shape, tensor.dtype)
    if not (is_alike and tensors.has_values(tensor) and tensors.is_hollow(tensor)):
        set_value(tensor, value)


@workaround
def step_on_shapes_alone(own: Rank, dispatch: Dispatch) -> None:
    """Kernels on large tensors only allocate their results, and ranks do not meet."""
    native.make_kernels_hollow(own.task.hollow_kernels or "")
    FusedKernels(dispatch)
    wrap(tensors.Tensor, "set_value", _set_unless_hollow)
    wrap(paddle.static.Executor, "run", _refuse_programs)
    wrap(paddle.distributed.ProcessMesh, "__init__", _refuse_meshes)
    own.on_finish = lambda: own.report("calls", calls=groups.CALLS)
