"""What watching adds to a step of bert-tiny, on two CPU ranks."""

import gc
import json
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

STEPS = 200


def train(times_file):
    """The script. Every second step goes round the probes, straight to the stand-ins."""
    import numpy as np
    import paddle
    from paddle.distributed import fleet

    from progdiff.worker.models import load_model
    from progdiff.worker.models.context import ModelContext
    from progdiff.worker.static.programs import ScriptProgram
    from progdiff.worker.static.rewriting import plain_run

    paddle.enable_static()
    fleet.init(is_collective=True)
    model = load_model("bert-tiny")(ModelContext(8))
    fleet.distributed_optimizer(paddle.optimizer.Adam(1e-4)).minimize(model.loss)
    executor = paddle.static.Executor(paddle.CPUPlace())
    executor.run(paddle.static.default_startup_program())
    times = {"unwatched": [], "with checksums": []}
    for step in range(STEPS):
        feed = model.batch(np.random.default_rng([step, fleet.worker_index()]), 8)
        started = time.perf_counter()
        executor.run(feed=feed, fetch_list=[model.loss])
        times["with checksums"].append(time.perf_counter() - started)
        if step == 0:
            (main,) = (found for found in gc.get_objects() if type(found) is ScriptProgram and found.is_training)
        started = time.perf_counter()
        plain_run(executor, main.on_cpu.sections[0].program, feed, [model.loss.name])
        times["unwatched"].append(time.perf_counter() - started)
    if fleet.is_first_worker():
        Path(times_file).write_text(json.dumps(times))


def measure():
    from tests.benchmarks.common import report
    from tests.support.commands import progdiff, record_of

    with tempfile.TemporaryDirectory() as folder:
        times_file = Path(folder) / "times.json"
        flags = (
            "--in-place",
            "--steps",
            STEPS + 1,
            "--device",
            "cpu",
            "--no-profile",
            "--no-equivalence",
            "--out",
            folder,
        )
        progdiff("run", *flags, "--", __file__, times_file)
        times = {name: median(seconds[1:]) for name, seconds in json.loads(times_file.read_text()).items()}
        watched = median(record_of(Path(folder) / "as-written")["ranks"][0]["step_seconds"][1:])
    print(f"the step time that is reported is {watched / times['unwatched']:.3f} times an unwatched step")
    whole, ratio = times["with checksums"], times["with checksums"] / times["unwatched"]
    told = f"with its checksums and recording, a step takes {whole * 1e3:.1f} ms, {ratio:.3f} times an unwatched one"
    report([(f"{told} (at most 1.1)", ratio <= 1.1)])


if __name__ == "__main__":
    train(sys.argv[1]) if sys.argv[1:] else measure()
