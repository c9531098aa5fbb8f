"""The diff against difflib, and protobuf text against protobuf's own parser, as whole processes."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.benchmarks.common import report, text_pair, time_in_turns, unpack
from tests.support.commands import PROGDIFF

DIFFLIB = (
    "import difflib, sys; sys.stdout.writelines(difflib.unified_diff(*(open(path).readlines() "
    "for path in sys.argv[1:])))"
)
LOAD = "import sys, progdiff; progdiff.load(sys.argv[1])"
# Paddle's generated module is loaded by itself, so that importing Paddle is not counted against protobuf.
TEXT_FORMAT = """
import importlib.util, runpy, sys
from google.protobuf import text_format
paddle = importlib.util.find_spec("paddle").submodule_search_locations[0]
schema = runpy.run_path(paddle + "/base/proto/framework_pb2.py")
text_format.Parse(open(sys.argv[1]).read(), schema["ProgramDesc"]())
"""
DEEPDIFF = """
import sys, deepdiff, progdiff
deepdiff.DeepDiff(*(progdiff.to_json(progdiff.load(path))["programs"][0]["blocks"] for path in sys.argv[1:]))
"""
DEEPDIFF_LIMIT = 120


def time_deepdiff(pair):
    started = time.perf_counter()
    try:
        subprocess.run([sys.executable, "-c", DEEPDIFF, *pair], timeout=DEEPDIFF_LIMIT, check=True)
    except subprocess.TimeoutExpired:
        return f"more than {DEEPDIFF_LIMIT} s"
    return f"{time.perf_counter() - started:.1f} s"


def main():
    with tempfile.TemporaryDirectory() as folder:
        large, x10 = (text_pair(model, Path(folder)) for model in ("bert_large", "bert_large_x10"))
        prototext = unpack("bert_large", "gm", "main_program.pbtxt.0", Path(folder))
        python = [sys.executable, "-c"]
        (lines, _), (ours, peak), (ours_x10, peak_x10) = time_in_turns(
            [[*python, DIFFLIB, *large], [*PROGDIFF, *large], [*PROGDIFF, *x10]], 5
        )
        (loading, _), (parsing, _) = time_in_turns([[*python, LOAD, prototext], [*python, TEXT_FORMAT, prototext]], 3)
        print(f"deepdiff on the whole bert_large programs, in order: {time_deepdiff(large)}")
    report(
        [
            (
                f"bert_large: {ours:.2f} s, {ours / lines:.1f} times difflib's {lines:.2f} s (at most 3)",
                ours <= 3 * lines,
            ),
            (f"bert_large: {peak:.0f} MB (under 200)", peak < 200),
            (
                f"bert_large_x10: {ours_x10:.1f} s and {peak_x10:.0f} MB, {ours_x10 / ours:.1f} times "
                "bert_large (at most 12)",
                ours_x10 <= 12 * ours,
            ),
            (
                f"protobuf text: {loading:.2f} s, {parsing / loading:.1f} times faster than "
                "text_format.Parse (at least 5)",
                parsing >= 5 * loading,
            ),
        ]
    )


if __name__ == "__main__":
    main()
