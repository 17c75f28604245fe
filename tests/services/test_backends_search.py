"""If capacity exists, the search gets it; if not, it says what really stood in the way."""

from dataclasses import replace

import pytest

from moorage.v1 import backends_pb2 as api
from moorage.v1 import common_pb2
from moorage.v1.resources_pb2 import Range, Resources
from moorage_kit.timeouts import Timeouts
from tests.fakes.cloud import Buyer, Cloud, CloudAdapter, offer
from tests.support.waiting import eventually


@pytest.fixture
async def cloud():
    async with Cloud() as cloud:
        yield cloud


@pytest.fixture
async def buyer(cloud, cluster):
    cluster.adapters = {"main": {"cloud": cloud.adapter}}
    cluster.timeouts = Timeouts(max_backoff_s=0.05)
    return Buyer(await cluster.start("backends"))


async def test_the_last_of_hundreds_of_offers_is_reached_and_is_first_next_time(cloud, buyer):
    cloud.offers = [offer(f"kind{n}", price=n) for n in range(1, 201)]
    cloud.refusal = lambda order: None if order["kind"] == "kind200" else "no_stock"
    await buyer.create("first")
    await eventually(cloud.billed)
    first = await buyer.outcome("first")
    assert [order["kind"] for order in cloud.orders] == [f"kind{n}" for n in range(1, 201)]
    assert [a.offer.price for a in first.attempts] == list(range(101, 201))

    second = await buyer.buy("second")
    assert [attempt.offer.instance_type for attempt in second.attempts] == ["kind200"]
    assert (await buyer.offers()).total_size == 200
    assert cloud.billed() == [first.provider_id, second.provider_id]


async def test_on_demand_is_reached_while_spot_is_barred(cloud, buyer):
    cloud.offers = [offer(f"kind{n}", 0.1, spot=True) for n in range(50)] + [offer(price=9)]
    cloud.refusal = lambda order: "spot_barred" if order["spot"] else None
    machine = await buyer.buy()
    assert [order["spot"] for order in cloud.orders] == [True, False]
    assert cloud.billed() == [machine.provider_id]


async def test_refusals_are_counted_by_cause_and_remove_no_offer(cloud, buyer):
    cloud.offers = [offer("a", 1), offer("b", 2), offer("c", 3), offer("d", 0, sold_out=True)]
    cloud.refusal = lambda order: "quota" if order["kind"] == "c" else "no_stock"
    cause = (await buyer.buy()).cause
    assert cause.reason == common_pb2.REASON_NO_OFFERS
    assert "1 sold out: 2 out of stock, 1 over quota; the last, from cloud: quota" in cause.message

    cloud.refusal = lambda order: None
    assert cloud.billed() == []
    assert (await buyer.buy("again")).offer.instance_type == "a"


async def test_a_refusal_as_long_as_a_page_is_kept_short(cloud, buyer):
    cloud.refusal = lambda order: "bad\0 " + "x" * 100_000
    cause = (await buyer.buy()).cause
    assert "1 rejected as invalid; the last, from cloud: bad xxx" in cause.message
    assert len(cause.message) < 1000
    assert cloud.billed() == []


async def test_the_constraint_that_removed_the_last_offers_is_named(cloud, buyer):
    wanted = {"job_resources": Resources(cpus=Range(min=2), memory_gb=Range(min=64))}
    assert "`memory: 64GB..`" in (await buyer.offers(**wanted)).why_none
    cause = (await buyer.buy(**wanted)).cause
    assert cause.reason == common_pb2.REASON_NO_OFFERS
    assert "`memory: 64GB..`" in cause.message
    assert cloud.orders == []


@pytest.mark.parametrize("operation", ["offers", "account", "create"])
async def test_a_rejected_key_is_reported_as_itself(cloud, buyer, operation):
    cloud.offers = [offer("a"), offer("b")]
    cloud.failing = {operation: 401}
    cause = (await buyer.buy()).cause
    assert cause.reason == common_pb2.REASON_BACKEND_ERROR
    assert "HTTP 401" in cause.message
    assert cloud.calls[operation] == 1
    assert cloud.billed() == []


@pytest.mark.parametrize("operation", ["offers", "create"])
async def test_a_rate_limit_that_lasts_is_reported_as_itself(cloud, cluster, buyer, operation):
    cloud.failing = {operation: 429}
    deadline = (await buyer.create()).waiting_for.deadline
    await buyer.restart()
    assert (await buyer.waits_for("HTTP 429")).waiting_for.deadline == deadline
    cluster.clock.jump(cluster.timeouts.search_s)
    cause = (await buyer.outcome()).cause
    assert cause.reason == common_pb2.REASON_BACKEND_ERROR
    assert "HTTP 429" in cause.message
    assert cloud.billed() == []


async def test_a_rate_limit_that_passes_uses_up_no_offer(cloud, buyer):
    cloud.failing = {"create": 429}
    await buyer.create()
    await cloud.asked_again("create")
    cloud.failing = {}
    machine = await buyer.outcome()
    assert cloud.billed() == [machine.provider_id]


async def test_running_out_of_time_is_not_called_a_lack_of_capacity(cloud, cluster, buyer):
    cloud.offers = [offer("a"), offer("b"), offer("c")]
    cloud.refusal = lambda order: "no_stock"
    release = cloud.hold_next("create")
    await buyer.create()
    await eventually(lambda: cloud.orders)
    cluster.clock.jump(cluster.timeouts.search_s)
    release.set()
    cause = (await buyer.outcome()).cause
    assert cause.reason == common_pb2.REASON_PROVISIONING_TIMEOUT
    assert "ran out of time after 20m, with 2 offers left: 1 out of stock" in cause.message
    assert cloud.billed() == []


async def test_a_machine_that_never_comes_up_is_a_refusal_and_is_deleted(cloud, cluster, buyer):
    cloud.offers, cloud.new_state = [offer("broken", 1), offer("sound", 2)], "booting"
    await buyer.create()
    await buyer.waits_for("cloud is starting the machine")
    cloud.new_state = "running"
    cluster.clock.jump(cluster.timeouts.boot_s)
    machine = await buyer.outcome()
    assert machine.offer.instance_type == "sound"
    assert machine.attempts[0].failure == "the machine was not up after 15m"
    await buyer.until(lambda machine: machine.attempts[0].status == api.ATTEMPT_STATUS_SETTLED)
    assert cloud.billed() == [machine.provider_id]


async def test_a_lookup_that_never_works_holds_the_search_only_for_a_while(cloud, cluster, buyer):
    cloud.failing = {"create": 500, "find": 503}
    await buyer.create()
    await buyer.waits_for("cannot learn whether")
    cloud.failing = {"find": 503}
    cluster.clock.jump(cluster.timeouts.settle_s)
    await eventually(cloud.billed)
    cloud.failing = {}
    assert cloud.billed() == [(await buyer.outcome()).provider_id]


class FaultyAdapter(CloudAdapter):
    """Its answers make the steps themselves raise."""

    def __init__(self, sound):
        vars(self).update(vars(sound))
        self.lists_junk = False

    async def list_offers(self, requirements):
        return [None] if self.lists_junk else await super().list_offers(requirements)

    async def find(self, order, provider_id):
        return [replace(each, hardware="junk") for each in await super().find(order, provider_id)]


async def test_steps_that_keep_raising_end_the_machine_and_its_bill(cloud, cluster):
    adapter = FaultyAdapter(cloud.adapter)
    cluster.adapters = {"main": {"cloud": adapter}}
    buyer = Buyer(await cluster.start("backends", timeouts=Timeouts(trouble_s=40)))
    await buyer.create()
    await buyer.waits_for("TypeError")
    adapter.lists_junk = True
    cluster.clock.jump(40)
    await buyer.waits_for("AttributeError")
    cluster.clock.jump(40)
    ended = await buyer.until(lambda machine: machine.status == api.MACHINE_STATUS_TERMINATED)
    assert ended.cause.reason == common_pb2.REASON_SERVER_ERROR
    assert cloud.billed() == []


async def test_hanging_calls_hold_up_no_other_machine(cloud, buyer):
    # More of them than a service has database connections.
    stuck = [f"stuck{n}" for n in range(10)]
    releases = [cloud.hold_next("create") for _ in stuck]
    for key in stuck:
        await buyer.create(key)
    await eventually(lambda: len(cloud.orders) == len(stuck))

    assert (await buyer.buy()).status == api.MACHINE_STATUS_RUNNING
    await buyer.get_rid_of()
    assert not any([await buyer.terminate(key) for key in stuck])
    for release in releases:
        release.set()
    for key in stuck:
        await buyer.get_rid_of(key)
    assert cloud.billed() == []
