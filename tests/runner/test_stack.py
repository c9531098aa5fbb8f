"""What the suites of today ask for: context parallelism, commands of their own, and kernels that only GPUs have."""

import pytest

from tests.support.commands import record_of
from tests.support.paths import SCRIPTS
from tests.support.warm import progdiff as command

pytestmark = pytest.mark.paddle
TRAINING = """
import paddle, paddle.distributed as dist
from paddle.incubate.nn import functional as fused
dist.init_parallel_env()
paddle.seed(1)
layers = paddle.nn.Sequential(paddle.nn.Linear(4, 4), paddle.nn.Linear(4, 1))
model, optimizer = paddle.DataParallel(layers), paddle.optimizer.SGD(0.1, parameters=layers.parameters())
for step in range(5):
    x = paddle.to_tensor([[0.1, step, dist.get_rank(), 1], [0.5, -1, step, dist.get_rank()]])
    loss = {loss}
    loss.backward()
    optimizer.step()
    optimizer.clear_grad()
"""


def run(tmp_path, paddle3, *script):
    done = command("run", "--python", paddle3, "--steps", 4, "--", *script, cwd=tmp_path)
    assert (tmp_path / "runs" / "as-written").exists(), done.stderr
    return done, record_of(tmp_path / "runs" / "as-written")


def with_loss(tmp_path, loss, before=""):
    (tmp_path / "train.py").write_text(before + TRAINING.format(loss=loss))
    return "train.py"


@pytest.mark.parametrize("form", ["all-to-all", "gathering", "ring"])
def test_context_parallelism_is_a_strategy_of_its_own(tmp_path, paddle3, form):
    done, record = run(tmp_path, paddle3, SCRIPTS / "context_parallel.py", form)
    detected = record["strategies"]["detected"]
    assert (record["verdict"], record["equivalence"]["equal"], record["warnings"]) == ("ok", True, []), done.stdout
    assert detected.pop("context_parallel") == {"by": form} and list(detected) == ["data_parallel"] * (form == "ring")


def test_a_command_that_starts_the_launcher_is_followed_to_its_ranks(tmp_path, paddle3):
    launcher = ["-m", "paddle.distributed.launch", "--nproc_per_node", "3", with_loss(tmp_path, "model(x).mean()")]
    (tmp_path / "cli.py").write_text(f"import subprocess, sys\nsubprocess.call([sys.executable, *{launcher}])")
    _, record = run(tmp_path, paddle3, "cli.py")
    assert (record["verdict"], record["world_size"], record["script"]) == ("ok", 3, ["train.py"])


def test_a_refusal_has_the_line_a_remedy_and_the_logs(tmp_path, paddle3):
    done, _ = run(tmp_path, paddle3, with_loss(tmp_path, "fused.fused_partial_rope(model(x), x, x)"))
    assert done.returncode == 2
    assert all(part in done.stderr for part in ("at train.py:10", "--device gpu", "The logs are in runs/as-written"))


def test_an_op_without_a_gradient_is_named(tmp_path, paddle3):
    cut = "layers[0].register_forward_post_hook(lambda _, given, made: fused.fused_bias_act(made)) and model(x).mean()"
    _, record = run(tmp_path, paddle3, with_loss(tmp_path, cut))
    assert "no gradient for fused_bias_act at train.py:10" in record["warnings"][0]


def test_a_normaliser_that_is_limited_after_its_mean_is_named(tmp_path, paddle3):
    normaliser = """
def normaliser(x):
    total = x.abs().sum()
    if dist.get_world_size() > 1:
        dist.all_reduce(total)
        total /= dist.get_world_size()
    return total.clip(min=6)
"""
    _, record = run(tmp_path, paddle3, with_loss(tmp_path, "model(x).square().sum() / normaliser(x)", normaliser))
    assert (
        "normaliser is summed over the ranks at train.py:5, and then limited at train.py:7"
        in record["equivalence"]["summary"]
    )


def test_a_rank_that_holds_pythons_lock_still_has_its_line(tmp_path, paddle3):
    script = with_loss(
        tmp_path, "model(x).mean() + (step == 2 and __import__('ctypes').PyDLL(None).system(b'sleep 30'))"
    )
    done = command("run", "--python", paddle3, "--timeout", 2, "--", script, cwd=tmp_path)
    assert "is busy, at train.py:10" in " ".join(done.stdout.split())


def test_layouts_are_ranked_by_the_work_of_a_sample(tmp_path, paddle3):
    loss = "sum(model(x).square().mean() for _ in range(4 if 'more' in __import__('sys').argv else 1))"
    variants = ["as-written", "more", "--switch", "more=more", "--gpu-memory", "1G", "--no-equivalence"]
    done = command("run", *variants, "--python", paddle3, "--", with_loss(tmp_path, loss), cwd=tmp_path)
    assert "1. more" in done.stdout
