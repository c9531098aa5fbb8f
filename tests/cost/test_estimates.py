import json

import pytest

from progdiff.cost.estimate import ASSUMED_BATCH, cost_of
from progdiff.ir.job import Job, Request
from progdiff.report.cost_report import cost_lines
from tests.support import tiny
from tests.support.paths import FIXTURES, SAMPLES

#: Of an 8×8 tensor, which is what a tiny program's variables are.
BYTES = 256
TRAINING = """
    h = matmul_v2(x, w1)
    y = matmul_v2(h, w2)
    loss = mean(y)
    backward loss
    update w1 w2
"""
OPEN_BATCH = dict.fromkeys(("x", "h", "y"), (-1, 8))


def estimate(text, shapes=None, **fields):
    program = tiny.program(text, shapes=shapes)
    return cost_of(Job([program], "tiny", **fields), program)


def told(text, shapes=None, **fields):
    program = tiny.program(text, shapes=shapes)
    return " ".join(line.text for line in cost_lines([(Job([program], "tiny", **fields), program)]))


def chain(op, length):
    return "\n".join(f"t{at + 1} = {op}(t{at})" for at in range(length))


def test_a_tensor_is_freed_after_its_last_reader():
    assert estimate(chain("erf", 20)).peak_bytes == estimate(chain("erf", 4)).peak_bytes == 3 * BYTES


@pytest.mark.parametrize("text", [chain("relu", 6), "t = erf(x)\n" + "t = erf(t)\n" * 5])
def test_an_op_in_place_takes_no_more_memory(text):
    assert estimate(text).peak_bytes == 2 * BYTES


def test_an_op_is_not_in_place_if_its_input_is_read_later():
    assert estimate("h = erf(x)\ny = relu(h)\nz = matmul_v2(h, y)").peak_bytes == 4 * BYTES


@pytest.mark.parametrize(("op", "is_kept"), [("elementwise_add", False), ("elementwise_mul", True)])
def test_an_operand_whose_contents_are_never_read_is_not_kept_for_backward(op, is_kept):
    cost = estimate(f"h = matmul_v2(x, w)\ny = {op}(x, h)\nu = erf(y)\nv = erf(u)\nloss = mean(v)\nbackward loss")
    (held,) = [found for found in cost.memory.allocations if cost.flow.name[found.value] == "h"]
    assert (cost.flow.ops[held.end].phase == "backward") == is_kept


def test_the_parts_add_up_to_the_peak():
    cost = estimate(TRAINING)
    assert sum(cost.parts.values()) == cost.peak_bytes == sum(size for _, size in cost.memory.at_peak)
    assert (cost.parts["parameters"], cost.parts["gradients"]) == (2 * BYTES, BYTES)


def test_arithmetic_counts_each_product_and_each_gradient_that_is_made():
    # Two forward, both gradients of the second, and the weight's alone of the first.
    assert estimate(TRAINING).flops == 5 * 2 * 8**3


def test_an_open_batch_is_assumed_aloud_or_given():
    assumed, given = estimate(TRAINING, OPEN_BATCH), estimate(TRAINING, OPEN_BATCH, batch_size=10 * ASSUMED_BATCH)
    assert given.flops == 10 * assumed.flops
    assert given.parts["activations"] > 5 * assumed.parts["activations"]
    assert "batch 8 assumed" in told(TRAINING, OPEN_BATCH)
    assert "batch 80)" in told(TRAINING, OPEN_BATCH, batch_size=80)


def test_an_open_dimension_after_a_reshape_is_not_the_batch():
    cost = estimate("h = reshape2(x)\ny = matmul_v2(h, w)", {"x": (-1, 5, 8), "h": (-1, 8), "y": (-1, 8)}, batch_size=3)
    assert cost.flops == 2 * (3 * 5) * 8 * 8


def test_what_is_unknown_is_named():
    shapes = {"x": (-1, -1, 8), "y": (-1, -1, 8)}
    assert "not counted: 2 tensors of unknown shape (x, y) and the arithmetic of matmul_v2" in told(
        "y = matmul_v2(x, w)", shapes
    )


@pytest.mark.parametrize(("schedule", "in_flight"), [("1F1B", [2, 1]), ("F-then-B", [4, 4])])
def test_a_stage_holds_the_activations_of_each_micro_batch_in_flight(jobs, schedule, in_flight):
    request = Request({"pipeline": {"accumulate_steps": 4, "schedule_mode": schedule}}, "the test")
    job = Job(jobs["mlp/pipeline"].programs, "pipeline", request=request)
    costs = [cost_of(job, job.program("main", rank)) for rank in (0, 1)]
    assert [cost.setting.in_flight for cost in costs] == in_flight
    assert max(found.copies for found in costs[0].memory.allocations) == in_flight[0]


def test_gradient_merge_sends_as_much_for_each_update_as_the_baseline(jobs):
    baseline, merged = (cost_of(job, job.programs[0]) for job in (jobs["mlp/baseline"], jobs["mlp/gm"]))
    assert baseline.bytes_per_update == merged.bytes_per_update == baseline.parts["parameters"]


def test_the_diff_has_both_sides_costs(cli):
    found = json.loads(cli(FIXTURES / "gm.txt", FIXTURES / "gm_recompute.txt", "--format", "json")[1])
    before, after = (found["programs"][0]["summary"][side]["cost"] for side in "ab")
    assert before["batch_size"] == after["batch_size"] == 8
    assert 1.25 < after["flops"] / before["flops"] < 1.4
    assert sum(after["parts"].values()) == after["peak_bytes"]


def test_a_measured_peak_stands_beside_the_estimate(cli):
    assert "measured peak" in cli("show", SAMPLES / "v1" / "runs" / "gm")[1]


def test_the_table_of_variants_has_costs(cli, built):
    out = cli("diff", *(built[f"mlp/{variant}"] for variant in ("baseline", "gm", "gm+recompute")))[1]
    assert all(column in out for column in ("est. peak", "arithmetic", "sent/update"))


@pytest.mark.parametrize("size", ["0", "-3", "many"])
def test_a_bad_batch_size_is_refused(cli, size):
    status, _, error = cli("show", FIXTURES / "gm.txt", "--batch-size", size)
    assert (status, "--batch-size" in error) == (2, True)


@pytest.mark.parametrize(
    ("op", "shapes", "flops"),
    [
        ("flash_attn(q=q, k=k, v=k)", {"q": (2, 8, 4, 16), "k": (2, 32, 4, 16)}, 2 * 2 * (2 * 4 * 8 * 32 * 16)),
        ("fused_feedforward(q, Linear1Weight=w1, Linear2Weight=w2)", {"q": (2, 4, 8)}, 2 * 2 * (2 * 4 * 8 * 8)),
    ],
)
def test_the_products_inside_a_fused_op_are_counted(op, shapes, flops):
    assert estimate(f"y = {op}", shapes).flops == flops
