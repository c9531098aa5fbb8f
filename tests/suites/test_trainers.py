"""Standard recipes of a real Trainer, unchanged. `make test-suites` installs it."""

import os
from pathlib import Path

import pytest

from tests.support.commands import progdiff, record_of

PYTHON = os.environ.get("PROGDIFF_SUITES")
SHARED = "--output_dir out --do_train --max_steps 8 --per_device_train_batch_size 2 --report_to none --save_strategy no"
HALF = "--bf16 true --fp16_opt_level O2 --learning_rate 1e-3"
SHARDED = "--sharding stage1 --sharding_parallel_degree 2 --sharding_parallel_config split_param --amp_master_grad true"
RECIPES = {
    "sharded": (2, f"{SHARDED} --recompute true --gradient_accumulation_steps 2 {HALF}"),
    "hybrid": (4, "--tensor_parallel_degree 2 --pipeline_parallel_degree 2 --gradient_accumulation_steps 2"),
}


@pytest.mark.skipif(not PYTHON, reason="`make test-suites` runs these")
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_is_verified_and_equals_one_card(tmp_path, recipe):
    ranks, arguments = RECIPES[recipe]
    script = [Path(__file__).with_name("pretrain.py"), *SHARED.split(), *arguments.split()]
    flags = ("--python", PYTHON, "--ranks", ranks, "--steps", 4, "--pin", "job.pin")
    done = progdiff("run", *flags, "--", *script, cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    assert (tmp_path / "job.pin").stat().st_size < 200_000
    record = record_of(tmp_path / "runs" / "as-written")
    assert record["coverage"]["verified"] == record["coverage"]["parameters"] == 21
    assert record["equivalence"]["equal"] is True, record["equivalence"]["summary"]


@pytest.mark.skipif(not PYTHON, reason="`make test-suites` runs these")
@pytest.mark.parametrize("spoils", [False, True])
def test_a_unified_checkpoint_of_split_layers_resumes_as_data_parallel(tmp_path, spoils):
    saves = "--save_strategy steps --save_steps 2 --max_steps 3 --unified_checkpoint true --learning_rate 1e-3"
    switches = ("--switch", "tp=--tensor_parallel_degree 2")
    switches += ("--switch", f"dp=--per_device_train_batch_size 1 --spoils {spoils}")
    script = [Path(__file__).with_name("pretrain.py"), *SHARED.split(), *saves.split()]
    progdiff("run", "tp", "--resume-as", "dp", *switches, "--python", PYTHON, "--", *script, cwd=tmp_path)
    resume = record_of(tmp_path / "runs" / "tp")["resume"]
    said = "llama.layers.1.mlp.up_proj.weight has its values in another order" if spoils else "with the same loss"
    assert (resume["equal"], said in resume["summary"]) == (not spoils, True), resume
