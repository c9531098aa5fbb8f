"""The transfer functions, and the faults that they find in split layers."""

import re

import pytest

import progdiff
from tests.support.tiny import edited, job

SPLIT_MLP = """
    h = matmul_v2(x, w0)
    i = c_identity(h) ring_id=0
    up = matmul_v2(i, w1)
    act = relu(up)
    part = matmul_v2(act, w2)
    total = mp_allreduce_sum(part) ring_id=0
    out = elementwise_add(total, b2)
    loss = mean(out)
    backward loss
    update w0 w1 w2 b2
"""
SEQUENCE = """
    h = layer_norm(x, b0)
    all = c_allgather(h) ring_id=0
    up = matmul_v2(all, w1)
    part = matmul_v2(up, w2)
    own = c_reducescatter(part) ring_id=0
    loss = mean(own)
    backward loss 0.5
    b0@GRAD = c_allreduce_sum(b0@GRAD) ring_id=0
    update b0 w1 w2
"""
EXPERTS = """
    h = matmul_v2(x, w0)
    sent = alltoall(h) ring_id=0
    served = matmul_v2(sent, w1)
    home = alltoall(served) ring_id=0
    loss = mean(home)
    backward loss 0.5
    w0@GRAD = c_allreduce_sum(w0@GRAD) ring_id=0
    update w0 w1
"""
DATA_PARALLEL = """
    h = matmul_v2(x, w)
    loss = mean(h)
    backward loss 0.5
    w@GRAD = c_allreduce_sum(w@GRAD) ring_id=0
    update w
"""
ALL_REDUCE = "w@GRAD = c_allreduce_sum(w@GRAD) ring_id=0"
SPELLED_NORM = """one_mean = reduce_mean(up) dim=[0,1]
    one_inverse = rsqrt(one_mean)
    act = elementwise_mul(up, one_inverse)"""
SPELLED_SOFTMAX = """one_most = reduce_max(up) dim=[0,1]
    lower = elementwise_sub(up, one_most)
    act = exp(lower)"""
SPLITS = {SPLIT_MLP: "w1 w2", SEQUENCE: "w1 w2", EXPERTS: "w1", DATA_PARALLEL: ""}


def checked(text, old="", new=""):
    return progdiff.check(job(edited(text, old, new), split={0: SPLITS[text]}))


def placements(result):
    main = result.job.programs[0]
    return {name: told for op in main.live_ops() for name, told in result.placements(main, op).items()}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            SPLIT_MLP,
            {
                "h": "replicated",
                "up": "split (dim 1)",
                "act": "split (dim 1)",
                "part": "partial",
                "total": "replicated",
            },
        ),
        (SPLIT_MLP, {"i@GRAD": "partial", "h@GRAD": "replicated", "w1@GRAD": "split", "b2@GRAD": "replicated"}),
        (SEQUENCE, {"h": "sharded by sample", "all": "replicated", "own": "sharded by sample", "all@GRAD": "partial"}),
        (EXPERTS, {"sent": "sharded by expert", "home": "sharded by sample", "w1@GRAD": "split"}),
        (DATA_PARALLEL, {"h": "sharded by sample", "w@GRAD": "replicated"}),
    ],
)
def test_sound_layouts_are_followed_and_verified(text, expected):
    result = checked(text)
    assert (result.findings, result.coverage.unverified) == ([], {})
    assert placements(result).items() >= expected.items()


@pytest.mark.parametrize(
    ("op", "placed"),
    [
        ("scale(part) scale=2.0", "partial"),
        ("reshape2(part)", "partial"),
        ("slice(part)", "partial"),
        ("sum(part, part)", "partial"),
        ("elementwise_mul(part, h)", "partial"),
        ("elementwise_div(part, h)", "partial"),
        ("reduce_sum(part)", "partial"),
        ("reduce_mean(part)", "partial"),
        ("shape(part)", "replicated"),
        ("reduce_max(w1)", "partial max"),
        ("c_concat(act) ring_id=0", "replicated"),
        ("c_split(h) ring_id=0", "sliced (dim 1)"),
        ("my_own_op(part)", "unknown"),
    ],
)
def test_transfer_functions(op, placed):
    assert placements(checked(SPLIT_MLP, "    total =", f"    probe = {op}\n    total ="))["probe"] == placed


@pytest.mark.parametrize(
    ("text", "old", "new", "words", "op"),
    [
        (SPLIT_MLP, "mp_allreduce_sum(part) ring_id=0", "relu(part)", "only its part of this sum", "matmul_v2"),
        (SPLIT_MLP, "c_identity(h) ring_id=0", "relu(h)", "only its part of this gradient", "matmul_v2_grad"),
        (SPLIT_MLP, "mp_allreduce_sum", "c_allreduce_max", "combined with max", "c_allreduce_max"),
        (SPLIT_MLP, "elementwise_add(total, b2)", "mp_allreduce_sum(total) ring_id=0", "again", "mp_allreduce_sum"),
        (SPLIT_MLP, "relu(up)", "softmax(up)", "needs a whole input", "softmax"),
        (SPLIT_MLP, "relu(up)", "cumsum(up) axis=1", "needs a whole input", "cumsum"),
        (SPLIT_MLP, "act = relu(up)", SPELLED_NORM, "only its part of this sum", "reduce_mean"),
        (SPLIT_MLP, "act = relu(up)", SPELLED_SOFTMAX, "only its part of this sum", "reduce_max"),
        (DATA_PARALLEL, "update", "O w@GRAD = sum(w@GRAD x)\n    update", "by its own data", "sum"),
        (
            DATA_PARALLEL,
            "c_allreduce_sum(w@GRAD)",
            "c_reduce_sum(w@GRAD)",
            "without being sent the sum",
            "c_reduce_sum",
        ),
        (
            DATA_PARALLEL,
            "update w",
            "update w\n    w = c_allreduce_sum(w) ring_id=0",
            "not leave a parameter at the mean",
            "c_allreduce_sum",
        ),
        (
            SPLIT_MLP,
            "part = matmul_v2(act, w2)",
            "raw = matmul_v2(act, w2)\n    part = elementwise_add(raw, b2)",
            "once for each rank",
            "elementwise_add",
        ),
        (SPLIT_MLP, "update", "w1@GRAD = c_allreduce_sum(w1@GRAD)\n    update", "as if they were", "c_allreduce_sum"),
        (SEQUENCE, "b0@GRAD = c_allreduce_sum(b0@GRAD) ring_id=0", "", "left partial", "sgd"),
        (EXPERTS, "update", "w1@GRAD = c_allreduce_sum(w1@GRAD)\n    update", "as if they were", "c_allreduce_sum"),
        (DATA_PARALLEL, "update", "w@GRAD = scale(w@GRAD) scale=0.0\n    update", "multiplied by zero", "scale"),
        (DATA_PARALLEL, "update", "w@GRAD = scale(w@GRAD) scale=0.5\n    update", "0.5 times their average", "scale"),
        (DATA_PARALLEL, "c_allreduce_sum", "c_allreduce_avg", "0.5 times their average", "fill_constant"),
        (DATA_PARALLEL, "update", "O w@GRAD = elementwise_mul(w@GRAD, loss)\n    update", "own", "elementwise_mul"),
    ],
)
def test_a_fault_is_named_at_the_op_that_made_it(text, old, new, words, op):
    result = checked(text, old, new)
    assert [found.places[0].op.type for found in result.errors if words in found.what] == [op]
    assert result.coverage.unverified


@pytest.mark.parametrize(
    ("seed", "lines"),
    [
        ("1", ["w@GRAD = c_allreduce_avg(w@GRAD) ring_id=0"]),
        ("1", ["w@GRAD = scale(w@GRAD) scale=0.5", ALL_REDUCE]),
        ("1", [ALL_REDUCE, "w@GRAD = scale(w@GRAD) scale=0.5"]),
        ("0.5", ["own = c_reducescatter(w@GRAD) ring_id=0", "w@GRAD = c_allgather(own) ring_id=0"]),
        ("0.5", ["w@GRAD = c_reduce_sum(w@GRAD) root_id=1", "w@GRAD = c_broadcast(w@GRAD) root=1"]),
        ("0.5", [ALL_REDUCE, "F loss_of_all = c_allreduce_sum(loss) ring_id=0"]),
        ("0.5", [ALL_REDUCE, "F other = matmul_v2(x, w_frozen)"]),
    ],
)
def test_every_sound_way_to_average_is_verified(seed, lines):
    result = checked(DATA_PARALLEL, f"0.5\n    {ALL_REDUCE}", "\n    ".join([seed, *lines]))
    assert (result.findings, result.coverage.parameters, result.coverage.verified) == ([], 1, 1)


def test_two_models_in_one_program():
    second = re.sub(r"\b(w|h|loss)\b", r"\g<1>2", DATA_PARALLEL)
    result = progdiff.check(job(DATA_PARALLEL + second.replace("    h2 =", "    F h2 =")))
    assert (result.errors, result.coverage.verified) == ([], 2)


def test_an_all_reduce_over_the_wrong_group_of_a_hybrid():
    summed = "".join(f"{name}@GRAD = c_allreduce_sum({name}@GRAD) ring_id=1\n    " for name in ("w0", "w1", "w2", "b2"))
    hybrid = edited(SPLIT_MLP, "backward loss\n    ", f"backward loss 0.5\n    {summed}")
    layout = {"rings": {0: [[0, 1], [2, 3]], 1: [[0, 2], [1, 3]]}, "split": {0: "w1 w2"}}
    sound = progdiff.check(job(hybrid, **layout))
    assert (sound.findings, sound.coverage.verified) == ([], 4)
    assert placements(sound)["part"] == "partial on ring 0, sharded by sample on ring 1"
    faulty = progdiff.check(job(edited(hybrid, "(part) ring_id=0", "(part) ring_id=1"), **layout))
    assert faulty.errors[0].places[0].op.type == "mp_allreduce_sum"
    # All but the first rank of a split only make room for its batch.
    given = "    x = c_broadcast(x) ring_id=0 root=0" + hybrid
    shared = progdiff.check(job(given, "    x = fill_constant() value=0.0\n" + given, **layout))
    assert (shared.findings, shared.coverage.verified) == ([], 4)


def test_an_unknown_op_on_a_gradient_is_named_and_is_no_error():
    result = checked(DATA_PARALLEL, "update", "O w@GRAD = my_own_op(w@GRAD)\n    update")
    assert result.findings == []
    coverage = progdiff.to_json(result)["coverage"]
    assert [assumption["name"] for assumption in coverage.pop("assumptions")] == ["own-batches"]
    assert coverage == {
        "parameters": 1,
        "verified": 0,
        "unverified": [{"name": "w", "reason": "its gradient passes my_own_op, an op that progdiff does not know"}],
    }


def test_what_a_run_has_recorded_is_no_assumption():
    run = {"measured": {"data": {"batches": [[0], [1]]}}}
    assert list(progdiff.check(job(DATA_PARALLEL)).coverage.assumptions) == ["own-batches"]
    assert progdiff.check(job(DATA_PARALLEL, run=run)).coverage.assumptions == {}


def test_a_constant_on_the_loss_is_reported_as_an_assumption():
    result = checked(DATA_PARALLEL, "loss = mean(h)", "one_mean = mean(h)\n    loss = scale(one_mean) scale=0.3")
    assert (result.coverage.verified, list(result.coverage.assumptions)) == (1, ["own-batches", "loss-weight"])


def test_an_op_with_no_rule_makes_a_shard_unknown():
    result = checked(SPLIT_MLP, "relu(up)", "cumprod(up) dim=1")
    assert (result.findings, placements(result)["act"], result.coverage.verified) == ([], "unknown", 0)
    assert "no rule for cumprod" in result.coverage.unverified["w1"]


@pytest.mark.parametrize(("axes", "placed"), [("[0]", "sliced (dim 0)"), ("[0,1]", "varying")])
def test_ranks_that_slice_at_different_places(axes, placed):
    probe = f"    probe = slice(h) axes={axes} starts=[{{rank}}]\n    total ="
    texts = [edited(SPLIT_MLP, "    total =", probe)]
    assert placements(progdiff.check(job(*texts, split={0: "w1 w2"})))["probe"] == placed


@pytest.mark.parametrize("rest", ["loss = scale(one_penalty) scale=1.0", "loss = elementwise_add(one_m, one_penalty)"])
@pytest.mark.parametrize(("share", "rules"), [(0.5, set()), (1.0, {"gradient-scale"})])
def test_a_penalty_that_is_the_mean_of_the_ranks_means(rest, share, rules):
    penalty = f"""one_m = mean(out)
    one_own = mean(up)
    one_sum = mp_allreduce_sum(one_own) ring_id=0
    one_penalty = scale(one_sum) scale={share}
    {rest}"""
    result = checked(SPLIT_MLP, "loss = mean(out)", penalty)
    assert {finding.rule for finding in result.errors if "w1" in finding.variables} == rules
    assert ("w1" in result.coverage.unverified) == bool(rules)


def test_the_factor_of_a_mean_over_ranks_counts_once_when_something_is_divided_by_it():
    norm = """one_own = mean(up)
    one_sum = mp_allreduce_sum(one_own) ring_id=0
    one_mean = scale(one_sum) scale=0.5
    one_error = mean(out)
    loss = elementwise_div(one_error, one_mean)"""
    result = checked(SPLIT_MLP, "loss = mean(out)", norm)
    assert (result.findings, result.coverage.unverified) == ([], {})
