"""`local` through BackendService. No agent is started, as that is fleet's part."""

import asyncio
import os
from ipaddress import ip_address
from pathlib import Path

import pytest

from moorage.v1 import backends_pb2 as api
from moorage.v1 import common_pb2
from moorage.v1.resources_pb2 import Gpu, GpuRequirement, Range, Resources
from tests.fakes.cloud import Buyer

ONE_GPU = Resources(gpu=GpuRequirement(count=Range(min=1, max=1)))
H100 = "0, NVIDIA H100 80GB HBM3, 81559, 9.0"


@pytest.fixture
def start(cluster):
    async def start(**shape):
        cluster.adapters = {"main": {"local": cluster.local(**shape)}}
        return Buyer(await cluster.start("backends"))

    return start


@pytest.fixture
def nvidia_smi(tmp_path, monkeypatch):
    """Writes the stand-in's script."""
    program = tmp_path / "bin" / "nvidia-smi"
    program.parent.mkdir()
    monkeypatch.setenv("PATH", f"{program.parent}{os.pathsep}{os.environ['PATH']}")

    def install(script):
        program.write_text(f"#!/bin/sh\n{script}\n")
        program.chmod(0o755)

    return install


def running(machines):
    return [machine for machine in machines if machine.status == api.MACHINE_STATUS_RUNNING]


async def test_gpus_are_found_and_go_only_to_those_who_ask(start, nvidia_smi):
    nvidia_smi(f"echo 'a warning' >&2; echo '{H100}'; echo '1, Tesla T4, 15360, 7.5'")
    buyer = await start(gpus=None)
    for name, memory_gb, index in [("t4", 16, 1), ("H100", 80, 0)]:
        wanted = GpuRequirement(names=[name], memory_gb=Range(min=memory_gb, max=memory_gb))
        machine = await buyer.buy(name, job_resources=Resources(gpu=wanted))
        assert [gpu.index for gpu in machine.offer.hardware.gpus] == [index]
    (plain,) = running([await buyer.buy()])
    assert not plain.offer.hardware.gpus


async def test_a_failing_nvidia_smi_is_shown_as_itself_until_it_works(start, nvidia_smi):
    buyer = await start(gpus=None)
    for n, (script, shown) in enumerate(
        [
            ("echo 'Driver/library version mismatch'; exit 18", "Driver/library version mismatch"),
            ("echo 'libnvidia-ml.so is missing' >&2; exit 127", "libnvidia-ml.so is missing"),
            ("echo 'not a list'", "not a list"),
            ("exit 9", "it exited with 9"),
        ]
    ):
        nvidia_smi(script)
        cause = (await buyer.buy(f"m{n}", job_resources=ONE_GPU)).cause
        assert cause.reason == common_pb2.REASON_BACKEND_ERROR
        assert f"nvidia-smi fails: {shown}" in cause.message
    assert running([await buyer.buy("needs-no-gpu")])

    nvidia_smi(f"echo '{H100}'")
    assert running([await buyer.buy(job_resources=ONE_GPU)])


async def test_each_gpu_is_sold_once_and_again_after_its_machine_ends(start):
    gpus = [Gpu(vendor="nvidia", name="H100", memory_gb=80, index=n) for n in range(4)]
    buyer = await start(gpus=gpus)
    bought = await asyncio.gather(*(buyer.buy(f"m{n}", job_resources=ONE_GPU) for n in range(10)))
    sold = running(bought)
    assert sorted(gpu.index for m in sold for gpu in m.offer.hardware.gpus) == [0, 1, 2, 3]
    assert {m.cause.reason for m in bought if m not in sold} == {common_pb2.REASON_NO_OFFERS}
    offers = await buyer.offers(job_resources=ONE_GPU)
    assert offers.held_by_machine_ids == sorted(machine.id for machine in sold)

    await buyer.get_rid_of(sold[2].id)
    again = await buyer.buy(job_resources=ONE_GPU)
    assert again.offer.hardware.gpus == sold[2].offer.hardware.gpus


async def test_max_instances_holds_and_each_has_its_own_loopback_address(start):
    buyer = await start(max_instances=3)
    made = running(await asyncio.gather(*(buyer.buy(f"m{n}") for n in range(8))))
    assert len(made) == len({machine.address for machine in made}) == 3
    assert all(ip_address(machine.address).is_loopback for machine in made)

    await buyer.restart()
    assert "taken by other instances" in (await buyer.offers()).why_none
    await buyer.get_rid_of(made[0].id)
    assert not Path(made[0].endpoint.local_directory).exists()
    (another,) = running([await buyer.buy()])
    assert another.address not in {machine.address for machine in made[1:]}


async def test_a_local_that_may_have_no_instances_offers_none(start):
    buyer = await start(max_instances=0)
    assert (await buyer.offers()).total_size == 0
