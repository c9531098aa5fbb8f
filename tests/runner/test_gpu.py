"""Paddle's own executor and NCCL. These need two GPUs."""

import pytest

from progdiff.runner.devices import list_gpus
from tests.support.commands import progdiff, record_of

pytestmark = pytest.mark.paddle


@pytest.fixture(scope="module", autouse=True)
def two_gpus():
    if len(list_gpus()) < 2:
        pytest.skip("needs two GPUs")


@pytest.mark.parametrize("variant", ["baseline", "gm+recompute", "amp", "sharding", "pipeline", "tensor_parallel"])
def test_a_variant_trains_untouched(tmp_path, variant):
    assert progdiff("run", variant, "--device", "gpu", "--out", tmp_path).returncode == 0
    record = record_of(tmp_path / variant)
    assert (record["device"], record["backend"], record["status"], len(record["workarounds"])) == (
        "gpu",
        "nccl",
        "trained",
        int(variant == "pipeline"),
    )
    assert record["equivalence"]["equal"] is True
    assert all(rank["peak_memory_bytes"] > 0 for rank in record["ranks"])
