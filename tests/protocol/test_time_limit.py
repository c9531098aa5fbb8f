import pytest

from progdiff.runner import time_limit


@pytest.fixture
def limit(monkeypatch):
    """Ten seconds, on a clock that moves one second with each event."""
    now = [0]
    monkeypatch.setattr(time_limit.time, "monotonic", lambda: now[0])
    made = time_limit.TimeLimit(10)

    def after(seconds, **event):
        for _ in range(seconds):
            now[0] += 1
            made.see(event)
        return made.is_over, made.is_own_fault

    return after


def test_a_rank_that_waits_is_out_of_time(limit):
    assert limit(11, kind="waiting") == (True, False)


def test_progdiffs_own_slowness_is_borne_and_never_called_a_hang(limit):
    assert not limit(99, kind="busy", is_own=True)[0]
    assert limit(2, kind="busy", is_own=True) == (True, True)


def test_a_script_that_writes_for_ever_still_has_a_limit(limit):
    assert limit(101, kind="busy", is_own=False) == (True, False)
