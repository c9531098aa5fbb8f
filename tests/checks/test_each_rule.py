"""Each rule on a program of a few lines: quiet on the sound one, and right about its faulty twin."""

import pytest

import progdiff
from progdiff.checks.run import all_rules
from progdiff.ir.job import Request
from tests.support.tiny import edited, job

FORWARD = """
    h = matmul_v2(x, w)
    out = elementwise_add(h, b)
    loss = mean(out)
"""
REDUCE_W, REDUCE_B = (f"    {name}@GRAD = c_allreduce_sum({name}@GRAD) ring_id=0\n" for name in "wb")
PLAIN = f"{FORWARD}    backward loss 0.5\n{REDUCE_W}{REDUCE_B}    update w b\n"
MERGED = """
    h = matmul_v2(x, w)
    loss = mean(h)
    backward loss 0.5
    s_sum = elementwise_add(s_sum, w@GRAD)
    O s_step = increment(s_step)
    one_left = elementwise_mod(s_step, s_k)
    one_cond = equal(one_left, s_zero)
    conditional_block(Cond=one_cond)
        s_sum = c_allreduce_sum(s_sum) ring_id=0
        s_sum = scale(s_sum) scale=0.25
        ParamOut=w = sgd(Param=w, Grad=s_sum, LearningRate=s_rate)
        s_sum = fill_constant() value=0.0
"""
FUSED = f"""{FORWARD}
    Output=w@GRAD b@GRAD, FusedOutput=fused = coalesce_tensor(Input=w b)
    backward loss 0.5
    fused = c_allreduce_sum(fused) ring_id=0 use_calc_stream=False
    w@GRAD b@GRAD = depend(w@GRAD b@GRAD, Dep=fused)
    update w b
"""
BY_HAND = edited(
    PLAIN,
    REDUCE_W,
    """    w@GRAD = c_sync_calc_stream(w@GRAD)
    w@GRAD = c_reduce_sum(w@GRAD) root_id=0 use_calc_stream=False
    w@GRAD = c_sync_comm_stream(w@GRAD) ring_id=0
    w@GRAD = c_broadcast(w@GRAD) root=0 use_calc_stream=True
""",
).replace("root=0 use_calc_stream=True", "root=0 use_calc_stream=True\n    seen = relu(w@GRAD)")
SPLIT = """
    i = c_identity(x) ring_id=0
    up = matmul_v2(i, w1)
    part = matmul_v2(up, w2)
    total = mp_allreduce_sum(part) ring_id=0
    act = relu(total)
    loss = mean(act)
    backward loss
"""
UPDATE_SPLIT = "    update w1 w2\n"
CLIPPED = f"""{SPLIT}
    O one_a = squared_l2_norm(w1@GRAD)
    one_b = squared_l2_norm(w2@GRAD)
    one_sum = sum(one_a one_b)
    one_sum = c_allreduce_sum(one_sum) ring_id=0
    one_norm = sqrt(one_sum)
    w1@GRAD = elementwise_div(w1@GRAD, one_norm)
    w2@GRAD = elementwise_div(w2@GRAD, one_norm)
{UPDATE_SPLIT}"""
SCALED = f"""{SPLIT}
    O w1@GRAD w2@GRAD, FoundInfinite=one_flag = check_finite_and_unscale(w1@GRAD w2@GRAD, Scale=s_scale)
    one_flag = c_allreduce_max(one_flag) ring_id=0
    w1@GRAD w2@GRAD = update_loss_scaling(w1@GRAD w2@GRAD, FoundInfinite=one_flag)
{UPDATE_SPLIT}"""
LOCAL = """
    h = matmul_v2(x, w)
    loss = mean(h)
    backward loss
    update w
    s_step = increment(s_step)
    one_left = elementwise_mod(s_step, s_k)
    one_cond = equal(one_left, s_zero)
    conditional_block(Cond=one_cond)
        w = elementwise_sub(w@SNAPSHOT, w)
        w = c_allreduce_sum(w) ring_id=0
        w = scale(w) scale=0.5
        w = elementwise_sub(w@SNAPSHOT, w)
        w@SNAPSHOT = assign(w)
"""
RECOMPUTED = """
    one_seed = seed() seed=0
    d = dropout(x, Seed=one_seed) dropout_prob=0.5
    n, MeanOut=s_mean = batch_norm(d, Mean=s_mean) use_global_stats=True
    B d.subprog_0 = dropout(x, Seed=one_seed) dropout_prob=0.5
    MeanOut=s_mean, Y=n.subprog_0 = batch_norm(d.subprog_0, Mean=s_mean) use_global_stats=True
"""
SENDER = "send_v2(x) ring_id=0 peer=1\ny = recv_v2() ring_id=0 peer=1 out_shape=[8,8]"
RECEIVER = "z = recv_v2() ring_id=0 peer=0 out_shape=[8,8]\nsend_v2(x) ring_id=0 peer=0"
HALVES = edited(
    PLAIN,
    "update w b",
    "O first = scale(w@GRAD) scale=0.5\n    second = scale(w@GRAD) scale=0.5\n"
    "    w@GRAD = sum(first second)\n    update w b",
)
ALONG_SAMPLES = edited(SPLIT + UPDATE_SPLIT, "part = matmul_v2(up,", "s = softmax(up) axis=0\n    part = matmul_v2(s,")
SLOPED = edited(PLAIN, "loss = mean(out)", "act = leaky_relu(out) alpha=0.1\n    loss = mean(act)")
REPEATED = edited(SLOPED, "    backward loss", "    B act.subprog_0 = leaky_relu(out) alpha=0.1\n    backward loss")
OPTIONS = {"start": {"s_k": 4.0}, "split": {0: "w1 w2"}}
#: The rule, the sound program, and an edit that every rank gets.
EDITS = [
    ("gradient-not-synchronised", PLAIN, REDUCE_W, ""),
    ("gradient-synchronised-early", PLAIN, f"    backward loss 0.5\n{REDUCE_W}", f"{REDUCE_W}    backward loss 0.5\n"),
    ("gradient-reduction", PLAIN, REDUCE_W, REDUCE_W * 2),
    ("gradient-scale", PLAIN, "loss 0.5", "loss 1"),
    ("gradient-scale", PLAIN, "update w b", "O w@GRAD = sum(w@GRAD w@GRAD)\n    update w b"),
    ("gradient-scale", HALVES, "second = scale(w@GRAD) scale=0.5", "second = scale(w@GRAD) scale=1.5"),
    (
        "gradient-reduction",
        PLAIN,
        "update w b",
        "O n = gaussian_random() seed=0\n    w@GRAD = sum(w@GRAD n)\n    update w b",
    ),
    ("gradient-reduction", PLAIN, "update w b", "O w@GRAD = dropout(w@GRAD) dropout_prob=0.5\n    update w b"),
    ("placement", ALONG_SAMPLES, "axis=0", "axis=-1"),
    ("placement", ALONG_SAMPLES, "softmax(up) axis=0", "fused_rms_norm_ext(up)"),
    ("update-mismatch", PLAIN, "update w b", "update w b\n    w = gaussian_random() seed=0"),
    ("missing-update", PLAIN, "update w b", "update w"),
    ("ring-setup", PLAIN, "ring_id=0", "ring_id=7"),
    ("op-role", PLAIN, "update w b", "update w\n    B b = sgd(Param=b, Grad=b@GRAD)"),
    ("read-before-write", PLAIN, "(h, b)", "(fc_0.tmp_0, b)"),
    ("gradient-merge", MERGED, "value=0.0", "value=1.0"),
    ("conditional-collective", MERGED, "equal(one_left, s_zero)", "equal(loss, s_zero)"),
    ("fused-buffer-dependency", FUSED, "w@GRAD b@GRAD = depend(w@GRAD b@GRAD, Dep=fused)", ""),
    ("fused-parameter-detached", FUSED, "(Input=w b)", "(Input=w b) detached=['w']"),
    ("stream-sync", BY_HAND, "w@GRAD = c_sync_comm_stream(w@GRAD) ring_id=0", ""),
    ("stream-sync", BY_HAND, "w@GRAD = c_sync_calc_stream(w@GRAD)", ""),
    ("placement", SPLIT + UPDATE_SPLIT, "relu(total)", "relu(part)"),
    ("global-norm", CLIPPED, "one_sum = c_allreduce_sum(one_sum) ring_id=0", ""),
    ("overflow-flag", SCALED, "one_flag = c_allreduce_max(one_flag) ring_id=0", ""),
    ("localsgd", LOCAL, "scale=0.5", "scale=1.0"),
    ("value-mismatch", REPEATED, "subprog_0 = leaky_relu(out) alpha=0.1", "subprog_0 = leaky_relu(out) alpha=0.2"),
    ("update-operands", PLAIN, "update w b", "O w@GRAD = flip(w@GRAD) axis=[0]\n    update w b"),
    ("update-operands", PLAIN, "update w b", "O w@GRAD = round(w@GRAD)\n    update w b"),
    ("update-operands", MERGED, "scale=0.25", "scale=0.2"),
    ("recompute-random", RECOMPUTED, "subprog_0 = dropout(x, Seed=one_seed)", "subprog_0 = dropout(x)"),
    ("recompute-stateful", RECOMPUTED, "use_global_stats=True", "use_global_stats=False"),
]
#: The rule, the sound program of each rank, and an edit that only the last gets.
ON_ONE_RANK = [
    ("collective-mismatch", [PLAIN, PLAIN], REDUCE_B, ""),
    ("send-recv-mismatch", [SENDER, RECEIVER], "[8,8]", "[8,4]"),
    ("value-mismatch", [SLOPED, SLOPED], "alpha=0.1", "alpha=0.2"),
    ("wait-cycle", [SENDER, RECEIVER], RECEIVER, "\n".join(RECEIVER.splitlines()[::-1])),
]
IN_STARTUP = [
    ("replica-initialisation", "w = c_broadcast(w) ring_id=0 root=0", ""),
    ("replica-initialisation", "seed=0\nw = c_broadcast(w) ring_id=0 root=0", "seed=10{rank}"),
    ("uninitialised-state", "s_rate = fill_constant() value=0.1", ""),
    ("update-mismatch", "value=0.1", "value=0.1{rank}"),
]
REQUESTS = [
    ("strategy-not-applied", [PLAIN], {"data_parallel": {}}, {"recompute": {}}),
    ("pipeline-schedule", [SENDER, RECEIVER], *({"pipeline": {"stages": 2, "accumulate_steps": n}} for n in (2, 1))),
]
PEERS = {"step": 1, "ranks": [0, 1], "line": None}
MEASUREMENTS = {
    "data-split": {"measured": {"peers_inputs": PEERS}},
    "dropout-masks": {"measured": {"same_dropout_masks": PEERS}},
    "optimizer-state": {"measured": {"stale_master_weights": ["w"]}},
    "checkpoint": {"measured": {"incomplete_checkpoint": {"step": 1, "line": None, "missing": ["w"]}}},
    "uneven-passes": {"measured": {"uneven_passes": {"step": 3, "passes": 1, "usual": 2, "divisor": 2}}},
    "kept-state": {"measured": {"other_modes": {"step": 1, "layer": "", "ranks": [0]}}},
    "memory-growth": {"measured": {"memory_growth": {"rank": 0, "steps": 8, "bytes_per_step": 4096, "kept_by": None}}},
    "late-ops": {"measured": {"late_ops": {"count": 3, "first": "scale", "line": None}}},
    "own-branch": {"provoked": [{"line": "train.py:3", "seen": "the job hung"}]},
    "evaluation": {"evaluation": {"equal": False, "summary": "one sample counts twice"}},
    "restart": {"resume": {"equal": False, "summary": "a restart fails"}},
    "replica-drift": {"measured": {"drift": {"step": 2, "parameters": ["w"], "ranks": [0, 1]}}},
    "parameter-never-moves": {
        "measured": {"unmoved": [{"parameter": "w", "ranks": [0], "updates": 3, "reason": "cut off"}]}
    },
    "not-finite": {"measured": {"not_finite": {"step": 2, "ranks": [1], "tensor": "loss"}}},
    "identical-shards": {"measured": {"identical_shards": ["w"]}},
    "unused-collective": {"measured": {"unused_collectives": ["all_reduce at train.py:3"]}},
    "skipped-batch": {"measured": {"skipped_batch": {"step": 2, "line": None, "ranks": [1]}}},
    "replicated-input": {"measured": {"replicated_input": {"step": 1, "input": 1, "ranks": [0, 1]}}},
    "hang": {"status": "hung", "reason": "rank 0 waits for rank 1"},
    "run-incomplete": {"status": "interrupted", "steps": 12},
    "run-failed": {"status": "crashed", "reason": "rank 0: ValueError"},
    "equivalence": {"equivalence": {"equal": False, "summary": "departs at step 1"}},
    "strategy-switched-off": {"strategies": {"switched_off": {"amp": ["use_pure_fp16"]}}},
}


def rules_broken_by(*texts, **options):
    return {finding.rule for finding in progdiff.check(job(*texts, **OPTIONS, **options)).findings}


@pytest.mark.parametrize(("rule", "text", "old", "new"), EDITS, ids=[row[0] for row in EDITS])
def test_an_edit_on_every_rank(rule, text, old, new):
    assert rules_broken_by(text) == set()
    assert rule in rules_broken_by(edited(text, old, new))


@pytest.mark.parametrize(("rule", "texts", "old", "new"), ON_ONE_RANK, ids=[row[0] for row in ON_ONE_RANK])
def test_an_edit_on_one_rank(rule, texts, old, new):
    assert rules_broken_by(*texts) == set()
    assert rule in rules_broken_by(texts[0], edited(texts[1], old, new))


@pytest.mark.parametrize(("rule", "old", "new"), IN_STARTUP)
def test_an_edit_of_the_startup_program(rule, old, new):
    (finding,) = progdiff.check(job(PLAIN, edit_startup=lambda text: edited(text, old, new))).errors
    assert finding.rule == rule


@pytest.mark.parametrize(("rule", "texts", "met", "unmet"), REQUESTS, ids=[row[0] for row in REQUESTS])
def test_a_request(rule, texts, met, unmet):
    assert rule not in rules_broken_by(*texts, request=Request(met, "the test"))
    assert rule in rules_broken_by(*texts, request=Request(unmet, "the test"))


@pytest.mark.parametrize("rule", MEASUREMENTS)
def test_a_measurement(rule):
    assert rules_broken_by(PLAIN, run={"status": "trained"}) == set()
    (finding,) = progdiff.check(job(PLAIN, run=MEASUREMENTS[rule])).findings
    assert (finding.rule, finding.evidence) == (rule, "measured")


def test_an_all_reduce_that_only_some_steps_run():
    condition = "O s_step = increment(s_step)\n    one_cond = equal(s_step, s_zero)\n"
    condition += "    conditional_block(Cond=one_cond)\n"
    assert "gradient-not-synchronised" in rules_broken_by(edited(PLAIN, REDUCE_W, f"    {condition}    {REDUCE_W}"))


def test_an_update_under_a_condition_of_each_rank_s_own():
    update = "O one_cond = equal(loss, s_zero)\n    conditional_block(Cond=one_cond)\n        update w b"
    assert "update-mismatch" in rules_broken_by(edited(PLAIN, "update w b", update))


def test_no_rule_is_left_out():
    assert {row[0] for row in EDITS + ON_ONE_RANK + IN_STARTUP + REQUESTS} | set(MEASUREMENTS) == set(all_rules())


def test_a_parameter_that_comes_back_in_its_owner_s_buffer_needs_no_update_here():
    shared = f"Output=w b, FusedOutput=fused = coalesce_tensor(Input=w b) copy_data=True\n{PLAIN}".strip()
    owner = f"    {shared}\n    fused = c_broadcast(fused) ring_id=0 root=0"
    other = edited(owner, "update w b", "update w")
    assert "missing-update" not in {finding.rule for finding in progdiff.check(job(owner, other)).findings}
    assert "missing-update" in {finding.rule for finding in progdiff.check(job(other, other)).findings}


def test_a_factor_that_a_constant_on_the_loss_leaves_open_is_told_both_ways():
    weighted = edited(PLAIN, "backward loss 0.5", "loss_own = scale(loss) scale=0.125\n    backward loss_own")
    (finding,) = progdiff.check(job(weighted)).errors
    assert "at 0.25 times their average, or at 2 times if" in finding.what
