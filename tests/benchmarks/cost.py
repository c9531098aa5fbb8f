"""The estimated peak memory against the measured one, and the arithmetic against the textbook's count for BERT."""

import sys
import tempfile
from itertools import combinations
from pathlib import Path

import progdiff
from progdiff.cost.estimate import cost_of
from tests.benchmarks.common import report
from tests.support.commands import build
from tests.support.commands import progdiff as command
from tests.support.paths import PADDLE_3, ROOT, SCRIPTS

VARIANTS = ("baseline", "gm", "recompute", "sharding")
MODELS = {
    "mlp": ["--model", "mlp", "--batch-size", 8192],
    "bert-tiny": ["--model", "bert-tiny", "--batch-size", 256],
    "gpt-tiny": ["--model", "gpt-tiny", "--batch-size", 256],
    "convolutions": ["--", SCRIPTS / "convolutions.py", 128],
    "make demo": ["--", ROOT / "examples" / "train.py"],
}
#: The estimate was not developed against these: the model, the mode and the batch's size.
UNSEEN = [
    ("mobilenet_v3_small", "static", 16),
    ("squeezenet1_1", "static", 32),
    ("resnet50", "static", 8),
    ("vgg11", "static", 8),
    ("mobilenet_v2", "eager", 16),
    ("shufflenet_v2_x1_0", "eager", 16),
    ("squeezenet1_1", "eager", 32),
    ("encoder", "pir", 16),
]


def peaks(out, model):
    """Estimated and measured, for each variant's rank 0."""
    if not out.exists():
        flags = ["--steps", 4, "--device", "cpu", "--no-profile", "--no-equivalence", "--out", out]
        command("run", *VARIANTS, *flags, *MODELS[model])
    jobs = [progdiff.load(out / variant) for variant in VARIANTS]
    return [(cost_of(job, job.programs[0]).peak_bytes, job.run["ranks"][0]["peak_memory_bytes"]) for job in jobs]


def textbook_flops(batch, layers=12, width=768, length=128, vocabulary=30522):
    """Two for each multiply-add, and twice as many backward as forward."""
    per_token = layers * (12 * width**2 + 2 * length * width) + width**2 + width * vocabulary
    return 3 * 2 * batch * length * per_token


def main(folder):
    goals = []
    for model in MODELS:
        found = peaks(folder / model, model)
        for variant, (estimate, measured) in zip(VARIANTS, found):
            told = f"{model}, {variant}: {estimate / 2**20:.1f} MiB against {measured / 2**20:.1f}"
            goals.append((f"{told}, {estimate / measured - 1:+.1%} (within 10%)", abs(estimate / measured - 1) <= 0.1))
        apart = [(a, b) for a, b in combinations(found, 2) if max(a[1], b[1]) > 1.1 * min(a[1], b[1])]
        right = sum((a[0] < b[0]) == (a[1] < b[1]) for a, b in apart)
        goals.append(
            (f"{model}: the smaller is right in {right} of {len(apart)} pairs that differ", right == len(apart))
        )
    for name, mode, batch in UNSEEN:
        flags = [
            "--steps",
            3,
            "--device",
            "cpu",
            "--no-profile",
            "--no-equivalence",
            "--out",
            folder / f"{name}-{mode}",
        ]
        python = [] if mode == "static" else ["--python", PADDLE_3]
        command("run", *flags, *python, "--overwrite", "--", SCRIPTS / "sized_models.py", name, mode, batch)
        job = progdiff.load(folder / f"{name}-{mode}" / "as-written")
        error = cost_of(job, job.programs[0]).peak_bytes / job.run["ranks"][0]["peak_memory_bytes"] - 1
        goals.append((f"{name}, {mode}, not tuned on: {error:+.1%} (within 10%)", abs(error) <= 0.1))
    job = progdiff.load(build(folder / "bert", "bert-base", ["baseline"], "--batch-size", 8, "--overwrite")["baseline"])
    error = cost_of(job, job.programs[0]).flops / textbook_flops(8) - 1
    report([*goals, (f"bert-base's arithmetic is {error:+.2%} off the textbook's (within 2%)", abs(error) <= 0.02)])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1] if sys.argv[1:] else scratch))
