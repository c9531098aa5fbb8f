"""Plants a numerical fault on one rank of each parallel form, and sees whether one card names its layer and phase."""

import random
import sys
import tempfile
from pathlib import Path

from tests.benchmarks.common import report
from tests.support.commands import record_of
from tests.support.paths import PADDLE_3, SCRIPTS
from tests.support.warm import progdiff

FORMS = ("dp=2", "mp=2", "mp=2 sequence", "pp=2", "sharding=2", "dp=2 level=os_g")


def train(traits, *flags):
    with tempfile.TemporaryDirectory() as folder:
        flags = ("--python", PADDLE_3, "--device", "cpu", "--steps", 3, *flags)
        progdiff("run", *flags, "--", SCRIPTS / "layered.py", *traits.split(), cwd=folder)
        return record_of(Path(folder, "runs", "as-written"))["equivalence"]


def is_named(form, rng):
    block, phase = rng.randrange(4), rng.choice(["forward", "backward", "update"])
    layer, kind = f"{block}.{rng.choice(['up', 'down'])}", rng.choice(["factor", "slice", "dropped"])
    ranks = [block // 2] if "pp" in form else rng.sample(range(2), 2)
    is_sharded = phase == "update" and ("sharding" in form or "level" in form)
    for rank in ranks[: 2 if is_sharded else 1]:  # one of the two owns it
        traits = f"{form} seed={rng.randrange(100)} plant={layer},{phase},{kind},{rank}"
        if (compared := train(traits))["equal"] is not True:
            break
    first = compared.get("first_divergence") or {}
    if not (is_right := (compared["equal"], first.get("layer"), first.get("phase")) == (False, layer, phase)):
        print(f"  missed {traits}: {compared['summary']}")
    return is_right


def measure(trials):
    rng, goals = random.Random(0), []
    for precision, wanted in (("", 0.9), (" bf16", 0.75)):
        named = [is_named(form + precision, rng) for form in FORMS for _ in range(trials)]
        equal = [train(f"{form}{precision} seed={rng.randrange(100)}")["equal"] for form in FORMS]
        name = precision.strip() or "float32"
        goals.append((f"{name}: {sum(named)} of {len(named)} named ({wanted:.0%})", sum(named) >= wanted * len(named)))
        goals.append((f"{name}: {equal.count(True)} of {len(equal)} unplanted runs equal", False not in equal))
    report(goals)


if __name__ == "__main__":
    measure(int(sys.argv[1]) if sys.argv[1:] else 4)
