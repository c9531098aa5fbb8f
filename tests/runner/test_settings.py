import venv

import pytest

import progdiff
from progdiff.protocol.layout import Layout, complete
from progdiff.runner.variant import parse_variant
from tests.support.commands import record_of
from tests.support.paths import SCRIPTS
from tests.support.warm import build


def test_a_variant_with_settings():
    variant = parse_variant(
        "gm:k_steps=8,avg=false+use_amp:amp_loss_scaling=1e+3,custom_white_list=['gelu','softmax']", {}
    )
    assert variant.strategies == ["gradient_merge", "amp"]
    assert [given[1:3] for given in variant.given] == [
        ("k_steps", 8),
        ("avg", False),
        ("amp.init_loss_scaling", 1000.0),
        ("custom_white_list", ["gelu", "softmax"]),
    ]


def test_degrees_use_all_ranks():
    settings = complete(["sharding", "pipeline", "tensor_parallel"], {"sharding": {"dp_degree": 2}}, 16, 8)
    assert settings["sharding"] == {"sharding_degree": 2, "mp_degree": 2, "pp_degree": 2, "dp_degree": 2}
    assert [Layout.of(16, settings).batch_of(rank) for rank in range(16)] == [0, 0, 1, 1] * 2 + [2, 2, 3, 3] * 2


@pytest.mark.paddle
def test_settings_reach_fleet_and_idle_ones_are_named(tmp_path):
    variants = [
        "gm:k_steps=8,avg=false,nccl_comm_num=2",
        "forward_recompute:recompute_checkpoints=[]",
        "lamb",
        "fp16_allreduce",
        "localsgd",
        "gm:k_steps=1",
    ]
    folders = build(tmp_path, "mlp", variants, "--optimizer", "adam")
    merged, empty, lamb, fp16, local, default = (record_of(folder)["strategies"] for folder in folders.values())
    assert merged["detected"]["gradient_merge"] == {"k_steps": 8, "avg": False}
    assert merged["without_effect"] == ["fleet.nccl_comm_num"]
    assert "checkpoints is empty" in empty["dropped"][0]["reason"]
    assert "k_steps is 1" in default["dropped"][0]["reason"]
    assert "Adam" in local["dropped"][0]["reason"] and "Momentum" in local["dropped"][0]["fix"]
    assert (lamb["applied"], fp16["applied"]) == (["lamb"], ["fp16_allreduce"])
    assert record_of(folders["fp16_allreduce"])["verdict"] == "faulty"


@pytest.mark.paddle
def test_many_ranks_are_built_without_a_cluster(tmp_path):
    (folder,) = build(tmp_path, "mlp", ["sharding:dp_degree=4+pipeline"], "--ranks", 16).values()
    job = progdiff.load(folder)
    assert (job.ranks, job.run["device"], progdiff.check(job).findings) == (list(range(16)), None, [])


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["gm+recomptue"], "did you mean 'recompute'"),
        (["gm", "--model", "bert-tin"], "did you mean 'bert-tiny'"),
        pytest.param(["gm:k_step=2"], "did you mean 'k_steps'", marks=pytest.mark.paddle),
        pytest.param(["gm:k_steps=many"], "takes a value of type int", marks=pytest.mark.paddle),
        pytest.param(
            ["gm", "--model", f"{SCRIPTS / 'models.py'}:plane"], "did you mean 'plain'", marks=pytest.mark.paddle
        ),
        (["gm", "--model", "absent.py:build"], "no such file"),
        pytest.param(["gm", "--mode", "pir"], "needs Paddle 3", marks=pytest.mark.paddle),
        (["gm", "gm"], "named twice"),
        pytest.param(
            ["gm", "--device", "gpu", "--ranks", "512"], "as many GPUs as ranks, 512", marks=pytest.mark.paddle
        ),
        (["gm", "--ranks", "0"], "--ranks"),
        (["as-written"], "name the script after --"),
        (["gm", "train.py"], "put -- before the script"),
        (["gm", "--nnodes", "2"], "needs --master"),
    ],
)
def test_bad_input_is_one_line(cli, tmp_path, arguments, said):
    status, out, error = cli("run", *arguments, "--out", tmp_path)
    assert (status, out, error.count("\n")) == (2, "", 1)
    assert said in error
    assert list(tmp_path.iterdir()) == []


def test_without_paddle_the_error_has_the_install_command(cli, tmp_path):
    venv.create(tmp_path / "bare")
    status, _, error = cli("run", "gm", "--python", tmp_path / "bare", "--out", tmp_path / "runs")
    assert status == 2 and "pip install" in error


@pytest.mark.parametrize(("name", "flags"), [("run.json", ()), ("notes.txt", ("--overwrite",))])
def test_a_folder_is_never_overwritten_by_surprise(cli, tmp_path, name, flags):
    (tmp_path / "gm").mkdir()
    (tmp_path / "gm" / name).write_text("mine")
    assert cli("run", "gm", "--out", tmp_path, *flags)[0] == 2
    assert (tmp_path / "gm" / name).read_text() == "mine"
