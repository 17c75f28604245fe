"""If capacity exists, the run gets it: idle instances give way, and nothing churns for ever."""

import asyncio

from moorage.v1 import common_pb2
from tests.support.fleets import (
    BUSY,
    FAILED,
    IDLE,
    READY,
    cpus,
    declared_gpus,
    gang,
    gpus,
    start_meddling,
    statuses,
)
from tests.support.waiting import eventually


async def idle_instances(fleets, count, need):
    seats = await asyncio.gather(*(fleets.hold(gang(need)) for _ in range(count)))
    await asyncio.gather(*(fleets.release(seat.holder_id) for seat in seats))


async def test_a_cpu_job_leaves_the_gpu_instance_for_a_gpu_job(cluster):
    fleets, _ = await start_meddling(cluster, gpus=declared_gpus(1))
    with_gpu = await fleets.use_once(gang(gpus(1)))

    plain = await fleets.hold(gang())

    assert not plain.instance.offer.hardware.gpus
    assert (await fleets.hold(gang(gpus(1)))).instance.id == with_gpu.id


async def test_an_idle_instance_gives_its_gpu_to_a_bigger_job(cluster):
    fleets, _ = await start_meddling(cluster, gpus=declared_gpus(2))
    await fleets.use_once(gang(gpus(1)))

    seat = await fleets.hold(gang(gpus(2), run="big"))

    assert [gpu.index for gpu in seat.share.gpus] == [0, 1]
    assert (
        "Instance default-0 is terminating (idle_timeout): "
        "No job was using it, so it made room for run big."
    ) in await fleets.events("default")


async def test_a_busy_instance_never_gives_way(cluster):
    fleets, _ = await start_meddling(cluster, gpus=declared_gpus(2))
    await fleets.hold(gang(gpus(1)))

    refused = await fleets.outcome(gang(gpus(2)))

    assert refused.status == FAILED
    assert "taken by other instances" in refused.cause.message
    assert statuses(await fleets.get("default")) == [BUSY]


async def test_only_one_idle_instance_gives_way_at_max_instances(cluster):
    fleets, _ = await start_meddling(cluster, max_instances=2)
    await idle_instances(fleets, 2, cpus(1, 1))

    await fleets.hold(gang(cpus(8)))

    assert sorted(statuses(await fleets.get("default"))) == [IDLE, BUSY]


async def test_every_job_of_a_burst_gets_the_room_that_idle_instances_have(cluster):
    fleets, _ = await start_meddling(cluster, max_instances=4)
    await idle_instances(fleets, 4, cpus(1, 1))

    outcomes = await asyncio.gather(*(fleets.outcome(gang(cpus(8))) for _ in range(4)))

    assert [(each.status, each.cause.message) for each in outcomes] == [(READY, "")] * 4


async def test_room_is_found_when_the_last_holder_ends_while_offers_are_listed(cluster):
    fleets, local = await start_meddling(cluster, gpus=declared_gpus(2))
    small = await fleets.hold(gang(gpus(1)))
    local.after_listing = lambda: fleets.release(small.holder_id)

    assert len((await fleets.hold(gang(gpus(2)))).share.gpus) == 2


async def test_a_listing_made_before_an_instance_ended_fails_no_run(cluster):
    fleets, local = await start_meddling(cluster, gpus=declared_gpus(2))
    await fleets.use_once(gang(gpus(1)))

    async def end_the_instance():
        local.after_listing = None
        await fleets.delete(0, name="default")
        await fleets.until(lambda fleet: not fleet.instances, "default")

    local.after_listing = end_the_instance

    assert len((await fleets.hold(gang(gpus(2)))).share.gpus) == 2


async def test_a_gang_gets_the_gpu_of_an_idle_instance_that_it_may_not_use(cluster):
    fleets, _ = await start_meddling(cluster, gpus=declared_gpus(2))
    await fleets.apply("nodes: 0..1", name="other")
    await fleets.apply("nodes: 0..2")
    await fleets.use_once(gang(gpus(1), fleets=["other"]))

    outcome = await fleets.outcome(gang(gpus(1), gpus(1), fleets=["pool"]))

    assert outcome.status == READY, outcome.cause.message
    assert {seat.share.gpus[0].index for seat in outcome.assignments} == {0, 1}


async def test_a_gang_that_needs_more_gpus_than_exist_does_not_evict_its_own_instance(cluster):
    fleets, local = await start_meddling(cluster, gpus=declared_gpus(1))
    create = local.create

    async def create_one_after_the_other(order):
        if local.orders:
            await fleets.until(lambda fleet: BUSY in statuses(fleet), "default")
        return await create(order)

    local.create = create_one_after_the_other

    refused = await fleets.outcome(gang(gpus(1), gpus(1)))

    assert refused.cause.reason == common_pb2.REASON_FAILED_TO_START_DUE_TO_NO_CAPACITY
    fleet = await fleets.get("default", include_ended=True)
    assert [instance.busy_blocks for instance in fleet.instances] == [0, 0]
    assert statuses(fleet).count(IDLE) == 1


async def test_the_wait_for_room_has_a_deadline(cluster):
    fleets, local = await start_meddling(cluster, gpus=declared_gpus(2))
    await fleets.use_once(gang(gpus(1)))
    local.may_delete.clear()
    request = gang(gpus(2))
    await fleets.reserve(request)
    waiting = await eventually(
        lambda: fleets.reservation(request), lambda r: r.waiting_for.kind == "room"
    )

    cluster.clock.jump(waiting.waiting_for.deadline.seconds - cluster.clock.now() + 1)

    assert (await fleets.outcome(request)).cause.message == (
        "No capacity. Instance default-0 had to end to make room, and was still there after 2m. "
        "See `moorage fleet`."
    )
