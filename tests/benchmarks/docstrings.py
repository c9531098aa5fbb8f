"""Runs every example in the docstrings of Paddle's `distributed` package that is marked as needing several ranks."""

import ast
import re
import tempfile
from collections import Counter
from pathlib import Path

from tests.support.commands import record_of
from tests.support.paths import PADDLE_3
from tests.support.warm import progdiff


def examples():
    (package,) = PADDLE_3.glob("lib/*/site-packages/paddle/distributed")
    for path in sorted(package.rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            text = ast.get_docstring(node) if isinstance(node, (ast.FunctionDef, ast.ClassDef)) else None
            for at, block in enumerate((text or "").split(".. code-block::")[1:]):
                if re.search(r"REQUIRES\(env: ?DISTRIBUTED", block) and "doctest: +SKIP" not in block:
                    code = "\n".join(re.findall(r"(?m)^\s*(?:>>>|\.\.\.) ?(.*)$", block))
                    yield f"{path.relative_to(package)}:{node.name}.{at}", code


def measure():
    counts = Counter()
    for name, code in examples():
        for ranks in (2, 4, 8):
            with tempfile.TemporaryDirectory() as folder:
                Path(folder, "example.py").write_text(code)
                flags = ("--python", PADDLE_3, "--ranks", ranks, "--timeout", 10, "--steps", 2, "--no-equivalence")
                done = progdiff("run", *flags, "--device", "cpu", "--", "example.py", cwd=folder)
                record = record_of(Path(folder, "runs", "as-written")) if done.returncode < 2 else {}
            reason = record.get("reason") or (done.stderr.strip() if not record else "")
            if not re.search(r"needs \d ranks|group size|world.size|number of ranks|nranks", reason):
                break
        status = record.get("status", "refused")
        counts[status] += 1
        if reason:
            print(f"{name} on {ranks} ranks: {status}: {reason[:220]}", flush=True)
    print(dict(counts))


if __name__ == "__main__":
    measure()
