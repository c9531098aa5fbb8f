"""Large checkpoints against `cmp`, and long logs, as whole processes. It needs 9 GB of disk."""

import json
import pickle
import shutil
import tempfile
from pathlib import Path

import numpy as np

from tests.benchmarks.common import report, time_in_turns
from tests.support.commands import PROGDIFF
from tests.support.left_behind import md5_log, precision_log, trainer_log

TENSORS, SHAPE = 64, (4096, 4096)


def write_safetensors(path, values):
    size = values.nbytes
    entries = {
        f"w{at}": {"dtype": "F32", "shape": SHAPE, "data_offsets": [at * size, (at + 1) * size]}
        for at in range(TENSORS)
    }
    header = json.dumps(entries).encode()
    with path.open("wb") as file:
        file.writelines([len(header).to_bytes(8, "little"), header, *[values.data] * TENSORS])


def write_pickle(path, values):
    with path.open("wb") as file:
        pickler = pickle.Pickler(file, 4)
        pickler.fast = True  # or it would hold every tensor's bytes
        pickler.dump({f"w{at}": values[:] for at in range(TENSORS)})


def checkpoints(folder):
    values = np.random.default_rng(0).random(SHAPE, "float32")
    for suffix, write in ((".pdparams", write_pickle), (".safetensors", write_safetensors)):
        pair = [folder / f"{side}{suffix}" for side in "ab"]
        write(pair[0], values)
        shutil.copy(*pair)
        (plain, _), (ours, peak) = time_in_turns([["cmp", *pair], [*PROGDIFF, *pair]], 3)
        told = f"two {suffix} of 4 GiB: {ours:.1f} s, {ours / plain:.2f} times cmp's (at most 2)"
        yield f"{told}, and {peak:.0f} MB (under 500)", ours <= 2 * plain and peak < 500
        write(pair[1], values * 1.001)
        ((ours, peak),) = time_in_turns([[*PROGDIFF, *pair]], 1)
        yield f"the same with every value changed: {ours:.1f} s, and {peak:.0f} MB", peak < 500
        for path in pair:
            path.unlink()


def logs(folder):
    """They part in their last lines."""
    ops = ("matmul", "add", "gelu", "layer_norm")
    writers = {
        "Trainer": trainer_log,
        "md5": lambda values: md5_log((ops[at % 4], value) for at, value in enumerate(values)),
        "precision": lambda values: precision_log((ops[at % 4], value) for at, value in enumerate(values)),
    }
    for name, write in writers.items():
        pairs = []
        for lines in (100_000, 1_000_000):
            values = np.random.default_rng(0).random(lines).round(8).tolist()
            pairs.append([folder / f"{side}{lines}.log" for side in "ab"])
            pairs[-1][0].write_text(write(values))
            pairs[-1][1].write_text(write([*values[:-2], 2.0, 2.0]))
        (short, _), (long, peak) = time_in_turns([[*PROGDIFF, *pair] for pair in pairs], 2)
        told = f"two {name} logs of a million lines: {long:.1f} s (under 10) and {peak:.0f} MB"
        yield f"{told}, {long / short:.1f} times a tenth (at most 12)", long < 10 and long <= 12 * short


def main():
    with tempfile.TemporaryDirectory() as folder:
        report([*checkpoints(Path(folder)), *logs(Path(folder))])


if __name__ == "__main__":
    main()
