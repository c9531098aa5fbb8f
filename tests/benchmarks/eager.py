"""How soon an eager script has its verdict, against the time that importing Paddle takes. It may be given a script."""

import sys
import tempfile
import time
from pathlib import Path

from tests.benchmarks.common import report, time_in_turns
from tests.support.commands import PROGDIFF, progdiff, record_of
from tests.support.paths import PADDLE_3, SCRIPTS

HANGS = """
import pathlib, time, paddle
paddle.distributed.init_parallel_env()
time.sleep(paddle.distributed.get_rank())
pathlib.Path(f"blocked.{paddle.distributed.get_rank()}").touch()
paddle.distributed.recv(paddle.zeros([1]), 1 - paddle.distributed.get_rank())
"""

python, script = PADDLE_3 / "bin" / "python", sys.argv[1:] or [SCRIPTS / "eager_train.py"]
with tempfile.TemporaryDirectory() as folder:
    run = [*PROGDIFF, "run", "--python", python, "--device", "cpu", "--out", folder, "--overwrite"]
    commands = [[python, "-c", "import paddle"], *([*run, "--ranks", ranks, "--", *script] for ranks in (2, 8))]
    commands.append([*run, "--no-equivalence", "--", *script])
    alone, two, eight, uncompared = (seconds for seconds, _ in time_in_turns(commands, 5))
    assert record_of(Path(folder) / "as-written")["status"] == "trained"
    (Path(folder) / "hangs.py").write_text(HANGS)
    progdiff("run", "--python", python, "--device", "cpu", "--", "hangs.py", cwd=folder)
    delay = time.time() - (Path(folder) / "runs/as-written/files/blocked.1").stat().st_mtime
    assert record_of(Path(folder) / "runs" / "as-written")["status"] == "hung"
report(
    [
        (
            f"two ranks take {two:.2f} s, {two / alone:.1f} times the import's {alone:.2f} s (at most 2.5)",
            two <= 2.5 * alone,
        ),
        (f"that is {two / uncompared:.1f} times a verdict with no comparison (at most 2.5)", two <= 2.5 * uncompared),
        (f"eight ranks take {eight:.2f} s, {eight / alone:.1f} times (at most 6)", eight <= 6 * alone),
        (f"the command ends {delay:.2f} s after the last rank of a deadlock blocks (at most 2)", delay <= 2),
    ]
)
