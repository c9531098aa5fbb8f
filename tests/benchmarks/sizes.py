"""What watching costs as a model gets more tensors, more parameters and more steps."""

import json
import os
import re
import resource
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path


def train(layers, width, steps):
    """The script. It writes its time and its peak memory."""
    import paddle

    paddle.set_device("cpu")
    net = paddle.nn.Sequential(*(paddle.nn.Linear(width, width) for _ in range(layers)))
    optimizer = paddle.optimizer.Adam(1e-5, parameters=net.parameters())
    started = time.perf_counter()
    for _ in range(steps):
        net(paddle.randn([4, width])).square().mean().backward()
        optimizer.step()
        optimizer.clear_grad()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    Path("figures.json").write_text(json.dumps([time.perf_counter() - started, peak]))


def figures(*sizes):
    """Seconds and MiB, plain and watched."""
    from tests.support.commands import progdiff
    from tests.support.paths import PADDLE_3

    script = [__file__, *map(str, sizes)]
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([PADDLE_3 / "bin" / "python", *script], cwd=folder, capture_output=True, check=True)
        flags = ("--python", PADDLE_3, "--ranks", 1, "--steps", sizes[2], "--no-equivalence")
        progdiff("run", *flags, "--", *script, cwd=folder)
        paths = (Path(folder, place, "figures.json") for place in ("", "runs/as-written/files"))
        return [json.loads(path.read_text()) for path in paths]


def trainer_step(sizes):
    """The fastest, plain and watched, without the steps that are traced or summarised. Noise only adds time."""
    from tests.support.commands import progdiff
    from tests.support.paths import ROOT, SUITES

    flags = "--output_dir out --do_train --max_steps 60 --report_to none --save_strategy no --device cpu"
    script = [ROOT / "tests" / "suites" / "pretrain.py", *flags.split(), *sizes.split()]
    with tempfile.TemporaryDirectory() as folder:
        alone = os.environ | {"OMP_NUM_THREADS": "1"}
        plain = subprocess.run(
            [SUITES / "bin" / "python", *script], cwd=folder, capture_output=True, text=True, env=alone
        )
        progdiff("run", "--python", SUITES, "--ranks", 1, "--steps", 60, "--no-equivalence", "--", *script, cwd=folder)
        logs = plain.stdout, Path(folder, "runs/as-written/workerlog.0").read_text()
    ends = ([float(end) for end in re.findall(r"step ended at ([\d.]+)", log)][10:] for log in logs)
    return [min(later - earlier for earlier, later in pairwise(own)) for own in ends]


def measure():
    from tests.benchmarks.common import report

    few, many = (watched[0] - plain[0] for plain, watched in (figures(layers, 16, 12) for layers in (100, 1000)))
    plain, watched = (peak for _, peak in figures(24, 2048, 4))
    short, long = (figures(20, 16, steps)[1][1] for steps in (120, 1200))
    goals = []
    for sizes in ("--hidden 32 --seq 12", "--hidden 256 --seq 64"):
        bare, followed = map(min, zip(*(trainer_step(sizes) for _ in range(3))))
        told = f"a Trainer's step with {sizes}: {followed * 1e3:.1f} ms, {followed / bare:.2f} times (at most 1.25)"
        goals.append((told, followed <= 1.25 * bare))
    report(
        [
            *goals,
            (f"2,000 tensors add {many:.1f} s, {many / few:.1f} times 200 (at most 11)", many <= 11 * few),
            (f"100M parameters: {watched:.0f} MiB, {watched / plain:.2f} times (at most 1.3)", watched <= 1.3 * plain),
            (f"1,200 steps: {long / short:.2f} times the memory of 120 (at most 1.1)", long <= 1.1 * short),
        ]
    )


if __name__ == "__main__":
    train(*map(int, sys.argv[1:])) if sys.argv[1:] else measure()
