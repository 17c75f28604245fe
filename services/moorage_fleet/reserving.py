"""Carries a reservation from its request to blocks that its jobs may start on."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from moorage.v1.common_pb2 import Cause
from moorage.v1.fleet_pb2 import ReserveBlocksRequest
from moorage_fleet.ledger import Ledger, holders_where, settled
from moorage_fleet.listings import Listings, fetch_listings
from moorage_fleet.planning import NO_CAPACITY, AskOffers, Demand, MakeRoom, NoRoom, Place, plan
from moorage_fleet.seating import Berth
from moorage_fleet.shortage import explain_shortage, setback_from
from moorage_fleet.snapshot import Snapshot, read_snapshot
from moorage_fleet.tables import (
    Holder,
    Instance,
    Phase,
    Reservation,
    Stage,
    holders,
    instances,
    reservations,
)
from moorage_kit.database import Tx
from moorage_kit.errors import invalid_request
from moorage_kit.reconciler import Driver, Lease
from moorage_kit.service import Surroundings
from moorage_kit.waits import caused, expired, waiting
from moorage_kit.wording import spoken_duration

if TYPE_CHECKING:
    from moorage.v1.backends_pb2_grpc import BackendServiceAsyncStub

_ROOM = "room"
_ROOM_LIMIT_S = 120


def open_reservation(ledger: Ledger, request: ReserveBlocksRequest) -> None:
    """Records a request, and meets it at once if the blocks are there. A repeat does nothing."""
    tx = ledger.tx
    reservation = reservations.insert(
        tx,
        Reservation(
            id=request.reservation_id,
            project=request.project,
            created_at=ledger.now,
            wait=waiting(None, "offers", "asking the backends for offers", ledger.now, None),
            run=request.run,
            placement=request.placement,
        ),
    )
    if reservation is None:
        return
    gang = [
        Holder(holder.id, reservation.id, position, holder.name, holder.resources)
        for position, holder in enumerate(request.holders)
    ]
    taken = [holder.id for holder in gang if not tx.insert_if_absent(holders, vars(holder))]
    if not taken:
        advance(ledger, reservation, {})
    elif all(holder.released for holder in holders_where(tx, holders.c.id.in_(taken))):
        reservations.update(tx, settled(reservation, Stage.RELEASED, ledger.now))
    else:
        raise invalid_request(f"Holder {taken[0]} is already in a reservation.")


def advance(ledger: Ledger, reservation: Reservation, listings: Listings) -> AskOffers | None:
    """Takes a reservation as far as it can go without asking anyone."""
    gang = holders_where(ledger.tx, holders.c.reservation_id == reservation.id)
    changed: Reservation | AskOffers
    if reservation.stage is Stage.PLACING:
        changed = _place(ledger, reservation, gang, listings)
    else:
        changed = _check_instances(ledger, reservation, gang)
    if isinstance(changed, AskOffers):
        return changed
    if changed != reservation:
        reservations.update(ledger.tx, replace(changed, trouble=None))
    return None


def _place(
    ledger: Ledger, reservation: Reservation, gang: Sequence[Holder], listings: Listings
) -> Reservation | AskOffers:
    snapshot, now = read_snapshot(ledger.tx, ledger.project), ledger.now
    setbacks = {
        fleet_id: setback
        for fleet_id, setback in reservation.setbacks.items()
        if not (reservation.stock_returned and setback[0] == NO_CAPACITY)
    }
    demand = Demand(gang, reservation.placement, setbacks)
    match plan(snapshot, demand, listings):
        case AskOffers() as ask:
            return ask
        case Place() as place:
            _carry_out(ledger, snapshot, reservation, place)
            if all(seat.berth.ready for seat in place.seats):
                return settled(reservation, Stage.READY, now)
            return replace(
                reservation,
                stage=Stage.PROVISIONING,
                wait=None,
                setbacks=setbacks,
                stock_returned=False,
            )
        case MakeRoom(instance) if expired(reservation.wait, _ROOM, now):
            message = (
                f"No capacity. Instance {instance.name} had to end to make room, and was still "
                f"there after {spoken_duration(_ROOM_LIMIT_S)}. See `moorage fleet`."
            )
            return failed(reservation, caused(NO_CAPACITY, message, now), now)
        case MakeRoom(instance):
            ledger.give_way(instance, f"run {reservation.run.name}")
            message = f"instance {instance.name} is ending, to make room"
            wait = waiting(reservation.wait, _ROOM, message, now, _ROOM_LIMIT_S)
            return replace(reservation, wait=wait)
        case NoRoom():
            return failed(reservation, explain_shortage(snapshot, demand, listings, now), now)


def _carry_out(ledger: Ledger, snapshot: Snapshot, reservation: Reservation, place: Place) -> None:
    fleet = place.fleet if place.fleet.id else ledger.add_fleet(place.fleet)
    added: dict[Berth, Instance] = {}
    for seat in place.seats:
        instance = seat.berth.source
        if not isinstance(instance, Instance):
            if seat.berth not in added:
                added[seat.berth] = ledger.add_instance(fleet, seat.berth, reservation)
            instance = added[seat.berth]
        ledger.take(seat.holder, reservation.run, instance, seat.blocks)
    if added and fleet.spec.nodes.min:
        # One that only `nodes.min` kept past its idle time may go now.
        for instance in snapshot.staying(fleet):
            if not snapshot.held.get(instance.id):
                instances.wake(ledger.tx, instance.id)


def _check_instances(
    ledger: Ledger, reservation: Reservation, gang: Sequence[Holder]
) -> Reservation:
    used = instances.where(ledger.tx, instances.c.id.in_({holder.instance_id for holder in gang}))
    lost = [instance for instance in used if instance.cause is not None]
    if not lost and all(holder.instance_id for holder in gang):
        ready = all(instance.phase is Phase.READY for instance in used)
        return settled(reservation, Stage.READY, ledger.now) if ready else reservation
    # No job has started, so the gang can be placed afresh.
    for holder in gang:
        ledger.unseat(holder, reservation.run)
    setbacks = dict(reservation.setbacks) | {
        instance.fleet_id: setback_from(instance)
        for instance in lost
        # A search made under another run's constraints says nothing about this one's chances.
        if instance.made_for in (None, reservation.id)
    }
    wait = waiting(None, "offers", "looking for another instance", ledger.now, None)
    return replace(reservation, stage=Stage.PLACING, setbacks=setbacks, wait=wait)


def failed(reservation: Reservation, cause: Cause, now: float) -> Reservation:
    return replace(settled(reservation, Stage.FAILED, now), cause=cause)


class ReservationDriver(Driver[Reservation]):
    def __init__(
        self, world: Surroundings, backends: "BackendServiceAsyncStub", lease: Lease[Reservation]
    ) -> None:
        self._world = world
        self._backends = backends
        self._lease = lease

    async def step(self, row: Reservation) -> float | None:
        listings: Listings = {}

        def attempt(tx: Tx) -> AskOffers | None:
            ledger = Ledger(tx, row.project, self._world)
            self._lease.confirm(tx)
            return advance(ledger, row, listings)

        while ask := await self._world.db.write(attempt):
            listings = await fetch_listings(self._backends, row.project, ask.wanted)
        return None

    def give_up(self, row: Reservation, cause: Cause) -> Reservation | None:
        holds_nothing = row.stage is Stage.PLACING
        return failed(row, cause, self._world.clock.now()) if holds_nothing else None
