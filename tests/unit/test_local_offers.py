import pytest

from moorage.v1.resources_pb2 import Gpu, GpuRequirement, Hardware, Range, Requirements, Resources
from moorage_backends.adapters.local_offers import cut_offers
from moorage_kit.hardware import offer_miss

MODELS = [("H100", 80), ("H100", 80), ("T4", 16)]
WHOLE = Hardware(
    cpus=64,
    cpu_arch="x86",
    memory_gb=256,
    disk_gb=1000,
    gpus=[Gpu(name=name, memory_gb=gb, index=n) for n, (name, gb) in enumerate(MODELS)],
)


def exactly(amount):
    return Range(min=amount, max=amount)


def matching(holders=None, filled_by=None, **fields):
    wanted = Requirements(**fields)
    offers = cut_offers(WHOLE, wanted, holders or {}, filled_by)
    return [offer for offer in offers if offer_miss(wanted, offer) is None]


@pytest.mark.parametrize(
    ("fleet", "job", "blocks", "cpus", "memory_gb"),
    [
        ({}, {}, 1, 64, 256),
        ({}, {"cpus": Range(min=2)}, 1, 64, 256),
        ({}, {"cpus": exactly(4), "memory_gb": exactly(8)}, 1, 4, 8),
        ({}, {"cpus": Range(min=2, max=6)}, 1, 6, 256),
        ({"cpus": exactly(8)}, {"memory_gb": exactly(16)}, 1, 8, 16),
        ({}, {"cpus": exactly(2), "memory_gb": exactly(4)}, 4, 8, 16),
        ({}, {"cpus": exactly(64)}, 4, 64, 256),
        ({}, {}, 3, 63, 256),
        ({"cpus": exactly(8)}, {"cpus": exactly(2)}, 0, 8, 256),
    ],
)
def test_an_instance_is_cut_to_measure(fleet, job, blocks, cpus, memory_gb):
    (offer,) = matching(
        fleet_resources=Resources(**fleet), job_resources=Resources(**job), blocks=blocks
    )
    assert (offer.hardware.cpus, offer.hardware.memory_gb) == (cpus, memory_gb)
    assert not offer.hardware.gpus


@pytest.mark.parametrize(
    ("wanted", "constraint"),
    [
        (Requirements(job_resources=Resources(cpus=Range(min=65))), "`cpu: 65..`"),
        (Requirements(job_resources=Resources(memory_gb=exactly(512))), "`memory: 512GB`"),
        (Requirements(blocks=4_000_000_000), "`blocks: 4000000000`"),
    ],
)
def test_what_the_machine_cannot_give_is_named(wanted, constraint):
    (offer,) = cut_offers(WHOLE, wanted, {}, None)
    assert constraint in offer_miss(wanted, offer).constraint


def test_gpus_are_offered_fewest_first_and_never_mixed():
    offers = matching(job_resources=Resources(gpu=GpuRequirement()), blocks=1)
    assert [[gpu.index for gpu in offer.hardware.gpus] for offer in offers] == [[0], [0, 1], [2]]


def test_a_sold_gpu_is_passed_over_and_its_holder_is_named():
    wanted = Resources(gpu=GpuRequirement(names=["H100"]))
    one, both = matching({0: "holder"}, job_resources=wanted, blocks=1)
    assert (one.sold_out, one.hardware.gpus[0].index) == (False, 1)
    assert (both.sold_out, both.held_by_machine_ids) == (True, ["holder"])


@pytest.mark.parametrize("machines", [[], ["a", "b"]])
def test_everything_is_sold_out_at_max_instances(machines):
    (offer,) = matching(filled_by=machines)
    assert (offer.sold_out, offer.held_by_machine_ids) == (True, machines)
