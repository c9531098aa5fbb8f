"""What `--shapes-only` needs of the runner: the hollow kernels, and a comparison of ranks that never met."""

import hashlib
import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

from progdiff.errors import ProgdiffError
from progdiff.ir.run import Hang
from progdiff.protocol.events import EventReader
from progdiff.runner import hangs
from progdiff.runner.environment import BOOT, Environment
from progdiff.runner.processes import Outcome

_SOURCE = Path(BOOT).parent / "worker" / "hollow" / "kernels.cc"
_BUILD_SECONDS = 900


def hollow_kernels(environment: Environment, cache: Path) -> str:
    """The library's path. It is built once for each Paddle, and kept in progdiff's `cache`."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64") or environment.only_builds:
        raise ProgdiffError("--shapes-only needs Linux on x86-64, and Paddle 2.6 or 3")
    made_for = _SOURCE.read_bytes() + f"{environment.python} {environment.paddle} {environment.has_cuda_build}".encode()
    library = cache / f"hollow-{hashlib.sha256(made_for).hexdigest()[:16]}.so"
    if library.exists():
        return str(library)
    if not shutil.which(os.environ.get("CXX", "c++").split()[0]):
        raise ProgdiffError("--shapes-only builds a small library on first use, and finds no C++ compiler; install g++")
    print("building the kernels for --shapes-only, once; it takes about half a minute", file=sys.stderr)
    try:
        cache.mkdir(parents=True, exist_ok=True)
        command = [environment.python, BOOT, "hollow", str(library)]
        done = subprocess.run(
            command, capture_output=True, text=True, timeout=_BUILD_SECONDS, env=environment.variables("eager", "cpu")
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise ProgdiffError(f"the kernels for --shapes-only could not be built in {cache}: {error}") from None
    if not library.exists():
        said = re.findall(r".*[Ee]rror.*", done.stderr) or ["it printed no error"]
        raise ProgdiffError(f"the kernels for --shapes-only could not be built for this Paddle: {said[0].strip()}")
    return str(library)


def _first_mismatch(reader: EventReader) -> Hang | None:
    """Ranks are stopped at different points, so only the calls that all members have made are compared."""
    by_ring: dict[str, dict[int, list[list[str]]]] = {}
    for event in reader.of_kind("calls"):
        for ring, calls in event["calls"].items():
            by_ring.setdefault(ring, {})[event["rank"]] = calls
    for ring, members in by_ring.items():
        for turn in zip(*members.values()):
            if len({call for call, _ in turn}) > 1:
                name = re.sub(r" \[.*\]", "", ring)
                places = (f"waits in {call} on {name}" + (f", at {line}" if line else "") for call, line in turn)
                return hangs.hang_of("mismatch", {rank: {"where": place} for rank, place in zip(members, places)})
    return None


def with_calls_compared(outcome: Outcome) -> Outcome:
    """A rank may have failed only because what it waited for never came."""
    if hang := _first_mismatch(outcome.reader):
        outcome.hang, outcome.status = hang, "hung"
        outcome.reason = f"ranks meet in different collectives: {hangs.describe(hang)}"
    return outcome
