"""How many ops are paired rightly on unfamiliar models, once the temporaries' names mislead."""

import random
import tempfile
from pathlib import Path

import progdiff
from tests.benchmarks.common import report
from tests.support.commands import build
from tests.support.editing import anonymised, renumbered
from tests.support.paths import SCRIPTS
from tests.support.truth import least_added_and_removed, pairs_by_name, wrongly_paired

MODELS = ("resnet", "mobilenet", "squeezenet", "translator")
PAIRS = [
    ("baseline", "baseline"),
    ("baseline", "gm"),
    ("baseline", "recompute"),
    ("baseline", "amp"),
    ("baseline", "sharding"),
    ("gm", "gm+recompute"),
    ("gm", "gm+amp+recompute"),
    ("amp", "gm+amp+recompute"),
]


def measure(folders_by_model):
    judged = wrong = 0
    worst_share, worst_excess = 1.0, 0.0
    for model, folders in folders_by_model.items():
        programs = {name: progdiff.load(folder).programs[0] for name, folder in folders.items()}
        for (first, second), disguise in ((pair, disguise) for pair in PAIRS for disguise in (renumbered, anonymised)):
            a, b = programs[first], programs[second]
            truth = (
                {(op.block, op.index): (op.block, op.index) for op in a.live_ops()} if a is b else pairs_by_name(a, b)
            )
            (found,) = progdiff.diff(a, disguise(b, random.Random(f"{model} {second}"))).programs
            mistakes, least = wrongly_paired(found, truth), least_added_and_removed(found)
            counts = (found.counts["added"], found.counts["removed"])
            excess = max((count - bound) / max(bound, 1) for count, bound in zip(counts, least))
            print(
                f"{model:11}{first:9}{second:18}{disguise.__name__:11} {len(mistakes)} of {len(truth)} "
                f"wrong; added, removed {counts}, least {least}"
            )
            judged, wrong = judged + len(truth), wrong + len(mistakes)
            worst_share, worst_excess = min(worst_share, 1 - len(mistakes) / len(truth)), max(worst_excess, excess)
    return [
        (
            f"{1 - wrong / judged:.3%} of {judged:,} ops paired rightly; {worst_share:.2%} in the "
            "worst pair (at least 99.5%)",
            worst_share >= 0.995,
        ),
        (f"added and removed at most {worst_excess:.1%} above the least possible (at most 3%)", worst_excess <= 0.03),
    ]


def build_all(out):
    variants = list(dict.fromkeys(name for pair in PAIRS for name in pair))
    return {model: build(out / model, f"{SCRIPTS / 'other_models.py'}:{model}", variants) for model in MODELS}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        goals = measure(build_all(Path(scratch)))
    report(goals)
