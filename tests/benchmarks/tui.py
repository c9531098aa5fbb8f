"""Time to the overview, and from each key to the screen's answer."""

import os
import tempfile
from pathlib import Path
from statistics import median

from progdiff_tui import keys
from tests.benchmarks.common import report, text_pair
from tests.support.terminal import Terminal

#: Keys in the order pressed. After `=` stands text that the answer must hold, to show that the key did its work.
TOUR = """
    n n n N j j k l h pagedown pageup wheel G g z G g z u u x=collectives G x
    /=variables z z z enter=Nothing escape
    /=variables a d a m enter=/adam n N escape enter=Attributes j escape y=Copied f=accumulate escape
    p escape
    /=variables s q r t enter=/sqrt escape d d d=Consumers G enter escape escape
    r=Role j j enter=backward c=Cause j enter=recompute n n o escape
    r=Role j enter=forward /=variables a d a m enter=Nothing escape c=Cause enter r=Role enter
    ] > < ] > < G g ] ] ] ] ] > < ] ] [ [ [ [ [ [ [ [ [ 4 2 t t
    P=Passes 8=layer j enter j k escape 9=peak l l h enter=[Diff]
    ?=Unfold pagedown escape ctrl+p=command R O L E S enter=[Roles]
    v=Compare enter=with j enter=[Overview] enter=[Roles] enter=[Diff] s=startup
"""
STEPS = [(key, expected) for key, _, expected in (step.partition("=") for step in TOUR.split())]
MOVES = {"j", "k", "h", "l", "g", "G", "pagedown", "pageup", "wheel"}


def keys_left_out():
    pressed = {key for key, _ in STEPS} | {"q"}
    return [key.shown for key in (*keys.GLOBAL, *keys.MOVING) if not pressed & {key.shown, *key.keys.split(",")}]


def as_two_ranks(dump):
    """Data-parallel ranks have the same main program."""
    folder = dump.parent / dump.name.split("_main")[0]
    folder.mkdir()
    for rank in (0, 1):
        os.link(dump, folder / f"main_program.txt.{rank}")
    return folder


def time_overview(paths):
    with Terminal(paths) as terminal:
        return terminal.wait_for("Roles")


def timed(terminal, key, expected):
    delay = terminal.press(key, expected)
    if expected in ("Nothing", "Copied"):
        terminal.settle(4)  # or the message's going away would count as a later key's answer
    return delay


def tour(name, paths):
    with Terminal(paths) as terminal:
        progress, loaded, ready = map(terminal.wait_for, ("Reading", "Strategies", "Roles"))
        terminal.settle(1)
        delays = sorted(((timed(terminal, *step), at) for at, step in enumerate(STEPS)), reverse=True)
    print(f"{name}, slowest keys:", ", ".join(f"{STEPS[at][0]} (step {at}) {ms:.0f} ms" for ms, at in delays[:6]))
    goals = [
        (
            f"{name}: progress after {progress:.2f} s, overview after {loaded:.1f} s (at most 4), "
            f"its findings after {ready:.1f} s",
            loaded <= 4,
        )
    ]
    for kind, limit in (("moves", 50), ("other keys", 150)):
        times = [ms for ms, at in delays if (STEPS[at][0] in MOVES) == (kind == "moves")]
        told = f"{len(times)} {kind}, median {median(times):.0f} ms, slowest {times[0]:.0f} ms (at most {limit})"
        goals.append((f"{name}: {told}", times[0] <= limit))
    return goals


def main():
    assert not keys_left_out(), f"the tour leaves out {keys_left_out()}"
    with tempfile.TemporaryDirectory() as folder:
        large, x10 = (text_pair(model, Path(folder)) for model in ("bert_large", "bert_large_x10"))
        overview = median(time_overview(large) for _ in range(5))
        goals = [(f"bert_large: overview after {overview:.2f} s (at most 3)", overview <= 3)]
        goals += tour("bert_large_x10", x10)
        goals += tour("bert_large_x10 as jobs of two ranks", [as_two_ranks(dump) for dump in x10])
    report(goals)


if __name__ == "__main__":
    main()
