"""What the tests of fleet and its ledger share. It holds no test."""

import asyncio
import re
import uuid
from dataclasses import replace

from moorage.v1 import fleet_pb2 as api
from moorage.v1.common_pb2 import EventFilter, Target
from moorage.v1.resources_pb2 import Gpu, Range, Resources
from moorage.v1.spec_pb2 import ConfigurationText, Placement
from tests.support.waiting import eventually

PLACING, PROVISIONING = api.RESERVATION_STATUS_PLACING, api.RESERVATION_STATUS_PROVISIONING
READY, FAILED = api.RESERVATION_STATUS_READY, api.RESERVATION_STATUS_FAILED
RELEASED = api.RESERVATION_STATUS_RELEASED
IDLE, BUSY = api.INSTANCE_STATUS_IDLE, api.INSTANCE_STATUS_BUSY
TERMINATING, TERMINATED = api.INSTANCE_STATUS_TERMINATING, api.INSTANCE_STATUS_TERMINATED


def declared_gpus(count):
    return [
        Gpu(vendor="nvidia", name="H100", memory_gb=80, index=index, declared=True)
        for index in range(count)
    ]


def cpus(least, most=None):
    return Resources(cpus=Range(min=least, max=most))


def gpus(count):
    return Resources(gpu={"count": Range(min=count, max=count)})


def gang(*needs, run="train", **placement):
    """A request for one holder per need."""
    return api.ReserveBlocksRequest(
        reservation_id=uuid.uuid4().hex,
        run=Target(id=uuid.uuid4().hex, name=run),
        holders=[
            api.Holder(id=uuid.uuid4().hex, name=f"{run}-{n}", resources=need)
            for n, need in enumerate(needs or [Resources()])
        ],
        placement=Placement(**placement),
    )


def statuses(fleet):
    return [instance.status for instance in fleet.instances]


class Fleets:
    """FleetService as a test speaks to it."""

    def __init__(self, node):
        self.stub = node.fleet

    async def apply(self, settings, name="pool", request_id=""):
        text = f"{{type: fleet, name: {name}, {settings}}}"
        request = api.ApplyFleetRequest(
            configuration=ConfigurationText(text=text), request_id=request_id
        )
        return (await self.stub.ApplyFleet(request)).fleet

    async def up(self, settings, name="pool"):
        await self.apply(settings, name)
        return await self.until(lambda fleet: set(statuses(fleet)) <= {IDLE, BUSY}, name)

    async def get(self, name="pool", include_ended=False):
        request = api.GetFleetRequest(fleet=name, include_ended=include_ended)
        return (await self.stub.GetFleet(request)).fleet

    async def until(self, accept, name="pool", include_ended=False):
        return await eventually(lambda: self.get(name, include_ended), accept)

    async def delete(self, *numbers, name="pool"):
        request = api.DeleteFleetRequest(fleet=name, instance_numbers=numbers)
        return (await self.stub.DeleteFleet(request)).fleet

    async def reserve(self, request):
        return (await self.stub.ReserveBlocks(request)).reservation

    async def reservation(self, request):
        question = api.GetReservationRequest(reservation_id=request.reservation_id)
        return (await self.stub.GetReservation(question)).reservation

    async def outcome(self, request):
        """Reserves, and waits until that is ready, failed or released."""
        await self.reserve(request)
        return await eventually(
            lambda: self.reservation(request), lambda r: r.status not in (PLACING, PROVISIONING)
        )

    async def hold(self, request):
        """Returns the first holder's assignment."""
        reservation = await self.outcome(request)
        assert reservation.status == READY, reservation.cause.message
        return reservation.assignments[0]

    async def release(self, holder_id):
        request = api.ReleaseBlockRequest(holder_id=holder_id)
        return (await self.stub.ReleaseBlock(request)).freed_blocks

    async def use_once(self, request):
        """Leaves an idle instance, and returns it."""
        seat = await self.hold(request)
        await self.release(seat.holder_id)
        return seat.instance

    async def events(self, name="pool"):
        within = EventFilter(fleet_id=(await self.get(name)).id)
        request = api.ListFleetEventsRequest(filter=within, page_size=1000)
        return [event.message for event in (await self.stub.ListFleetEvents(request)).events]

    async def busy_counts(self):
        return re.findall(r"(\d+/\d+) blocks busy", "\n".join(await self.events()))


class Meddling:
    """`local`, with calls that a test can hold up, and offers and machines that it can change."""

    def __init__(self, local):
        self._local = local
        self.may_create, self.may_delete = asyncio.Event(), asyncio.Event()
        self.may_create.set()
        self.may_delete.set()
        self.orders = []
        self.deletions = 0
        self.offers_first = []
        self.refusal = lambda order: None
        self.delivered_hardware = None
        self.after_listing = None

    def __getattr__(self, name):
        return getattr(self._local, name)

    async def list_offers(self, requirements):
        offers = [*self.offers_first, *await self._local.list_offers(requirements)]
        if self.after_listing:
            await self.after_listing()
        return offers

    async def create(self, order):
        self.orders.append(order)
        await self.may_create.wait()
        if refusal := self.refusal(order):
            raise refusal
        return await self._local.create(order)

    async def find(self, order, provider_id):
        found = await self._local.find(order, provider_id)
        return [replace(each, hardware=self.delivered_hardware or each.hardware) for each in found]

    async def delete(self, order, provider_id):
        self.deletions += 1
        await self.may_delete.wait()
        await self._local.delete(order, provider_id)


async def start_meddling(cluster, **shape):
    local = cluster.adapters["main"]["local"] = Meddling(cluster.local(**shape))
    return Fleets(await cluster.start("fleet", "backends")), local


def machines_on_disk(cluster):
    return sorted((cluster.home / "local").glob("moorage-*"))
