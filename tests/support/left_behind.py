"""Small logs and checkpoints, in the forms that real jobs leave."""

import hashlib
import pickle

import numpy as np


def trainer_log(losses, first=1, every=1, rate=0.01):
    head = f"\x1b[35m[2026-01-01 12:00:00,000] [   DEBUG]\x1b[0m - learning_rate     : {rate}\x1b[0m\n"
    return head + "".join(
        f"\x1b[32m[2026-01-01 12:00:01,000] [    INFO]\x1b[0m - loss: {loss}, learning_rate: {rate}, "
        f"global_step: {first + at * every}, interval_runtime: 0.0{at % 97}, progress_or_epoch: 0.1\x1b[0m\n"
        for at, loss in enumerate(losses)
    )


def md5_log(results):
    """Of (op, value) pairs."""
    counts, lines = {}, []
    for op, value in results:
        counts[op] = counts.get(op, 0) + 1
        lines.append(f"{op}{counts[op]}_out_float32_4x8:{hashlib.md5(str(value).encode()).hexdigest()}\n")
    return "".join(lines)


def precision_log(results):
    return "".join(
        f"[PRECISION] in [device=gpu:0, op={op}, tensor=, dtype=fp32], numel=32, num_zero=0, max={value:.6e}, "
        "min=-1.000000e+00, mean=2.500000e-01\n"
        for op, value in results
    )


def weights(rows=4):
    random = np.random.default_rng(0)
    return {
        name: random.standard_normal(shape, "float32")
        for name, shape in (("up.weight", (rows, 6)), ("up.bias", 6), ("head.weight", (6, 6)))
    }


def save(path, content, protocol=4):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(pickle.dumps(content, protocol))
    return path
