"""Applying, listing and deleting fleets."""

import asyncio

import pytest

from moorage.v1 import common_pb2
from moorage.v1 import fleet_pb2 as api
from moorage_kit.errors import PeerError
from tests.support.fleets import (
    BUSY,
    IDLE,
    TERMINATING,
    Fleets,
    gang,
    machines_on_disk,
    start_meddling,
    statuses,
)
from tests.support.waiting import eventually


@pytest.fixture
async def fleets(cluster):
    return Fleets(await cluster.start("fleet", "backends"))


def ids(fleet):
    return {instance.id for instance in fleet.instances}


async def listed(fleets, **request):
    return await fleets.stub.ListFleets(api.ListFleetsRequest(**request))


async def test_the_default_fleet_serves_until_the_project_has_its_own(fleets):
    first = await asyncio.gather(fleets.hold(gang()), fleets.hold(gang()))
    (default,) = (await listed(fleets)).fleets
    assert (default.name, default.is_default) == ("default", True)
    assert {seat.instance.name for seat in first} == {"default-0", "default-1"}
    await fleets.release(first[0].holder_id)

    await fleets.apply("nodes: 0..1")

    assert (await fleets.hold(gang())).instance.name == "pool-0"


async def test_a_run_that_names_no_existing_fleet_is_told_so(fleets):
    refused = await fleets.outcome(gang(fleets=["gpu", "big"]))

    assert refused.cause.message == (
        "No capacity. There is no fleet named gpu or big. Create it, or change `fleets`."
    )
    assert not (await listed(fleets)).fleets


async def test_applying_again_touches_only_what_the_change_needs(fleets):
    one = await fleets.up("nodes: 1")
    events = await fleets.events()
    assert await fleets.apply("nodes: 1") == one
    assert await fleets.events() == events

    two = await fleets.up("nodes: 2")
    assert len(ids(two) - ids(one)) == 1
    assert ids(one) < ids(two)

    seats = [await fleets.hold(gang()), await fleets.hold(gang())]
    idle, busy = sorted(seats, key=lambda seat: seat.instance.number)
    await fleets.release(idle.holder_id)
    assert ids(await fleets.up("nodes: 1")) == {busy.instance.id}


async def test_a_new_shape_replaces_the_instances_within_the_maximum(fleets):
    old = await fleets.up("nodes: 1")
    text = {"text": "{type: fleet, name: pool, nodes: 1, blocks: 2}"}
    plan = await fleets.stub.PlanFleet(api.PlanFleetRequest(configuration=text))
    assert (plan.replaces_instances, plan.existing) == (True, old)

    (ending,) = (await fleets.apply("nodes: 1, blocks: 2")).instances

    assert ending.cause.reason == common_pb2.REASON_FLEET_SPEC_MISMATCH
    new = await fleets.until(lambda fleet: statuses(fleet) == [IDLE])
    assert (new.id, new.instances[0].total_blocks) == (old.id, 2)


async def test_a_repeated_request_id_changes_nothing(fleets):
    nameless = api.ApplyFleetRequest(spec={"nodes": {"max": 1}}, request_id="once")
    answers = await asyncio.gather(*(fleets.stub.ApplyFleet(nameless) for _ in range(3)))
    assert [answer.fleet for answer in answers] == list((await listed(fleets)).fleets) * 3

    await fleets.apply("nodes: 0..1", request_id="old")
    await fleets.apply("nodes: 0..2", request_id="new")
    assert (await fleets.apply("nodes: 0..1", request_id="old")).spec.nodes.max == 2


async def test_an_instance_in_use_is_neither_deleted_nor_replaced(fleets):
    await fleets.up("nodes: 1")
    await fleets.hold(gang(run="train"))
    before = await fleets.get()

    for change in (
        fleets.delete,
        lambda: fleets.delete(0),
        lambda: fleets.apply("nodes: 0"),
        lambda: fleets.apply("nodes: 1, blocks: 2"),
    ):
        with pytest.raises(PeerError, match="run train is using instance pool-0") as refusal:
            await change()
        assert refusal.value.reason == "FLEET_IN_USE"
        assert refusal.value.metadata == {"fleet": "pool", "run": "train"}

    assert statuses(before) == [BUSY]
    assert await fleets.get() == before


async def test_a_deleted_fleet_ends_only_after_its_machine_is_gone(cluster):
    fleets, local = await start_meddling(cluster)
    await fleets.up("nodes: 1")
    local.may_delete.clear()

    await fleets.delete()
    await eventually(lambda: local.deletions)

    waiting = await fleets.get()
    assert (waiting.status, statuses(waiting)) == (api.FLEET_STATUS_TERMINATING, [TERMINATING])
    assert waiting.instances[0].waiting_for.message
    local.may_delete.set()
    seen = [
        news.fleet async for news in fleets.stub.WatchFleet(api.WatchFleetRequest(fleet="pool"))
    ]
    assert seen[-1].status == api.FLEET_STATUS_TERMINATED
    assert machines_on_disk(cluster) == []
    assert not (await listed(fleets)).fleets
    assert len((await listed(fleets, include_ended=True)).fleets) == 1


async def test_what_does_not_exist_is_named(fleets):
    await fleets.apply("nodes: 0..1")
    with pytest.raises(PeerError, match="There is no fleet 'nope'"):
        await fleets.delete(name="nope")
    with pytest.raises(PeerError, match="There is no instance 'pool-7'"):
        await fleets.delete(7)


async def test_pages_neither_skip_nor_repeat_when_a_fleet_is_added_between_them(fleets):
    for n in range(5):
        await fleets.apply("nodes: 0..1", name=f"pool{n}")

    first = await listed(fleets, page_size=3)
    await fleets.apply("nodes: 0..1", name="late")
    second = await listed(fleets, page_size=3, page_token=first.next_page_token)

    names = [fleet.name for fleet in (*first.fleets, *second.fleets)]
    assert (names, second.next_page_token) == ([f"pool{n}" for n in range(4, -1, -1)], "")
    request, messages = api.ListFleetEventsRequest(page_size=4), []
    for _ in range(2):
        page = await fleets.stub.ListFleetEvents(request)
        messages += [event.message for event in page.events]
        request.page_token = page.next_page_token
    assert messages == [f"Fleet {name} created" for name in (*reversed(names), "late")]
    assert request.page_token == ""
