import pytest

from progdiff.ir.catalogue import kind_of
from progdiff.ir.flow import flow_of
from progdiff.ir.gradients import gradients_of
from progdiff.ir.inventory import memory_table, traffic_table
from progdiff.ir.kinds import Kind
from progdiff.ir.names import base_name
from progdiff.ir.program import role_name

#: The mlp: four blocks of 32 -> 128 -> 32, then 32 -> 4.
PARAMETER_BYTES = 4 * (4 * (2 * 32 * 128 + 128 + 32) + 32 * 4 + 4)


@pytest.mark.parametrize("name", ["c_allreduce_sum", "all_reduce", "pd_op.all_reduce_", "mp_allreduce_sum"])
def test_every_era_has_one_kind(name):
    assert kind_of(name) is Kind.ALL_REDUCE


def test_one_name_can_mean_two_things():
    assert (kind_of("sum"), kind_of("pd_op.sum"), kind_of("cinn_op.broadcast")) == (Kind.ADD, Kind.OTHER, Kind.OTHER)


def test_roles_are_bit_sets():
    assert [role_name(role) for role in (0, 256, 257, 2, 18, None)] == [
        "forward",
        "forward",
        "backward",
        "optimize",
        "lr",
        "none",
    ]


def test_base_names():
    names = ["w@GRAD@GradientMerge", "w.cast_fp16.subprog_2@BroadCast_0", "w.cast_fp16@GRAD"]
    assert {base_name(name) for name in names} == {"w"}


def test_a_route_passes_through_its_fused_buffer(jobs):
    main = jobs["mlp/baseline"].programs[0]
    for route in gradients_of(main).routes:
        assert [flow_of(main).ops[step].type for step in route.steps] == ["c_allreduce_sum", "depend"]


def test_traffic_says_how_much_and_how_often(jobs):
    main, startup = jobs["mlp/gm"].programs[:2]
    for given in (startup, None):
        row = traffic_table(main, given)[0]
        assert (row.kind, row.ring, row.count, row.bytes, row.when) == (
            "all-reduce",
            0,
            18,
            PARAMETER_BYTES,
            "every 4 steps",
        )


def test_localsgd_schedules(jobs):
    main, startup = jobs["mlp/localsgd:without_graph_optimization=false"].programs[:2]
    assert {row.when for row in traffic_table(main, startup)} == {"every 4 steps", "on the first step"}
    assert memory_table(main)["snapshots"] == PARAMETER_BYTES


def test_memory_by_kind(jobs):
    memory = memory_table(jobs["mlp/gm"].programs[0])
    assert (memory["parameters"], memory["accumulators"]) == (PARAMETER_BYTES, PARAMETER_BYTES)
    assert memory["optimizer state"] == 2 * PARAMETER_BYTES + 18 * 2 * 4
