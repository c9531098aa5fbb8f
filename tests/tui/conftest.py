import pytest

from tests.support.paths import SAMPLES


@pytest.fixture(autouse=True)
def in_samples(monkeypatch):
    monkeypatch.chdir(SAMPLES / "v1")
