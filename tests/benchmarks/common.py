"""Timing whole processes, and the large dumps that the benchmarks share."""

import compileall
import lzma
import os
import subprocess
import sys
import time
from statistics import median

from tests.support.paths import CORPUS, ROOT


def unpack(model, variant, file_name, target):
    packed = CORPUS / "built" / "2.6.2" / model / variant / f"{file_name}.xz"
    if not packed.exists():
        sys.exit(f"this benchmark needs {packed}; set PROGDIFF_CORPUS")
    path = target / f"{model}_{variant}_{file_name}"
    path.write_bytes(lzma.decompress(packed.read_bytes()))
    return path


def text_pair(model, target):
    return [unpack(model, variant, "main_program.txt.0", target) for variant in ("gm", "gm_recompute")]


def time_once(command):
    """Seconds and peak megabytes."""
    started = time.perf_counter()
    process = subprocess.Popen([str(part) for part in command], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode not in (0, 1):
        sys.exit(f"{command} failed")
    return time.perf_counter() - started, usage.ru_maxrss * 1024 / 1e6


def time_in_turns(commands, rounds):
    """Median seconds and peak megabytes for each command. Taking turns spreads any noise over all of them."""
    compileall.compile_dir(ROOT / "inspector", quiet=1)  # as pip does when it installs
    runs = [[time_once(command) for command in commands] for _ in range(rounds)]
    return [(median(seconds for seconds, _ in column), max(peak for _, peak in column)) for column in zip(*runs)]


def report(goals):
    """Print each (description, is met), and exit 1 unless all are."""
    for text, is_met in goals:
        print(f"{'met   ' if is_met else 'MISSED'} {text}")
    sys.exit(not all(is_met for _, is_met in goals))
