"""Each matcher on programs of a few lines."""

import pytest

import progdiff
from tests.support.tiny import edited, job, program

MODEL = """
    one_factor = fill_constant() value=2.0
    h = matmul_v2(x, w)
    g = elementwise_mul(h, one_factor)
    out = elementwise_add(g, b)
    loss = mean(out)
    backward loss
    w@GRAD = c_allreduce_sum(w@GRAD) ring_id=0
    b@GRAD = c_allreduce_sum(b@GRAD) ring_id=0
    update w b
    c_sync_calc_stream()
"""
FUSED = """Output=w@GRAD b@GRAD, FusedOutput=fused = coalesce_tensor(Input=w@GRAD b@GRAD) copy_data=True
    fused = c_allreduce_sum(fused) ring_id=0"""


@pytest.mark.parametrize(
    ("old", "new", "op_type", "expected"),
    [
        ("g", "g", "matmul_v2", ("same", "exact")),
        ("(x, w)", "(x, w) trans_y=True", "matmul_v2", ("changed", "shared tensors")),
        ("value=2.0", "value=3.0", "fill_constant", ("changed", "consumers")),
        ("g", "g", "c_sync_calc_stream", ("same", "position")),
        ("\n".join(MODEL.splitlines()[7:9]).strip(), FUSED, "c_allreduce_sum", ("fused", "payload")),
    ],
)
def test_a_matcher_pairs_what_it_is_for(old, new, op_type, expected):
    (found,) = progdiff.diff(program(MODEL), program(edited(MODEL, old, new))).programs
    assert next((entry.status, entry.matcher) for entry in found.entries if entry.op.type == op_type) == expected


@pytest.mark.parametrize("odd_rank", [0, 1, 2])
def test_one_rank_s_change_is_not_hidden_by_ranks_that_are_alike(odd_rank):
    rings, text = {0: [[0, 1, 2]]}, "y = matmul_v2(x, w)"

    def edit(startup):
        return startup.replace("nranks=3", "nranks=4") if f"rank={odd_rank}" in startup else startup

    found = progdiff.diff(job(text, rings=rings), job(text, rings=rings, edit_startup=edit))
    assert [(one.b.name, one.b.rank) for one in found.programs if one.counts["changed"]] == [("startup", odd_rank)]
