"""The key map, as data. The bindings, the help screen and the command palette are all made from it."""

from typing import NamedTuple

from textual.binding import Binding

from progdiff_tui.header import VIEWS


class Key(NamedTuple):
    keys: str
    shown: str
    action: str
    meaning: str
    #: The word for it in the footer, if it has a place there.
    hint: str = ""


MOVING = (
    Key("down,j", "j ↓", "move(1)", "Down"),
    Key("up,k", "k ↑", "move(-1)", "Up"),
    Key("left,h", "h ←", "shift(-8)", "Scroll left; move the point on a plot"),
    Key("right,l", "l →", "shift(8)", "Scroll right"),
    Key("pagedown,ctrl+d", "PgDn", "page(1)", "Page down"),
    Key("pageup,ctrl+u", "PgUp", "page(-1)", "Page up"),
    Key("g,home", "g", "edge(0)", "First line"),
    Key("G,end", "G", "edge(1)", "Last line"),
    Key("enter,space", "Enter", "open", "Open the line: its ops, its details, or its fold"),
)
GLOBAL = (
    Key("n", "n", "next(1)", "Next change, or next match after a search", "next"),
    Key("N", "N", "next(-1)", "Previous change or match"),
    Key("slash", "/", "search", "Search types, variables, dtypes, attributes and source lines", "search"),
    Key("right_square_bracket", "]", "step_view(1)", "Next view (or 1 to 9, 0 and P)", "views"),
    Key("left_square_bracket", "[", "step_view(-1)", "Previous view"),
    Key("greater_than_sign", ">", "step_rank(1)", "Next rank"),
    Key("less_than_sign", "<", "step_rank(-1)", "Previous rank"),
    Key("s", "s", "switch_program", "Main or startup program"),
    Key("v", "v", "choose_variants", "Choose the variants to compare"),
    Key("r", "r", "filter_role", "Filter by role"),
    Key("c", "c", "filter_cause", "Filter by cause"),
    Key("x", "x", "filter_collectives", "Only collectives and syncs"),
    Key("z", "z", "unfold", "Unfold or fold everything"),
    Key("u", "u", "unified", "Unified or side by side"),
    Key("p", "p", "related('producers')", "Go to what produced the op's inputs"),
    Key("d", "d", "related('consumers')", "Go to what reads the op's results"),
    Key("o", "o", "related('original')", "Go to a recomputed op's original"),
    Key("f", "f", "follow", "Follow the op's parameter from gradient to update"),
    Key("y", "y", "copy", "Copy the op"),
    Key("t", "t", "switch_theme", "Light or dark theme"),
    Key("escape", "Esc", "go_back", "Go back; clear a search or filter", "back"),
    Key("question_mark", "?", "help", "Help", "help"),
    Key("q,ctrl+c", "q", "quit", "Quit", "quit"),
)
VIEW_KEYS = tuple(Key(key, key, f"view('{name}')", f"View: {name}") for key, name in zip("1234567890P", VIEWS))
#: They act on the op under the cursor, also while its details are open.
ON_OP = tuple(key for key in GLOBAL if key.action.startswith(("related", "follow", "copy")))


def bindings(keys: tuple[Key, ...]) -> list[Binding]:
    # Priority bindings run as keys arrive, so a key typed ahead finds the dialog that the one before it opened.
    return [
        Binding(name, key.action, key.hint, show=bool(key.hint) and not at, key_display=key.shown, priority=True)
        for key in keys
        for at, name in enumerate(key.keys.split(","))
    ]
