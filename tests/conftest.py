import os
from importlib.util import find_spec

import pytest

import progdiff
from progdiff.cli.main import run
from tests.support.guarded import Server, Starts
from tests.support.jobs import unpack_committed_jobs
from tests.support.paths import CORPUS, FIXTURES, PADDLE_3
from tests.support.warm import progdiff as command

os.environ["PROGDIFF_DEBUG"] = "1"


def pytest_report_header():
    corpus = CORPUS if CORPUS.is_dir() else "absent, so the tests of each of its dumps are skipped as one"
    return [f"progdiff: {progdiff.__path__[0]}", f"corpus: {corpus}"]


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="skip the tests that are slow or need Paddle")


def pytest_collection_modifyitems(config, items):
    is_quick, has_paddle = config.getoption("--quick"), find_spec("paddle") is not None
    for item in items:
        if {"trained", "paddle3"} & set(item.fixturenames):
            item.add_marker(pytest.mark.paddle)
        if item.get_closest_marker("paddle") and (is_quick or not has_paddle):
            item.add_marker(pytest.mark.skip("needs Paddle"))
        elif item.get_closest_marker("slow") and is_quick:
            item.add_marker(pytest.mark.skip("slow"))
    # Workers take whole files in this order. With the slowest first, neither is left idle at the end.
    items.sort(key=lambda item: (item.path.name != "test_gpu_branch.py", item.path.parent.name != "runner"))


@pytest.fixture
def cli(capsys):
    """The command line in this process: (exit status, stdout, stderr)."""

    def invoke(*arguments):
        status = run([str(argument) for argument in arguments])
        return (status, *capsys.readouterr())

    return invoke


@pytest.fixture(scope="session")
def corpus():
    if not CORPUS.is_dir():
        pytest.skip("the corpus of real dumps is absent")
    return CORPUS


@pytest.fixture(scope="session")
def paddle3():
    if not PADDLE_3.is_dir():
        pytest.skip("there is no Paddle 3 environment; `make test` makes one")
    return PADDLE_3


@pytest.fixture(scope="session")
def gm_text():
    return (FIXTURES / "gm.txt").read_text()


@pytest.fixture(scope="session")
def built(tmp_path_factory):
    """Job folders by "model/variant", as real Fleet built them."""
    return unpack_committed_jobs(tmp_path_factory.mktemp("built"))


@pytest.fixture(scope="session")
def jobs(built):
    return {name: progdiff.load(folder) for name, folder in built.items()}


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """The folder of variants that two CPU ranks trained, and the command's result."""
    out = tmp_path_factory.mktemp("trained")
    variants = [
        "gm",
        "gm+recompute",
        "baseline",
        "recompute",
        "sharding",
        "pipeline",
        "tensor_parallel",
        "sharding+gm",
        "amp",
    ]
    return out, command("run", *variants, "--device", "cpu", "--out", out)


@pytest.fixture
def starts(tmp_path):
    return Starts(tmp_path)


@pytest.fixture
def server():
    with Server() as serving:
        yield serving
