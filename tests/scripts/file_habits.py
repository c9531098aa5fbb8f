"""Changes files in every way that scripts do, checks that it sees its own changes, and then trains a little.

Its first argument is a folder outside the working one. It works in static and in eager mode.
"""

import multiprocessing
import os
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import paddle
import paddle.distributed as dist
from paddle.distributed import fleet

elsewhere, traits = Path(sys.argv[1]), sys.argv[2:]
rank = dist.get_rank()
is_first_start = Path("output/model.pdparams").read_text() == "trained" if rank == 0 else True
assert is_first_start, "this start sees what another one wrote"


def change_files():
    Path("output/model.pdparams").write_text("random")
    with open("train.log", "a") as log:
        log.write("more\n")
    assert Path("train.log").read_text() == "log\nmore\n"
    (elsewhere / "absolute.txt").write_text("changed")
    Path("link/behind_link.txt").write_text("changed")
    Path("file_link").write_text("through the link")
    assert (elsewhere / "linked.txt").read_text() == "through the link"
    os.link("hard.txt", "hard2.txt")
    Path("hard2.txt").write_text("changed")
    assert Path("hard.txt").read_text() == "changed"
    os.truncate("cut.txt", 1)
    os.chmod("mode.txt", 0o600)
    os.utime("mode.txt", (1, 1))
    np.memmap("mapped.bin", "uint8", "r+")[0] = 7
    with sqlite3.connect("runs.db") as database:
        database.execute("create table later (a)")

    os.rename("output/step_1", "output/old")
    assert sorted(os.listdir("output")) == ["model.pdparams", "old", "step_2", "step_3"]
    assert Path("output/old/weights").read_text() == "1"
    shutil.rmtree("output/step_2")
    assert os.system("rm -rf output/step_3 && mkdir output/step_3 && echo shell > output/step_3/by_shell") == 0
    assert [path.name for path in Path("output").glob("step_*/*")] == ["by_shell"]
    assert subprocess.check_output(["cat", "output/model.pdparams"]) == b"random"
    with tempfile.NamedTemporaryFile("w", delete=False) as partial:
        partial.write("atomic")
    os.replace(partial.name, "atomic.txt")
    shutil.rmtree("runs", ignore_errors=True)  # TensorBoard's folder, and progdiff's

    start = os.getcwd()
    os.makedirs("new/deeper")
    os.chdir("new/deeper")
    assert os.getcwd() == f"{start}/new/deeper" and Path("../../atomic.txt").read_text() == "atomic"
    os.chdir(start)
    with multiprocessing.Manager() as manager:  # it listens on a socket in a temporary folder
        assert manager.list([1])[0] == 1


if rank == 0:
    change_files()
if "static" in traits:
    paddle.enable_static()
    fleet.init(is_collective=True)
    loss = paddle.nn.Linear(4, 1)(paddle.nn.Linear(4, 4)(paddle.static.data("x", [2, 4])).tanh()).mean()
    fleet.distributed_optimizer(paddle.optimizer.SGD(0.1), fleet.DistributedStrategy()).minimize(loss)
    executor = paddle.static.Executor(paddle.CPUPlace())
    executor.run(paddle.static.default_startup_program())
    if rank == 0:  # this writes from C++
        paddle.static.save_vars(executor, "output", vars=loss.block.all_parameters(), filename="model.pdparams")
    for step in range(12):
        executor.run(feed={"x": np.full((2, 4), rank + step, "float32")})
else:
    dist.init_parallel_env()
    dist.barrier()
    assert Path("atomic.txt").read_text() == "atomic", "a rank does not see what its peer wrote"
    model = paddle.DataParallel(paddle.nn.Linear(4, 1))
    optimizer = paddle.optimizer.SGD(0.1, parameters=model.parameters())
    for step in range(12):
        model(paddle.full([2, 4], rank + step / 10)).mean().backward()
        optimizer.step()
        optimizer.clear_grad()
        if "lingers" in traits and step == 3:
            subprocess.Popen(["sleep", "1000"], start_new_session=True)
            time.sleep(1000)
