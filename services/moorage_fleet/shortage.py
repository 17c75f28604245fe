"""Says why a gang found no room: what it needed, what was free, and why no fleet could grow."""

from moorage.v1 import common_pb2
from moorage.v1.common_pb2 import Cause, Reason
from moorage_fleet.listings import Listings, key_of, why_no_offers
from moorage_fleet.planning import Demand, wanted_listings
from moorage_fleet.snapshot import Snapshot
from moorage_fleet.tables import Fleet, Instance
from moorage_kit.hardware import Miss, blocks_needed, describe_hardware, filter_miss
from moorage_kit.waits import caused
from moorage_kit.wording import counted, sentence

_NO_CAPACITY = common_pb2.REASON_FAILED_TO_START_DUE_TO_NO_CAPACITY
_FLEETS_SHOWN = 5
# What an instance's end means for the job that waited for it.
_JOB_REASONS = {
    common_pb2.REASON_BACKEND_ERROR: common_pb2.REASON_BACKEND_ERROR,
    common_pb2.REASON_INTERRUPTED_BY_NO_CAPACITY: common_pb2.REASON_INTERRUPTED_BY_NO_CAPACITY,
    common_pb2.REASON_PROVISIONING_TIMEOUT: common_pb2.REASON_WAITING_INSTANCE_LIMIT_EXCEEDED,
    common_pb2.REASON_SERVER_ERROR: common_pb2.REASON_SERVER_ERROR,
    common_pb2.REASON_UNREACHABLE: common_pb2.REASON_INSTANCE_UNREACHABLE,
}


def setback_from(instance: Instance) -> tuple[int, str]:
    assert instance.cause is not None
    reason = _JOB_REASONS.get(instance.cause.reason, _NO_CAPACITY)
    return reason, f"instance {instance.name} ended: {instance.cause.message.removesuffix('.')}"


def explain_shortage(snapshot: Snapshot, demand: Demand, listings: Listings, now: float) -> Cause:
    for reason, message in demand.setbacks.values():
        if reason != _NO_CAPACITY:
            return caused(
                Reason.ValueType(reason), sentence(f"The job never started: {message}"), now
            )
    fleets = snapshot.allowed_fleets(demand.placement)
    if not fleets:
        names = " or ".join(demand.placement.fleets)
        message = f"No capacity: there is no fleet {names}. Create it, or change `fleets`."
        return caused(_NO_CAPACITY, message, now)
    accounts = " ".join(
        sentence(
            f"In fleet {fleet.name}, {_stock(snapshot, fleet, demand)}"
            f"{_growth(snapshot, fleet, demand, listings)}"
        )
        for fleet in fleets[:_FLEETS_SHOWN]
    )
    if any(listing.backend_errors and not listing.offers for listing in listings.values()):
        return caused(common_pb2.REASON_BACKEND_ERROR, f"A backend failed. {accounts}", now)
    return caused(_NO_CAPACITY, f"No capacity. {accounts}", now)


def _stock(snapshot: Snapshot, fleet: Fleet, demand: Demand) -> str:
    members = snapshot.staying(fleet)
    fits = [(instance, _blocks_for_gang(instance, demand)) for instance in members]
    suitable = [(instance, count) for instance, count in fits if not isinstance(count, Miss)]
    if suitable:
        needed = min(count for _, count in suitable)
        free = sum(len(snapshot.free_blocks(each)) for each, _ in suitable if not each.unreachable)
        stock = f"{counted(needed, 'block')} {_verb(needed)} needed and {free} {_verb(free)} free"
        if free >= needed:
            stock += ", but too few on any one instance"
        if silent := sum(instance.unreachable for instance, _ in suitable):
            stock += f" ({counted(silent, 'instance')} cannot be reached)"
        return f"{stock}, and "
    misses = [(instance, miss) for instance, miss in fits if isinstance(miss, Miss)]
    if misses:
        closest, miss = max(misses, key=lambda pair: pair[1].passed)
        blocks = counted(closest.total_blocks, "block")
        has = f"{describe_hardware(closest.offer.hardware)}, in {blocks}"
        return f"no instance meets {miss.constraint} ({closest.name} has {has}), and "
    return "there is no instance, and " if demand.placement.reuse_only else ""


def _blocks_for_gang(instance: Instance, demand: Demand) -> int | Miss:
    if miss := filter_miss(demand.placement.filter, instance.offer):
        return Miss(-1, miss.constraint)
    total = 0
    for holder in demand.holders:
        count = blocks_needed(holder.resources, instance.offer.hardware, instance.total_blocks)
        if isinstance(count, Miss):
            return count
        total += count
    return total


def _growth(snapshot: Snapshot, fleet: Fleet, demand: Demand, listings: Listings) -> str:
    if demand.placement.reuse_only:
        return "`--reuse` (`creation_policy: reuse`) ruled out new instances"
    if fleet.id in demand.setbacks:
        return demand.setbacks[fleet.id][1]
    if snapshot.room_to_grow(fleet) > 0:
        for requirements in wanted_listings([fleet], demand):
            if not (listing := listings[key_of(requirements)]).offers:
                return why_no_offers(listing)
    return f"`nodes` allows no more than {counted(fleet.spec.nodes.max, 'instance')}"


def _verb(count: int) -> str:
    return "was" if count == 1 else "were"
