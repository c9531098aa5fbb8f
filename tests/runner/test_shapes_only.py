"""A capture from shapes alone against a real one, and what only it can do."""

import pytest

import progdiff
from tests.support.commands import record_of
from tests.support.paths import SCRIPTS
from tests.support.warm import progdiff as command

LARGE = ("width=256", "length=32")
HUGE = """
import resource, sys, paddle, paddle.distributed as dist
from paddle.nn.functional.flash_attention import flash_attention
dist.init_parallel_env()
net = paddle.nn.Sequential(*(paddle.nn.Linear(2**15, 2**15, bias_attr=False) for _ in range(int(sys.argv[1]))))
optimizer = paddle.optimizer.AdamW(parameters=net.parameters())
if "stage2" in sys.argv:
    model, optimizer, _ = dist.sharding.group_sharded_parallel(net, optimizer, "os_g")
else:
    model = paddle.DataParallel(net)
if "extra" in sys.argv and dist.get_rank() == 1:
    dist.all_reduce(paddle.ones([3]))
for step in range(9):
    heads = model(paddle.randn([2**13, 2**15])).reshape([1, -1, 256, 128]).astype("bfloat16")
    attend = paddle.nn.functional.scaled_dot_product_attention if step % 2 else lambda *qkv: flash_attention(*qkv)[0]
    attend(heads, heads, heads).astype("float32").mean().backward()
    optimizer.step()
    optimizer.clear_grad()
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss < 2**20
"""
MASKED = """
import sys, paddle
from paddle.distributed.fleet.utils import recompute
class Block(paddle.nn.Linear):
    def forward(self, x):
        x = super().forward(x) + paddle.triu(paddle.full([2048, 64], -1.0))
        for _ in range(4):
            x = paddle.nn.functional.gelu(x)
        return x
blocks = paddle.nn.LayerList(Block(64, 64) for _ in range(8))
optimizer = paddle.optimizer.SGD(parameters=blocks.parameters())
for step in range(4):
    x = paddle.randn([2048, 64])
    x.stop_gradient = False
    for block in blocks:
        x = block(x) if "plain" in sys.argv else recompute(block, x, use_reentrant="reentrant" in sys.argv)
    x.mean().backward()
    optimizer.step()
    optimizer.clear_grad()
"""


def capture(folder, python, *arguments):
    done = command("capture", "--python", python, "--out", folder, *arguments, cwd=folder.parent)
    assert done.returncode in (0, 1), done.stderr
    return record_of(folder)


@pytest.mark.parametrize(
    ("ranks", "form"),
    [
        (2, "dp=2"),
        (2, "mp=2 sequence flash bf16"),
        (2, "sharding=2"),
        (2, "dp=2 level=p_g_os"),
        (4, "pp=2 mp=2 dropout"),
    ],
)
def test_it_equals_a_real_capture(tmp_path, paddle3, ranks, form):
    script = ["--ranks", ranks, "--", SCRIPTS / "layered.py", *LARGE, *form.split()]
    real, hollow = capture(tmp_path / "a", paddle3, *script), capture(tmp_path / "b", paddle3, "--shapes-only", *script)
    assert progdiff.diff(tmp_path / "a", tmp_path / "b").same
    assert (hollow["verdict"], hollow["coverage"]) == ("ok", real["coverage"])
    for own, theirs in zip(hollow["ranks"], real["ranks"], strict=True):
        assert real["emulated"] or own["peak_memory_bytes"] == pytest.approx(theirs["peak_memory_bytes"], rel=0.02)


def test_a_job_that_the_machine_cannot_hold_is_refused_and_then_checked(tmp_path, paddle3):
    (tmp_path / "huge.py").write_text(HUGE)
    (tmp_path / "wide.py").write_text("import paddle\npaddle.nn.Linear(2**21, 2**21)\n")
    refused = command("run", "--python", paddle3, "--device", "cpu", "--", "wide.py", cwd=tmp_path)
    assert refused.returncode == 2 and "--shapes-only" in refused.stderr
    record = capture(tmp_path / "job", paddle3, "--shapes-only", "--gpu-memory", "40G", "--", "huge.py", 2)
    assert (record["verdict"], record["coverage"]["verified"], record["fit"]["fits"]) == ("ok", 2, False)
    # Each weight takes 4 GiB, five times over. A matrix of scores would add 32 GiB.
    assert 40 < record["fit"]["peak_bytes"] / 2**30 < 55
    assert "stepped for 2 ranks with shapes only" in command("show", tmp_path / "job").stdout
    assert any("NaNs" in reason for reason in record["not_judged"]) and record["measured"] == {}


def test_shardings_buffers_take_no_real_memory(tmp_path, paddle3):
    (tmp_path / "huge.py").write_text(HUGE)
    record = capture(tmp_path / "job", paddle3, "--shapes-only", "--", "huge.py", 2, "stage2")
    assert record["verdict"] == "ok", record["reason"]


def test_a_collective_of_one_rank_is_found_though_no_rank_waits(tmp_path, paddle3):
    (tmp_path / "huge.py").write_text(HUGE)
    record = capture(tmp_path / "job", paddle3, "--shapes-only", "--", "huge.py", 1, "extra")
    assert record["verdict"] == "hung" and "rank 1 waits in all_reduce (sum) of 3 float32" in record["reason"]
    assert "huge.py:12" in record["reason"]


def test_the_matrix_ranks_what_fits(tmp_path, paddle3):
    flags = ["--python", paddle3, "--shapes-only", "--gpu-memory", "40M", "--switch", "long=length=512"]
    done = command("matrix", *flags, "--", SCRIPTS / "layered.py", *LARGE, "dp=2", cwd=tmp_path)
    said = " ".join(done.stdout.split())
    assert "1. as-written" in said and "too large" in said.partition("1. as-written")[2], done.stdout + done.stderr


def test_both_kinds_of_recompute_are_the_cause_of_their_ops_and_lower_the_estimate(tmp_path, paddle3):
    (tmp_path / "masked.py").write_text(MASKED)
    plain, *recomputed = (
        capture(tmp_path / kind, paddle3, "--shapes-only", "--ranks", 1, "--", "masked.py", kind)
        for kind in ("plain", "reentrant", "hooks")
    )
    for kind, record in zip(("reentrant", "hooks"), recomputed):
        estimate = record["cost"]["peak_bytes"]
        assert estimate < plain["cost"]["peak_bytes"] / 2
        assert estimate == pytest.approx(record["ranks"][0]["peak_memory_bytes"], rel=0.25)
        assert "64  forward ops run again" in command("diff", "plain", kind, cwd=tmp_path).stdout


def test_a_static_script_is_refused(tmp_path, paddle3):
    (tmp_path / "static.py").write_text("import paddle\npaddle.enable_static()\npaddle.static.Executor().run()\n")
    done = command("capture", "--shapes-only", "--python", paddle3, "--out", "job", "--", "static.py", cwd=tmp_path)
    assert done.returncode == 2 and "for eager scripts" in done.stderr
