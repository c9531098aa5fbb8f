from progdiff.runner.hangs import describe, hang_of


def test_of_many_ranks_that_wait_those_that_disagree_are_named_first():
    latest = {rank: {"where": f"waits on ring {rank}", "is_mismatched": rank in (36, 37)} for rank in range(64)}
    assert describe(hang_of("mismatch", latest)).startswith("rank 36 waits on ring 36; rank 37 waits on ring 37; ")
