import pytest

from progdiff.diff.fold import Filter
from progdiff_tui.workspace import Inputs, Workspace
from tests.support.pilot import RECOMPUTE


@pytest.mark.parametrize("keep", [Filter(), Filter(roles=["backward"]), Filter(causes=["recompute"])])
@pytest.mark.parametrize("text", ["MatMul", "adam", "linear_1.w_0", "c_sync_comm", "absent"])
def test_search_finds_the_nearest_admitted_row_from_everywhere(keep, text):
    workspace = Workspace(Inputs(RECOMPUTE), keep, lambda doing: None)
    listing = workspace.comparison.listing(workspace.program)
    names = [
        [name for op in (row.a, row.b) if op for name in (op.type, *op.input_names, *op.output_names)]
        for row in listing.rows
    ]
    matches = [
        at
        for at, row in enumerate(listing.rows)
        if keep.admits(row.entry) and any(text.lower() in name.lower() for name in names[at])
    ]
    for row in range(len(names)):
        for direction in (1, -1):
            nearest = min(matches, key=lambda at: ((at - row) * direction - 1) % len(names), default=None)
            assert listing.find(text, row, direction, listing.admitted(keep) if keep else None) == nearest
