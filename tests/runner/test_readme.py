"""The README's examples print what it shows. `make test` runs them from a wheel, installed outside the checkout."""

import re
import shlex
import shutil

import pytest

import progdiff
from tests.support import warm
from tests.support.paths import ROOT

pytestmark = pytest.mark.paddle

EXAMPLES = re.findall(r"^```\n\$ (progdiff .*)\n((?:.*\n)+?)```", (ROOT / "README.md").read_text(), re.MULTILINE)
#: What the README's text says that an example's files are from.
MADE_BY = {"runs/localsgd": "run localsgd --steps 4"}


@pytest.mark.parametrize(("command", "shown"), EXAMPLES, ids=[command for command, _ in EXAMPLES])
def test_an_example_prints_what_is_shown(tmp_path, command, shown):
    for folder in ("examples", "fixtures"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    words = shlex.split(command)[1:]
    for making in filter(None, map(MADE_BY.get, words)):
        warm.progdiff(*making.split(), cwd=tmp_path)
    printed = warm.progdiff(*words, cwd=tmp_path).stdout
    assert " ".join(shown.split()) in " ".join(printed.split())
    if "--" in words:
        stored = [path.read_bytes() for path in (tmp_path / "runs").rglob("*") if path.is_file()]
        assert not any(progdiff.__path__[0].encode() in content for content in stored)


def test_the_examples_are_found():
    assert len(EXAMPLES) == (ROOT / "README.md").read_text().count("\n$ progdiff")
