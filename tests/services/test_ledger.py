"""Blocks add up, however releases and reserves are repeated, raced or reordered."""

import asyncio

import pytest

from moorage_kit.errors import PeerError
from tests.support.fleets import (
    FAILED,
    IDLE,
    PROVISIONING,
    READY,
    RELEASED,
    Fleets,
    cpus,
    gang,
    start_meddling,
)


@pytest.fixture
async def fleets(server):
    return Fleets(server)


async def assert_all_free(fleets):
    (instance,) = (await fleets.get()).instances
    assert (instance.status, instance.busy_blocks) == (IDLE, 0)


async def test_two_jobs_that_end_at_once_leave_no_block_busy(fleets):
    await fleets.up("nodes: 1, blocks: 2, resources: {cpu: 2}")
    seats = (await fleets.outcome(gang(cpus(1), cpus(1)))).assignments

    await asyncio.gather(*(fleets.release(seat.holder_id) for seat in seats))

    await assert_all_free(fleets)
    assert await fleets.busy_counts() == ["1/2", "2/2", "1/2", "0/2"]


async def test_64_blocks_reserved_and_released_at_once_add_up(fleets):
    await fleets.up("nodes: 1, blocks: 64")
    seats = await asyncio.gather(*(fleets.hold(gang(cpus(1))) for _ in range(64)))
    assert sorted(block for seat in seats for block in seat.blocks) == list(range(64))

    freed = await asyncio.gather(*(fleets.release(seat.holder_id) for seat in seats))

    assert freed == [1] * 64
    await assert_all_free(fleets)
    assert await fleets.busy_counts() == [f"{n}/64" for n in [*range(1, 65), *range(63, -1, -1)]]


async def test_a_repeated_release_frees_once_and_spares_the_next_holder(fleets):
    await fleets.up("nodes: 1, blocks: 2")
    first = await fleets.hold(gang())

    freed = await asyncio.gather(*(fleets.release(first.holder_id) for _ in range(4)))
    second = await fleets.hold(gang())

    assert sorted(freed) == [0, 0, 0, 1]
    assert second.blocks == first.blocks
    assert await fleets.release(first.holder_id) == 0
    assert await fleets.busy_counts() == ["1/2", "0/2", "1/2"]


async def test_releases_through_different_replicas_add_up(cluster, server, fleets, database_url):
    await fleets.up("nodes: 1, blocks: 16")
    holders = [s.holder_id for s in (await fleets.outcome(gang(*[cpus(1)] * 16))).assignments]

    if database_url:
        other = Fleets(await cluster.start("fleet"))
        freed = await asyncio.gather(
            *(replica.release(holder) for holder in holders for replica in (fleets, other))
        )
    else:
        freed = await asyncio.gather(*map(fleets.release, holders[:8]))
        await server.stop()
        await server.start()
        freed += await asyncio.gather(*map(fleets.release, holders))

    assert sum(freed) == 16
    await assert_all_free(fleets)
    assert (await fleets.busy_counts())[16:] == [f"{n}/16" for n in range(15, -1, -1)]


async def test_a_release_that_races_its_own_reserve_leaves_nothing_held(fleets):
    await fleets.up("nodes: 1, blocks: 2")
    for turn in range(20):
        request = gang()
        calls = [fleets.reserve(request), fleets.release(request.holders[0].id)]
        await asyncio.gather(*(calls if turn % 2 else reversed(calls)))
        await assert_all_free(fleets)


async def test_a_reserve_that_races_a_release_gets_the_block_or_nothing(fleets):
    await fleets.up("nodes: 1")
    for _ in range(10):
        leaving, request = await fleets.hold(gang()), gang(reuse_only=True)
        arrival, _ = await asyncio.gather(
            fleets.reserve(request), fleets.release(leaving.holder_id)
        )
        assert arrival.status in (READY, FAILED)
        assert await fleets.release(request.holders[0].id) == (arrival.status == READY)
    counts = await fleets.busy_counts()
    assert counts == ["1/1", "0/1"] * (len(counts) // 2)


async def test_a_release_before_its_reserve_refuses_the_whole_gang(fleets):
    await fleets.up("nodes: 1, blocks: 2")
    request = gang(cpus(1), cpus(1))

    assert await fleets.release(request.holders[1].id) == 0
    late = await fleets.reserve(request)

    assert (late.status, list(late.assignments)) == (RELEASED, [])
    assert await fleets.busy_counts() == []


async def test_releasing_one_holder_of_a_gang_that_is_not_ready_releases_it_all(cluster):
    fleets, local = await start_meddling(cluster)
    local.may_create.clear()
    await fleets.apply("nodes: 1, blocks: 2")
    request = gang(cpus(1), cpus(1))
    assert (await fleets.reserve(request)).status == PROVISIONING

    await fleets.release(request.holders[0].id)
    local.may_create.set()

    assert (await fleets.outcome(request)).status == RELEASED
    assert (await fleets.get()).instances[0].busy_blocks == 0


async def test_a_holder_cannot_be_in_two_reservations(fleets):
    await fleets.up("nodes: 1, blocks: 2")
    first, second = gang(), gang()
    await fleets.hold(first)
    second.holders[0].id = first.holders[0].id

    with pytest.raises(PeerError, match="already in a reservation"):
        await fleets.reserve(second)

    assert await fleets.busy_counts() == ["1/2"]
