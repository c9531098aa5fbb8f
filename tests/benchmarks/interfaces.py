"""Each feature on a small and a large input: as a command, in the TUI, and from Python."""

import sys
import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from tests.benchmarks.common import report, time_in_turns
from tests.support.commands import PROGDIFF, progdiff
from tests.support.paths import PADDLE_3, SCRIPTS
from tests.support.terminal import Terminal

LINE = "[01/01 10:00:00] ppdet.engine INFO: Epoch: [{}] [{}/500] loss_cls: {:.6f} loss: {:.6f} eta: 0:01:00\n"
PASSES_SECONDS = 3


def timed(arguments, call, shown, key=None):
    """Seconds through each interface that the feature has."""
    commands = [[*PROGDIFF, *arguments], *([[sys.executable, "-c", f"import progdiff; progdiff.{call}"]] * bool(call))]
    seconds = dict(zip(("command", "Python"), (own for own, _ in time_in_turns(commands, 3))))
    if shown:
        with Terminal(arguments[1:] if key else arguments) as terminal:
            seconds["TUI"] = terminal.wait_for("Roles" if key else shown)
            terminal.settle()
            seconds["TUI"] += terminal.press(key, shown) / 1e3 if key else 0
    return seconds


def compared(pair, shown, *flags):
    return timed([*pair, *flags], f"diff(*{list(map(str, pair))}, exact={bool(flags)})", shown)


def passes(folder, model):
    progdiff("run", "gm+recompute", "--model", model, "--build-only", "--out", folder)
    return timed(["passes", folder / "gm+recompute"], None, "Passes of", "P")


def logs(folder, lines):
    pair = [folder / "a.log", folder / "b.log"]
    losses = np.random.default_rng(0).random(lines)
    for path in pair:
        path.write_text("".join(LINE.format(*divmod(at, 500), loss, loss) for at, loss in enumerate(losses)))
        losses[lines // 2 :] += 0.01
    return compared(pair, "First part")


def checkpoints(folder, tensors):
    pair, random = [folder / "a.safetensors", folder / "b.safetensors"], np.random.default_rng(0)
    for path in pair:
        save_file({f"experts.{at}.weight": random.random((64, 64), "float32") for at in range(tensors)}, path)
    return compared(pair, "experts.")


def script(width):
    return [str(SCRIPTS / "layered.py"), "mp=2", "adam", f"width={width}"]


def pins(folder, width):
    flags = ["run", "--python", PADDLE_3, "--out", folder / "a", "--overwrite"]
    progdiff(*flags, "--pin", folder / "pin", "--", *script(width))
    call = f"run({script(width)}, python='{PADDLE_3}', against='{folder}/pin')"
    return timed([*flags, "--against", folder / "pin", "--", *script(width)], call, None)


def two_runs(folder, width):
    for side in "ab":
        progdiff("run", "--python", PADDLE_3, "--out", folder / side, "--", *script(width))
    return compared([folder / side / "as-written" for side in "ab"], "Roles", "--exact")


def judging_again(folder, model):
    progdiff("run", "baseline", "--model", model, "--steps", 3, "--batch-size", 1, "--no-profile", "--out", folder)
    return timed(["check", folder / "baseline"], f"check('{folder}/baseline')", "Findings", "5")


FEATURES = {
    passes: ("ernie-tiny", "bert-large"),
    logs: (100, 300_000),
    checkpoints: (10, 20_000),
    pins: (32, 1024),
    two_runs: (32, 1024),
    judging_again: ("mlp", "ernie-base"),
}


def main():
    measured = {}
    for feature, size in ((feature, size) for feature, sizes in FEATURES.items() for size in sizes):
        with tempfile.TemporaryDirectory() as folder:
            measured[size] = seconds = feature(Path(folder), size)
        print(f"{feature.__name__}, {size}:", ", ".join(f"{name} {own:.2f} s" for name, own in seconds.items()))
    large = measured["bert-large"]["command"]
    report([(f"the passes of BERT-large: {large:.2f} s (under {PASSES_SECONDS})", large < PASSES_SECONDS)])


if __name__ == "__main__":
    main()
