"""Plants a fault of 1% or more on one rank of each parallel form, and sees whether one card finds and names it."""

import random
import sys
import tempfile
from itertools import product
from pathlib import Path

from tests.benchmarks.common import report
from tests.support.commands import record_of
from tests.support.paths import PADDLE_3, SCRIPTS
from tests.support.warm import progdiff

FORMS = ("dp=2", "mp=2", "mp=2 sequence", "pp=2", "sharding=2", "dp=2 level=os_g")
SIZES = (0.01, 0.03, 0.3)


def train(traits):
    with tempfile.TemporaryDirectory() as folder:
        flags = ("--python", PADDLE_3, "--device", "cpu", "--steps", 3)
        progdiff("run", *flags, "--", SCRIPTS / "layered.py", *traits.split(), cwd=folder)
        return record_of(Path(folder, "runs", "as-written"))


def fault(form, rng):
    """Its traits but for the rank, the ranks that may hold it, and the layer and phase to be named."""
    block, where = rng.randrange(4), rng.choice(["forward", "backward", "update", "labels", "rate", "buffer"])
    layer, kind = f"{block}.{rng.choice(['up', 'down'])}", rng.choice(["factor", "permuted", "slice", "dropped"])
    ranks = [block // 2] if "pp" in form else rng.sample(range(2), 2)
    if where == "labels":
        ranks, named = [1] if "pp" in form else ranks, ("loss", "forward")
    elif where == "buffer":
        layer, named = str(block), (str(block), "state")
    else:
        named = layer, "update" if where == "rate" else where
    # Under sharding, one of the two owns the update. A buffer that differs between ranks is no fault by itself.
    tries = ranks[: 2 if named[1] == "update" and ("sharding" in form or "level" in form) else 1]
    size = f"size={rng.choice(SIZES)} {'averages' * (where == 'buffer')}"
    return (
        f"seed={rng.randrange(100)} {size} plant={layer},{where},{kind}",
        ["all"] if where == "buffer" else tries,
        named,
    )


def trial(form, rng):
    """Whether it was found, and whether it was named. If nothing was compared, it is neither."""
    traits, ranks, named = fault(form, rng)
    for rank in ranks:
        if (compared := train(f"{form} {traits},{rank}")["equivalence"] or {}).get("equal") is not True:
            break
    first = compared.get("first_divergence") or {}
    phase = "update" if first.get("phase") == "state" and "/" in first["tensor"] else first.get("phase")
    if (first.get("layer"), phase) != named:
        print(f"  missed {form} {traits},{rank}: {compared.get('summary')}", flush=True)
    return compared.get("equal") is False, (first.get("layer"), phase) == named


def measure(trials):
    rng, goals = random.Random(0), []
    for precision in ("float32", "bf16"):
        forms = [" ".join(traits) for traits in product(FORMS, ("momentum", "adam"), [precision])]
        found, named = zip(*(trial(form, rng) for form in forms for _ in range(trials)))
        goals.append((f"{precision}: {sum(found)} of {len(found)} found (95%)", sum(found) >= 0.95 * len(found)))
        goals.append((f"{precision}: {sum(named)} of {len(named)} named (90%)", sum(named) >= 0.9 * len(named)))
    report(goals)


if __name__ == "__main__":
    measure(int(sys.argv[1]) if sys.argv[1:] else 5)
