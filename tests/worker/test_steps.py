"""The worker's notion of a step, and its choice of those to compare, with no Paddle."""

from progdiff.worker.one_card.choice import Choice
from progdiff.worker.steps import Learner, Pace, Position


def after(events):
    position = Position()
    happen = {"f": position.trains, "g": lambda: position.trains(True), "b": position.has_run_backward}
    for event in events:
        happen.get(event, position.has_updated)()
    return position.cycle, position.cycle_of_data, position.passes, position.updates


def test_a_cycle_lasts_until_a_model_is_trained_again():
    assert [after(events) for events in ("", "fbfb", "fbuu", "fbuf")] == [
        (0, 1, 0, 0), (1, 1, 2, 0), (1, 2, 1, 2), (2, 2, 0, 0),
    ]  # fmt: skip


def test_a_cycle_goes_on_with_an_earlier_result():
    assert after("fbugbu") == (1, 2, 2, 2)


def test_a_distributed_learner_takes_over_from_a_reference():
    pace, alone, shared = Pace(12), Learner("a", None), Learner("b", None, is_distributed=True)
    for learner in (alone, shared, alone):
        pace.updates(learner, 0, True)
    assert (pace.main, pace.is_reference(alone), pace.ends_cycle(alone)) == (shared, True, False)


def test_the_pace_passes_to_a_rebuilt_optimizer_or_after_a_long_pause():
    first, rebuilt, other = (Learner(at, None, made, is_distributed=True) for at, made in enumerate((0, 4, 0)))
    pace = Pace(2)
    pace.updates(first, 0, True)
    pace.updates(rebuilt, 4, True)
    are_steps = [pace.updates(other, 5, True) or pace.ends_cycle(other) for _ in range(3)]
    assert (pace.main, are_steps) == (first, [False, False, True])


def taken(rates, taped=0, kept=0):
    choice, steps = Choice(), []
    for step, rate in enumerate(rates, 1):
        if choice.takes(rate):
            choice.has_compared(rate != 0, True, taped, kept)
            steps.append(step)
    return steps


def test_steps_that_move_nothing_are_passed_over_after_the_first():
    assert taken([0, 0, 0, 1, 1, 1, 1]) == [1, 4, 5, 6]


def test_the_tape_stays_within_four_times_the_state():
    assert taken([1] * 5, taped=2**31, kept=2**30) == [1, 2]
