"""A few scripts on the earlier releases of Paddle 3. `make test-releases` installs those."""

import os

import pytest

from tests.support.commands import record_of
from tests.support.paths import ROOT, SCRIPTS
from tests.support.warm import progdiff as command

pytestmark = pytest.mark.parametrize("python", os.environ.get("PROGDIFF_RELEASES", "").split(), ids=os.path.basename)
VERDICTS = [
    ([ROOT / "examples/split_wrongly.py"], "diverged"),
    ([SCRIPTS / "accumulating.py", "half"], "ok"),
    ([SCRIPTS / "parallel_forms.py", "pp=2"], "ok"),
    ([SCRIPTS / "parallel_forms.py", "mp=2", "sequence"], "ok"),
    ([SCRIPTS / "to_static.py"], "inconclusive"),
]


@pytest.mark.parametrize(("script", "verdict"), VERDICTS, ids=lambda given: given if isinstance(given, str) else "")
def test_a_script_gets_its_verdict(tmp_path, python, script, verdict):
    done = command("run", "--python", python, "--steps", 3, "--", *script, cwd=tmp_path)
    record = record_of(tmp_path / "runs" / "as-written")
    assert record["verdict"] == verdict, done.stdout
    assert verdict != "ok" or record["equivalence"]["equal"]


def test_the_doctor_says_what_will_run(python):
    done = command("doctor", "--python", python)
    assert done.returncode == 0 and "only Paddle 3.3 trains it" in done.stdout
