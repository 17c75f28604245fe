"""How hardware splits into blocks, and what it is said to lack."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from moorage.v1 import resources_pb2 as pb
from moorage_kit.hardware import (
    Miss,
    blocks_needed,
    filter_miss,
    offer_miss,
    share_of,
    total_blocks,
)


def machine(cpus=64, gpus=8, memory_gb=512):
    cards = [pb.Gpu(vendor="nvidia", name="H100", memory_gb=80, index=n) for n in range(gpus)]
    return pb.Hardware(cpus=cpus, cpu_arch="x86", memory_gb=memory_gb, gpus=cards, disk_gb=500)


@pytest.mark.parametrize(
    ("cpus", "gpus", "asked", "total"),
    [
        (64, 8, 0, 8),
        (64, 0, 0, 64),
        (12, 8, 0, 4),
        (64, 8, 4, 4),
        (64, 8, 16, None),
        (7, 2, 2, None),
    ],
)
def test_blocks_divide_both_cpus_and_gpus(cpus, gpus, asked, total):
    assert total_blocks(machine(cpus, gpus), asked) == total


def test_the_block_index_decides_the_gpus_and_the_disk_is_shared():
    share = share_of(machine(), 4, [1, 3])
    assert [gpu.index for gpu in share.gpus] == [2, 3, 6, 7]
    assert (share.cpus, share.memory_gb, share.disk_gb) == (32, 256, 500)


@pytest.mark.parametrize(
    ("need", "answer"),
    [
        ({}, 1),
        ({"gpu": {}}, 1),
        ({"gpu": {"names": ["h100"], "count": {"min": 3}}}, 3),
        ({"gpu": {"total_memory_gb": {"min": 161}}}, 3),
        ({"cpus": {"min": 9}, "memory_gb": {"min": 200}}, 4),
        ({"gpu": {"names": ["A100"]}}, "`gpu: A100`"),
        ({"gpu": {"count": {"min": 9}}}, "the GPU count `9..`"),
        ({"gpu": {"count": {"min": 1, "max": 1}}, "cpus": {"min": 9}}, "`cpu: 9..`"),
        ({"cpus": {"min": 12, "max": 12}}, "`cpu: 12`"),
        ({"disk_gb": {"min": 501}}, "`disk: 501GB..`"),
    ],
)
def test_a_need_takes_the_fewest_blocks_or_names_what_stops_it(need, answer):
    found = blocks_needed(pb.Resources(**need), machine(), 8)
    assert getattr(found, "constraint", found) == answer


def test_rounding_adds_no_block():
    need = pb.Resources(memory_gb={"min": 0.1})
    assert blocks_needed(need, machine(cpus=3, gpus=0, memory_gb=0.3), 3) == 1


def ranges(most):
    return st.builds(
        pb.Range, min=st.none() | st.integers(0, most), max=st.none() | st.integers(0, most)
    )


@settings(max_examples=300, deadline=None, database=None)
@given(
    total=st.integers(1, 12),
    gpus_each=st.integers(0, 2),
    need=st.builds(
        pb.Resources,
        cpus=ranges(30),
        memory_gb=ranges(110),
        gpu=st.none() | st.builds(pb.GpuRequirement, count=ranges(9), total_memory_gb=ranges(900)),
    ),
)
def test_the_answer_is_that_of_trying_every_count(total, gpus_each, need):
    hardware = machine(cpus=2 * total, gpus=gpus_each * total, memory_gb=100)
    tries = [blocks_needed(need, share_of(hardware, total, range(n + 1)), 1) for n in range(total)]
    expected = tries.index(1) + 1 if 1 in tries else max(tries)
    assert blocks_needed(need, hardware, total) == expected


def test_the_last_of_1024_blocks_counts():
    hardware = machine(cpus=1024, gpus=0)
    assert blocks_needed(pb.Resources(cpus={"min": 1024}), hardware, 1024) == 1024
    assert isinstance(blocks_needed(pb.Resources(cpus={"min": 1025}), hardware, 1024), Miss)


@pytest.mark.parametrize(
    ("wanted", "offer", "constraint"),
    [
        ({"backends": ["AWS"]}, {"backend": "aws"}, None),
        ({"regions": ["a", "b"]}, {"region": "c"}, "`regions: [a, b]`"),
        ({}, {"spot": True}, "`spot_policy: on-demand`"),
        ({"spot_policy": pb.SPOT_POLICY_AUTO}, {"spot": True}, None),
        ({"max_price": 2}, {"price": 2}, None),
        ({"max_price": 2}, {}, "`max_price: 2`"),
    ],
)
def test_a_filter_names_the_constraint_that_rules_an_offer_out(wanted, offer, constraint):
    miss = filter_miss(pb.OfferFilter(**wanted), pb.Offer(**offer))
    assert (miss and miss.constraint) == constraint


@pytest.mark.parametrize(
    ("requirements", "constraint"),
    [
        ({"blocks": 8, "job_resources": {"cpus": {"max": 8}}}, None),
        ({"blocks": 1, "job_resources": {"cpus": {"max": 8}}}, "`cpu: ..8`"),
        ({"blocks": 1, "fleet_resources": {"cpus": {"max": 8}}}, "the fleet's `cpu: ..8`"),
        ({"blocks": 3}, "the fleet's `blocks: 3`, which must divide the CPU and GPU counts"),
    ],
)
def test_a_fleet_judges_the_whole_machine_and_a_job_its_blocks(requirements, constraint):
    miss = offer_miss(pb.Requirements(**requirements), pb.Offer(hardware=machine()))
    assert (miss and miss.constraint) == constraint
