"""A model of 7B parameters on 64 ranks, from shapes alone. Another script with the same flags may be given."""

import contextlib
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from tests.benchmarks.common import report
from tests.support.commands import PROGDIFF, progdiff, record_of
from tests.support.paths import ROOT, SUITES
from tests.support.terminal import Terminal

FLAGS = """
    --output_dir out --do_train --max_steps 20 --per_device_train_batch_size 1 --report_to none --save_strategy no
    --hidden 4096 --layers 40 --seq 2048 --bf16 true --fp16_opt_level O2 --gradient_accumulation_steps 2
    --tensor_parallel_degree 2 --pipeline_parallel_degree 4 --sharding stage1 --sharding_parallel_degree 8
"""
#: Runs the script that it is given, with one more all-reduce on rank 37 alone.
PLANT = """
import runpy, sys, paddle, paddle.distributed as dist
from paddlenlp.transformers.llama.modeling import LlamaMLP
forward = LlamaMLP.forward
def with_all_reduce(layer, given):
    if dist.get_rank() == 37:
        dist.all_reduce(paddle.ones([3]), group=dist.fleet.get_hybrid_communicate_group().get_model_parallel_group())
    return forward(layer, given)
LlamaMLP.forward = with_all_reduce
sys.argv.pop(0)
runpy.run_path(sys.argv[0], run_name="__main__")
"""
ROWS_OF_A_SCREEN = 48


def memory_of_tree(process):
    """Ranks are forked, so the pages that they share are counted once."""
    total = 0
    with contextlib.suppress(psutil.NoSuchProcess):
        for member in [process, *process.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                total += member.memory_full_info().pss
    return total


def capture(out, *script):
    """Seconds, and the most gigabytes of all its processes together."""
    command = [*PROGDIFF, "capture", "--shapes-only", "--python", SUITES, "--ranks", "64", "--out", out, "--"]
    started, peak = time.perf_counter(), 0
    process = psutil.Popen([*command, *script, *FLAGS.split()], cwd=out.parent, stdout=subprocess.DEVNULL)
    while process.poll() is None:
        peak = max(peak, memory_of_tree(process))
        with contextlib.suppress(psutil.TimeoutExpired):
            process.wait(3)
    return time.perf_counter() - started, peak / 1e9


def main(script, folder):
    sound, faulty = folder / "sound", folder / "faulty"
    seconds, gigabytes = capture(sound, script)
    record = record_of(sound)
    verified, parameters = record["coverage"]["verified"], record["coverage"]["parameters"]
    (folder / "plant.py").write_text(PLANT)
    capture(faulty, "plant.py", script, "--recompute", "true")
    reason = record_of(faulty)["reason"] or ""
    with Terminal([sound]) as terminal:
        opened = terminal.wait_for("Strategies")
    rows = len(progdiff("diff", sound, faulty).stdout.splitlines())
    report(
        [
            (f"captured and checked in {seconds:.0f} s (at most 300)", seconds <= 300),
            (f"in {gigabytes:.1f} GB (at most 8)", gigabytes <= 8),
            (f"{record['verdict']}, with {verified} of {parameters} verified", record["verdict"] == "ok"),
            (f"the planted all-reduce: {reason}", "rank 37 waits in all_reduce (sum) of 3 float32" in reason),
            (f"the TUI opens in {opened:.1f} s (at most 5)", opened <= 5),
            (f"the diff has {rows} lines (at most {ROWS_OF_A_SCREEN})", 0 < rows <= ROWS_OF_A_SCREEN),
        ]
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1]).resolve() if sys.argv[1:] else ROOT / "tests" / "suites" / "pretrain.py", Path(scratch))
