"""Where a gang goes. A pure function of a snapshot; the ledger carries the plan out."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from moorage.v1.resources_pb2 import Offer, Requirements, Resources
from moorage.v1.spec_pb2 import Placement
from moorage_fleet.listings import Listings, job_requirements, key_of
from moorage_fleet.snapshot import Snapshot
from moorage_fleet.tables import Fleet, Holder, Instance, Phase
from moorage_kit.hardware import Miss, blocks_needed, filter_miss, total_blocks, wants_gpus


@dataclass(frozen=True)
class Demand:
    holders: Sequence[Holder]
    placement: Placement
    setbacks: Mapping[str, tuple[int, str]] = field(default_factory=dict)


@dataclass(eq=False)
class Berth:
    """An instance as a plan uses it: one that exists, or one to add."""

    offer: Offer
    total_blocks: int
    free: list[int]
    source: Instance | Requirements

    @property
    def ready(self) -> bool:
        return isinstance(self.source, Instance) and self.source.phase is Phase.READY


@dataclass(frozen=True)
class Seat:
    holder: Holder
    berth: Berth
    blocks: Sequence[int]


@dataclass(frozen=True)
class Place:
    fleet: Fleet
    seats: Sequence[Seat]


@dataclass(frozen=True)
class AskOffers:
    wanted: Sequence[Requirements]


@dataclass(frozen=True)
class MakeRoom:
    """The instance must end first. It is either ending already, or idle and may give way."""

    instance: Instance


@dataclass(frozen=True)
class NoRoom:
    pass


def plan(
    snapshot: Snapshot, demand: Demand, listings: Listings
) -> Place | AskOffers | MakeRoom | NoRoom:
    """A gang goes into one fleet, whole: on free blocks if it can, else on new instances."""
    fleets = snapshot.allowed_fleets(demand.placement)

    def best(offers: Listings, *, choosy: bool) -> Place | None:
        places = (_seat_gang(snapshot, fleet, demand, offers, choosy=choosy) for fleet in fleets)
        return min(filter(None, places), key=_cost, default=None)

    if place := best({}, choosy=True):
        return place
    wanted = list(wanted_listings(fleets, demand))
    if any(key_of(requirements) not in listings for requirements in wanted):
        return AskOffers(wanted)
    if place := best(listings, choosy=True) or best(listings, choosy=False):
        return place
    for fleet in fleets if wanted else ():
        if room := room_from(snapshot, _in_the_way(snapshot, fleet, demand, listings)):
            return room
    return NoRoom()


def wanted_listings(fleets: Sequence[Fleet], demand: Demand) -> Iterator[Requirements]:
    for fleet in () if demand.placement.reuse_only else fleets:
        for holder in demand.holders:
            yield job_requirements(fleet, holder.resources, demand.placement)


def room_from(snapshot: Snapshot, in_the_way: Sequence[Instance]) -> MakeRoom | None:
    """One instance at a time, so that no more go than must."""
    ending = [instance for instance in in_the_way if instance.cause is not None]
    idle = sorted(filter(snapshot.may_give_way, in_the_way), key=lambda each: each.idle_since or 0)
    return next(map(MakeRoom, ending + idle), None)


def usable_berths(snapshot: Snapshot, fleet: Fleet, demand: Demand) -> list[Berth]:
    return [
        Berth(instance.offer, instance.total_blocks, snapshot.free_blocks(instance), instance)
        for instance in snapshot.staying(fleet)
        if not instance.unreachable
        and (instance.phase is Phase.READY or fleet.id not in demand.setbacks)
        and filter_miss(demand.placement.filter, instance.offer) is None
    ]


def new_berth(requirements: Requirements, offer: Offer) -> Berth:
    total = total_blocks(offer.hardware, requirements.blocks)
    assert total is not None, "backends lists only offers that split evenly"
    return Berth(offer, total, list(range(total)), requirements)


def blocks_to_take(berth: Berth, need: Resources) -> int | None:
    if not berth.free:
        return None
    count = blocks_needed(need, berth.offer.hardware, berth.total_blocks)
    return None if isinstance(count, Miss) or count > len(berth.free) else count


def cut_for_another(offer: Offer, fleet: Fleet, need: Resources) -> bool:
    """True for a `local` instance that was cut to another job's measure.

    It would give this job less than a new one, or GPUs that it did not ask for: a last resort.
    """
    asked = (fleet.spec.resources, need)
    has, whole = offer.hardware, offer.cut_from
    return offer.HasField("cut_from") and (
        (bool(has.gpus) and not any(map(wants_gpus, asked)))
        or (
            has.cpus <= whole.cpus - max(fleet.blocks, len(has.gpus), 1)
            and not any(r.cpus.HasField("max") for r in asked)
        )
        or (has.memory_gb < whole.memory_gb and not any(r.memory_gb.HasField("max") for r in asked))
    )


def _seat_gang(
    snapshot: Snapshot, fleet: Fleet, demand: Demand, listings: Listings, *, choosy: bool
) -> Place | None:
    berths = usable_berths(snapshot, fleet, demand)
    room = 0 if fleet.id in demand.setbacks else snapshot.room_to_grow(fleet)
    seats = []
    for holder in sorted(demand.holders, key=_size, reverse=True):
        need = holder.resources
        options = [
            (berth, count)
            for berth in berths
            if (count := blocks_to_take(berth, need))
            and not (
                choosy
                and isinstance(berth.source, Instance)
                and cut_for_another(berth.offer, fleet, need)
            )
        ]
        if not options:
            requirements = job_requirements(fleet, need, demand.placement)
            listing = listings.get(key_of(requirements))
            if room < 1 or listing is None or not listing.offers:
                return None
            room -= 1
            berths.append(new_berth(requirements, listing.offers[0]))
            options = [(berths[-1], blocks_to_take(berths[-1], need) or berths[-1].total_blocks)]
        berth, count = min(options, key=lambda option: _waste(*option))
        seats.append(Seat(holder, berth, berth.free[:count]))
        del berth.free[:count]
    return Place(fleet, sorted(seats, key=lambda seat: seat.holder.position))


def _size(holder: Holder) -> tuple[float, ...]:
    need = holder.resources
    return (wants_gpus(need), need.gpu.count.min, need.cpus.min, need.memory_gb.min)


def _waste(berth: Berth, count: int) -> tuple[float, ...]:
    """Ready before booting; then the fewest GPUs taken; then the tightest fit."""
    gpus = len(berth.offer.hardware.gpus) * count / berth.total_blocks
    return (not berth.ready, gpus, len(berth.free) - count, berth.offer.price)


def _cost(place: Place) -> tuple[float, ...]:
    berths = {seat.berth for seat in place.seats}
    added = [berth for berth in berths if isinstance(berth.source, Requirements)]
    return (
        bool(added),
        any(not berth.offer.HasField("price") for berth in added),
        sum(berth.offer.price for berth in added),
        *map(
            sum, zip(*(_waste(seat.berth, len(seat.blocks)) for seat in place.seats), strict=True)
        ),
    )


def _in_the_way(
    snapshot: Snapshot, fleet: Fleet, demand: Demand, listings: Listings
) -> list[Instance]:
    """The instances whose end could let the fleet take the gang."""
    leaving = [
        i for i in snapshot.members(fleet) if i.cause is not None or snapshot.may_give_way(i)
    ]
    if leaving and _seat_gang(snapshot.without(leaving), fleet, demand, listings, choosy=False):
        return leaving
    if snapshot.without(leaving).room_to_grow(fleet) < 1:
        return []
    holding_stock = {
        machine_id
        for requirements in wanted_listings([fleet], demand)
        for machine_id in listings[key_of(requirements)].held_by_machine_ids
    }
    return [instance for instance in snapshot.instances if instance.id in holding_stock]
