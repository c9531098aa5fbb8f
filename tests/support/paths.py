"""Where the tests and benchmarks find dumps."""

import os
from pathlib import Path

ROOT = Path(__file__).parents[2]
FIXTURES = ROOT / "fixtures"
SAMPLES = ROOT / "tests" / "samples"
BUILT = ROOT / "tests" / "built"
SCRIPTS = ROOT / "tests" / "scripts"
#: Dumps from many Paddle releases and from public repositories. They are not part of the project.
CORPUS = Path(os.environ.get("PROGDIFF_CORPUS", ROOT.parent / "shared" / "corpus"))
#: Made by hand, as docs/support.md says.
PADDLE_2_4 = Path(os.environ.get("PROGDIFF_PADDLE24", ROOT / "paddle24"))
PADDLE_3 = Path(os.environ.get("PROGDIFF_PADDLE3", ROOT / ".venv-paddle3"))
#: `make test-suites` makes it.
SUITES = Path(os.environ.get("PROGDIFF_SUITES", ROOT / ".venv-suites"))
