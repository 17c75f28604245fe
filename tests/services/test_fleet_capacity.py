"""How many instances a fleet has, and for how long."""

import asyncio

import pytest

from moorage.v1 import common_pb2
from moorage.v1 import fleet_pb2 as api
from moorage_backends.adapter import Fault, ProviderError, Scope
from tests.support.fleets import (
    BUSY,
    FAILED,
    IDLE,
    READY,
    TERMINATED,
    TERMINATING,
    Fleets,
    cpus,
    gang,
    machines_on_disk,
    start_meddling,
    statuses,
)
from tests.support.waiting import eventually


@pytest.fixture
async def fleets(cluster):
    return Fleets(await cluster.start("fleet", "backends"))


async def ended_instance(fleets):
    fleet = await fleets.until(lambda f: TERMINATED in statuses(f), include_ended=True)
    return next(each for each in fleet.instances if each.status == TERMINATED)


async def test_a_burst_of_ten_never_grows_a_fleet_past_its_maximum(cluster, fleets):
    await fleets.apply("nodes: 0..3")

    outcomes = await asyncio.gather(*(fleets.outcome(gang()) for _ in range(10)))

    assert sorted(each.status for each in outcomes) == [READY] * 3 + [FAILED] * 7
    assert statuses(await fleets.get(include_ended=True)) == [BUSY] * 3
    assert len(machines_on_disk(cluster)) == 3
    assert {each.cause.message for each in outcomes if each.status == FAILED} == {
        "No capacity. In fleet pool, 1 block was needed and 0 were free, "
        "and `nodes` allows no more than 3 instances."
    }


async def test_an_instance_that_may_still_be_billed_counts_against_the_maximum(cluster):
    fleets, local = await start_meddling(cluster)
    await fleets.up("nodes: {min: 0, target: 1, max: 1}")
    local.may_delete.clear()
    await fleets.delete(0)
    request = gang()
    await fleets.reserve(request)

    await eventually(
        lambda: fleets.reservation(request),
        lambda r: r.waiting_for.message == "instance pool-0 is ending, to make room",
    )
    assert statuses(await fleets.get()) == [TERMINATING]
    local.may_delete.set()
    await fleets.hold(request)


async def test_deleting_the_idle_instance_leaves_the_busy_one(fleets):
    await fleets.up("nodes: {min: 0, target: 2}")
    seat = await fleets.hold(gang())

    await fleets.delete(1 - seat.instance.number)

    (left,) = (await fleets.until(lambda fleet: len(fleet.instances) == 1)).instances
    assert (left.id, left.status) == (seat.instance.id, BUSY)


async def test_a_job_that_lands_just_before_the_idle_timer_restarts_it(cluster, fleets):
    await fleets.up("nodes: {min: 0, target: 2}, idle_duration: 1h")
    cluster.clock.jump(3500)
    seat = await fleets.hold(gang())
    cluster.clock.jump(200)
    assert (await ended_instance(fleets)).id != seat.instance.id
    await fleets.release(seat.holder_id)

    cluster.clock.jump(3500)
    again = await fleets.use_once(gang(reuse_only=True))
    assert again.id == seat.instance.id

    cluster.clock.jump(3601)
    await fleets.until(lambda fleet: not fleet.instances)


async def test_target_is_started_and_only_the_minimum_is_kept_up(cluster, fleets):
    started = await fleets.up("nodes: {min: 1, target: 3, max: 4}, idle_duration: 1h")
    assert statuses(started) == [IDLE] * 3

    cluster.clock.jump(3601)
    (kept,) = (await fleets.until(lambda fleet: statuses(fleet) == [IDLE])).instances
    assert kept.id in {each.id for each in started.instances}

    await fleets.delete(kept.number)
    (new,) = (await fleets.until(lambda fleet: statuses(fleet) == [IDLE])).instances
    assert new.id not in {each.id for each in started.instances}


async def test_a_fleet_below_its_minimum_says_why_and_tries_again_after_a_pause(cluster):
    fleets, local = await start_meddling(cluster)
    local.refusal = lambda _: ProviderError(Fault.CAPACITY, "none today", scope=Scope.NONE)
    await fleets.apply("nodes: 1")

    fleet = await fleets.until(lambda f: not f.instances and f.waiting_for.message)
    assert fleet.waiting_for.message.startswith("it lacks 1 instance: instance pool-0 ended: ")
    assert "none today" in fleet.waiting_for.message
    assert len(local.orders) == 1

    local.refusal = lambda _: None
    cluster.clock.jump(cluster.timeouts.max_backoff_s)
    fleet = await fleets.until(lambda fleet: statuses(fleet) == [IDLE])
    assert not fleet.HasField("waiting_for")


@pytest.mark.parametrize(("fleet_s", "run_s"), [(600, 7200), (7200, 600)])
async def test_the_shorter_idle_duration_wins(cluster, fleets, fleet_s, run_s):
    await fleets.apply(f"nodes: 0..1, idle_duration: {fleet_s}")
    await fleets.use_once(gang(idle_duration={"duration": {"seconds": run_s}}))

    cluster.clock.jump(601)

    cause = (await ended_instance(fleets)).cause
    assert (cause.reason, cause.message) == (common_pb2.REASON_IDLE_TIMEOUT, "It was idle for 10m.")


async def test_a_gang_that_reuse_leaves_one_block_short_says_so_and_holds_nothing(fleets):
    await fleets.up("nodes: 1..2")

    refused = await fleets.outcome(gang(cpus(1), cpus(1), reuse_only=True))

    assert refused.cause.reason == common_pb2.REASON_FAILED_TO_START_DUE_TO_NO_CAPACITY
    assert refused.cause.message == (
        "No capacity. In fleet pool, 2 blocks were needed and 1 was free, "
        "and `--reuse` (`creation_policy: reuse`) ruled out new instances."
    )
    assert (refused.status, list(refused.assignments)) == (FAILED, [])
    assert await fleets.busy_counts() == []


async def test_a_plan_lists_free_blocks_before_offers_and_holds_nothing(fleets):
    await fleets.up("nodes: 1..2, blocks: 4")

    plan = await fleets.stub.PlanBlocks(api.PlanBlocksRequest(resources=cpus(20)))

    choices = [(c.instance, c.blocks, c.share.cpus) for c in plan.prospects.choices]
    assert choices == [("pool-0", 2, 32), ("", 2, 32)]
    assert await fleets.busy_counts() == []
