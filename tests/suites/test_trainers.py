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
    "accumulated": (2, f"--recompute true --gradient_accumulation_steps 2 {HALF}"),
    "sharded": (2, f"{SHARDED} {HALF}"),
    "hybrid": (4, "--tensor_parallel_degree 2 --pipeline_parallel_degree 2 --gradient_accumulation_steps 2"),
}


@pytest.mark.skipif(not PYTHON, reason="`make test-suites` runs these")
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_is_verified_and_equals_one_card(tmp_path, recipe):
    ranks, arguments = RECIPES[recipe]
    script = [Path(__file__).with_name("pretrain.py"), *SHARED.split(), *arguments.split()]
    done = progdiff("run", "--python", PYTHON, "--ranks", ranks, "--steps", 4, "--", *script, cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    record = record_of(tmp_path / "runs" / "as-written")
    assert record["coverage"]["verified"] == record["coverage"]["parameters"] == 21
    assert record["equivalence"]["equal"] is True, record["equivalence"]["summary"]
