"""Holds the analysis to the numpy oracle on 20,000 generated jobs. Arguments give another number and first seed."""

import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

from tests.benchmarks.common import report
from tests.support.properties import trial


def main(wanted=20_000, first_seed=1_000_000):
    trials, seed = {}, first_seed
    with ProcessPoolExecutor() as pool:
        while len(trials) < wanted:
            seeds = range(seed, seed := seed + wanted - len(trials))
            trials |= {seed: made for seed, made in zip(seeds, pool.map(trial, seeds, chunksize=50)) if made}
    broken = Counter((made.edit, made.broken.partition(": [")[0]) for made in trials.values() if made.broken)
    for (edit, how), count in broken.most_common():
        first = next(seed for seed, made in trials.items() if made.edit == edit and (made.broken or "").startswith(how))
        print(f"{count:5} {edit}: {how} (seed {first})")
    sound = [made for made in trials.values() if made.edit is None]
    faulty = [made for made in trials.values() if not made.is_equal]
    whole = sum(made.verified == made.parameters for made in sound)
    print(f"{sum(made.has_error for made in faulty):,} of {len(faulty):,} unequal jobs have an error")
    report(
        [
            (f"{len(trials):,} jobs, {broken.total()} of which break a property", not broken),
            (f"{whole:,} of {len(sound):,} sound jobs wholly verified (at least 90%)", whole >= 0.9 * len(sound)),
        ]
    )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
