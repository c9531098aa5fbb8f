"""The memory and the disk that a run with its comparison takes, beside the plain script's."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

LAYERS, WIDTH = 8, 2048


def train():
    import paddle

    paddle.distributed.init_parallel_env()
    paddle.seed(paddle.distributed.get_rank())
    net = paddle.nn.Sequential(*(paddle.nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))
    model, optimizer = paddle.DataParallel(net), paddle.optimizer.Adam(1e-4, parameters=net.parameters())
    for _ in range(12):
        model(paddle.randn([2, WIDTH])).square().mean().backward()
        optimizer.step()
        optimizer.clear_grad()


def peaks(commands, folder):
    """The highest peak of any one process, and of the folder's size. Each command comes with its variables."""
    started = [
        psutil.Popen(words, cwd=folder, env=os.environ | own, stdout=subprocess.DEVNULL) for words, own in commands
    ]
    memory = disk = 0
    while any(process.poll() is None for process in started):
        with contextlib.suppress(OSError, psutil.Error, IndexError):
            disk = max(disk, sum(path.stat().st_size for path in Path(folder).rglob("*")))
            for process in (own for top in started for own in (top, *top.children(recursive=True))):
                memory = max(
                    memory, 1024 * int(Path(f"/proc/{process.pid}/status").read_text().split("VmHWM:")[1].split()[0])
                )
        time.sleep(0.05)
    return memory, disk


def measure():
    from tests.benchmarks.common import report
    from tests.support.commands import PROGDIFF, gloo_variables, record_of
    from tests.support.paths import PADDLE_3

    with tempfile.TemporaryDirectory() as folder:
        plain, _ = peaks([([PADDLE_3 / "bin" / "python", __file__, "train"], own) for own in gloo_variables()], folder)
        watched, disk = peaks([([*PROGDIFF, "run", "--python", PADDLE_3, "--", __file__, "train"], {})], folder)
        is_equal = record_of(Path(folder, "runs", "as-written"))["equivalence"]["equal"]
    state = 3 * 4 * LAYERS * WIDTH**2
    report(
        [
            ("the job equals one card", is_equal),
            (
                f"a process peaks at {watched >> 20} MiB, {watched / plain:.2f} times (at most 1.3)",
                watched <= 1.3 * plain,
            ),
            (f"{disk >> 20} MiB on disk, {disk / state:.1f} times the state (at most 4)", disk <= 4 * state),
        ]
    )


if __name__ == "__main__":
    train() if sys.argv[1:] else measure()
