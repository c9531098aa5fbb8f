"""Runs sound jobs over seeds, models, optimizers, precisions and parallel forms. None may get an error."""

import random
import sys

from tests.benchmarks.common import report
from tests.benchmarks.planted import FORMS, train

CHOICES = (
    (*FORMS, "dp=2 level=p_g_os", "mp=2 fused"),
    ("", "bend=relu", "bend=max", "bend=abs"),
    ("", "", "zero_start"),
    ("", "", "averages"),
    ("momentum", "adam", "sgd", "adam clips"),
    ("float32", "bf16"),
)


def measure(count, seed):
    rng, errors, equal = random.Random(seed), 0, 0
    for _ in range(count):
        traits = " ".join([*map(rng.choice, CHOICES), f"seed={rng.randrange(10_000)}"])
        record = train(traits)
        is_equal = (record["equivalence"] or {}).get("equal") is True
        errors, equal = errors + (record["verdict"] not in ("ok", "inconclusive")), equal + is_equal
        if record["verdict"] != "ok" or not is_equal:
            print(
                f"  {traits}: {record['verdict']}, {record['problems'] or record['equivalence']['summary']}", flush=True
            )
    report([(f"{errors} of {count} got an error (0)", not errors), (f"{equal} equal (95%)", equal >= 0.95 * count)])


if __name__ == "__main__":
    measure(int(sys.argv[1]) if sys.argv[1:] else 300, int(sys.argv[2]) if sys.argv[2:] else 0)
