"""The errors that a launch's logs are known to end in. A new one is a row of the table.

The patterns follow the strings in Paddle's source, and in NCCL's and CUDA's libraries.
"""

import re
from typing import NamedTuple


class Form(NamedTuple):
    pattern: str
    #: It is filled in with the pattern's named groups.
    cause: str
    advice: str
    #: Whether the line stands by itself, outside any exception, where a rank ends or hangs.
    is_last_line: bool = False
    #: Whether it may only be the result of another rank's failure.
    may_follow: bool = False


_NCCL_DEBUG = "Launch again with NCCL_DEBUG=INFO, which prints the failing call."
#: The first that fits counts, so a cause comes before its echoes.
FORMS = (
    Form(
        r"Out of memory error on GPU (?P<gpu>\d+)\. Cannot allocate (?P<asked>[\d.]+ ?\w+) memory on GPU \d+,"
        r"[^\n]*?available memory is only (?P<free>[\d.]+ ?\w+)",
        "GPU {gpu} is out of memory: {asked} were asked for, and {free} were free",
        "Lower the batch size, or use recompute, sharding or AMP. `nvidia-smi` shows other processes on that GPU.",
    ),
    Form(
        r"CUDA error\(2\)|cudaErrorMemoryAllocation|[Cc]uda failure (?:2 )?'out of memory'|CUBLAS_STATUS_ALLOC_FAILED",
        "the GPU is out of memory",
        "`nvidia-smi` shows other processes on it. If there are none, lower the batch size.",
    ),
    Form(
        r"Error: (?P<file>\S+:\d+) Assertion `(?P<test>[^`\n]*)` failed\.? ?(?P<text>[^\n]{0,200})",
        "a kernel's assertion `{test}` failed at {file}. {text}",
        "An id or a label is probably out of range; CUDA's error 719 only follows. Check the data.",
        is_last_line=True,
    ),
    Form(
        r"(?P<file>\S+:\d+): [^\n]*block: \[[^\n]*Assertion `(?P<test>[^`\n]*)` failed",
        "a kernel's assertion `{test}` failed at {file}",
        "An index is probably out of range. CUDA_LAUNCH_BLOCKING=1 makes the traceback show the op.",
        is_last_line=True,
    ),
    Form(
        r"CUDA error\((?P<code>700|710|719)\), (?P<text>[^.\n]*)",
        "a kernel failed with CUDA error {code}, {text}",
        "The traceback shows a later op. CUDA_LAUNCH_BLOCKING=1 makes it show the one that failed.",
    ),
    Form(
        r"CUDA error\(209\)|no kernel image is available",
        "this build of Paddle has no kernels for this GPU",
        "Install a wheel for the GPU's compute capability; `progdiff doctor` tries it.",
    ),
    Form(
        r"Invalid CUDAPlace\((?P<gpu>-?\d+)\), must inside \[0, (?P<count>\d+)\)",
        "it asked for GPU {gpu} on a machine that has {count}",
        "Launch no more ranks than there are GPUs, and check --gpus and CUDA_VISIBLE_DEVICES.",
        is_last_line=True,
    ),
    Form(
        r"Cannot use GPU because (?P<why>there is no GPU detected)",
        "it cannot use a GPU, because {why}",
        "`progdiff doctor` says what is missing.",
        is_last_line=True,
    ),
    Form(
        r"Duplicate GPU detected : rank (?P<one>\d+) and rank (?P<other>\d+)",
        "ranks {one} and {other} use the same GPU, which NCCL refuses",
        "Let each rank take the GPU that the launcher gives it: `paddle.set_device('gpu')`.",
        is_last_line=True,
    ),
    Form(
        r"insufficient shared memory|killed by signal: Bus error|(?:/dev/shm|shared memory|shm)[^\n]*No space left"
        r"|Error while (?:creating|attaching to) shared memory segment",
        "shared memory is full",
        "Give the container more (`--shm-size`), or pass the DataLoader `use_shared_memory=False` or fewer workers.",
    ),
    Form(
        r"DataLoader \d+ workers exit unexpectedly|DataLoader process \(pid\W*\d+\) exited (?:unexpectedly|is killed "
        r"by signal: (?!Terminated|Interrupt))",
        "a DataLoader worker exited unexpectedly",
        "It was probably killed when memory ran out; see `dmesg`. With `num_workers=0`, its own error shows.",
    ),
    Form(
        r"Find timeout (?:init but not start|start but not finish) task[^\n]*?group_ranks:(?P<members>[\d,]*\d)"
        r"[^\n]*?(?:comm_count|seq):(?P<number>\d+),op:(?P<op>\w+)",
        "{op} number {number} among ranks {members} timed out",
        "Look for a collective that only some ranks reach, or for unequal numbers of batches.",
        is_last_line=True,
        may_follow=True,
    ),
    Form(
        r"Retry to connect to (?P<address>\S+) while the server is not yet listening",
        "the store at {address} was never reached",
        "Check that rank 0 has started, that --master is its address, and that no proxy is in between.",
        is_last_line=True,
        may_follow=True,
    ),
    Form(
        r"not ready endpoints: ?(?P<addresses>\[[^\n]{0,200})",
        "the ranks at {addresses} were never reached",
        "Check that they have started, and that no proxy or firewall is in between.",
        is_last_line=True,
        may_follow=True,
    ),
    Form(
        r"only 0-dimensional arrays can be converted to Python scalars",
        "Paddle turned a tensor of one element into a number, which numpy 2.4 and later refuse",
        "Install an older one: pip install 'numpy<2.4'.",
    ),
    Form(
        r"Address already in use|Bind network on \S+ failed",
        "its port is in use",
        "End what is left of an earlier launch, or give --master another port.",
    ),
    Form(
        r"Failed, NCCL error \S+ '(?P<text>[^'\n]*)'",
        "NCCL failed with '{text}'",
        _NCCL_DEBUG,
        is_last_line=True,
    ),
    Form(r"NCCL error\((?P<code>[145])\), (?P<text>[^.\n(]*)", "NCCL failed with error {code}, '{text}'", _NCCL_DEBUG),
    Form(
        r"(?s)C\+\+ Traceback.*?\d+ +(?:void )?(?P<kernel>[\w:]*Kernel)\b.*?FatalError: `(?P<signal>Segmentation fault"
        r"|Erroneous arithmetic operation|Access to an undefined portion of a memory object|Illegal instruction)`",
        "{signal} in {kernel}",
        "Check the shapes and indices that this op is given; an empty batch is a usual cause.",
    ),
)
_COMPILED = [(re.compile(form.pattern), form) for form in FORMS]
_DECIMALS = re.compile(r"(?<=\d)(?:\.0+|(\.\d*[1-9])0*)(?=[KMG]?B\b)")


def explain(text: str) -> tuple[Form, str, dict[str, str]] | None:
    """The form that some lines of a log have, with its cause in words and its named groups."""
    for pattern, form in _COMPILED:
        if found := pattern.search(text):
            cause = _DECIMALS.sub(r"\1 ", form.cause.format(**found.groupdict())).strip()
            return form, cause, found.groupdict()
    return None
