"""How the diff's time grows on programs that are hard to pair, from 1,000 ops to 10,000."""

import contextlib
import io
import tempfile
import time
from pathlib import Path

from progdiff.cli.main import run
from progdiff.garbage import collect_seldom
from tests.benchmarks.common import report

TYPE = "LOD_TENSOR.shape(4,).dtype(float32).stop_gradient(False)"


def op(output, op_type, given, value=1.0, role=0):
    return f"{{Out=['{output}']}} = {op_type}(inputs={{X=['{given}']}}, op_role = {role}, scale = {value})"


def program(ops):
    names = dict.fromkeys(name for line in ops for name in line.split("'")[1::2])
    return "\n    ".join(["{ // block 0", *(f"var {name} : {TYPE}" for name in names), *ops]) + "\n}\n"


def cut_off(count, side):
    log = [f"step {at}, loss 0.5" for at in range(5 * count)]
    return program([op("a", "relu", "x")]).replace("scale = 1.0)\n}", "\n".join(["message = cut", *log]))


UNRELATED = (("relu", "scale", "tanh"), ("scale", "exp", "relu", "relu", "log"))
SHAPES = {
    "in-place chain": lambda n, side: program(
        [op("a", "scale", "a", 1.0 + side * (at % 7 == 0)) for at in range(n + side)]
    ),
    "changed attributes": lambda n, side: program([op(f"t{at}", "scale", "x", at + side / 2) for at in range(n)]),
    "changed chain": lambda n, side: program([op(f"t{at + 1}", "scale", f"t{at}", at + side / 2) for at in range(n)]),
    "identical ops": lambda n, side: program([op(f"t{at}", "relu", "x") for at in range(n + side)]),
    "identical ops in both passes": lambda n, side: program(
        [op(f"t{at}", "relu", "x", role=2 * at // n) for at in range(n + side)]
    ),
    "unrelated programs": lambda n, side: program(
        [
            op(f"s{side}_{at + 1}", UNRELATED[side][at % (3 + 2 * side)], f"s{side}_{at // (1 + side)}", side)
            for at in range(n)
        ]
    ),
    "a cut-off op before a long log": cut_off,
}


def seconds(folder, make, count):
    """The least of several, in this process, so that the imports do not flatter the ratio."""
    paths, times = [folder / name for name in "ab"], []
    for side, path in enumerate(paths):
        path.write_text(make(count, side))
    for _ in range(5):
        started = time.perf_counter()
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            run(list(map(str, paths)))
        times.append(time.perf_counter() - started)
    return min(times)


def main():
    collect_seldom()
    goals = []
    with tempfile.TemporaryDirectory() as folder:
        for name, make in SHAPES.items():
            few, many = (seconds(Path(folder), make, count) for count in (1000, 10_000))
            goals.append(
                (f"{name}: {few:.3f} s, then {many:.2f} s, {many / few:.1f} times (at most 13)", many <= 13 * few)
            )
    report(goals)


if __name__ == "__main__":
    main()
