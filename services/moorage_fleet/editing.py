"""What users do to fleets: apply and delete."""

from collections.abc import Sequence
from dataclasses import replace

import grpc

from moorage.v1 import common_pb2
from moorage.v1.backends_pb2 import ListOffersResponse
from moorage.v1.spec_pb2 import FleetSpec
from moorage_fleet.ledger import Ledger, holders_on, idle_limit_s
from moorage_fleet.listings import fleet_requirements
from moorage_fleet.sizing import grow
from moorage_fleet.snapshot import Snapshot, read_snapshot
from moorage_fleet.tables import Fleet, Instance, fleets, instances, reservations
from moorage_kit.errors import UserError, not_found
from moorage_kit.names import made_up_name
from moorage_kit.waits import caused


def draft(project: str, spec: FleetSpec) -> Fleet:
    return Fleet(id="", project=project, created_at=0, name=spec.name, spec=spec, filling=True)


def named(snapshot: Snapshot, name: str) -> Fleet | None:
    return next((each for each in snapshot.fleets if each.name == name and not each.deleted), None)


def replaces_instances(old: Fleet, new: Fleet) -> bool:
    return old.is_default or fleet_requirements(old) != fleet_requirements(new)


def apply_fleet(ledger: Ledger, wanted: Fleet, listing: ListOffersResponse) -> Fleet:
    snapshot = read_snapshot(ledger.tx, ledger.project)
    if existing := named(snapshot, wanted.name):
        fleet = _update(ledger, snapshot, existing, wanted)
    else:
        spec = FleetSpec()
        spec.CopyFrom(wanted.spec)
        while not spec.name or named(snapshot, spec.name):
            spec.name = made_up_name(ledger.random)
        fleet = ledger.add_fleet(draft(ledger.project, spec))
    # Its instances are there when the call returns, so that a run applied next finds them.
    return fleets.update(ledger.tx, grow(ledger, fleet, listing))


def _update(ledger: Ledger, snapshot: Snapshot, old: Fleet, wanted: Fleet) -> Fleet:
    fleet = replace(old, spec=wanted.spec, is_default=False, filling=True)
    idle_first = sorted(
        snapshot.staying(old), key=lambda i: (bool(snapshot.held.get(i.id)), -i.number)
    )
    surplus = 0
    if replaces_instances(old, wanted):
        surplus = len(idle_first)
    elif fleet.spec.nodes.HasField("max"):
        surplus = max(len(idle_first) - fleet.spec.nodes.max, 0)
    _refuse_if_in_use(ledger, f"change fleet {old.name} in this way", idle_first[:surplus])
    cause = caused(common_pb2.REASON_FLEET_SPEC_MISMATCH, "Its fleet was changed.", ledger.now)
    for instance in idle_first[:surplus]:
        ledger.retire(instance, cause)
    for instance in idle_first[surplus:]:
        made_for = reservations.get(ledger.tx, instance.made_for) if instance.made_for else None
        instances.update(ledger.tx, replace(instance, idle_limit_s=idle_limit_s(fleet, made_for)))
    if fleet.spec != old.spec:
        ledger.record(f"Fleet {fleet.name} updated", fleet.target)
    return fleet


def delete_fleet(ledger: Ledger, fleet: Fleet, numbers: Sequence[int]) -> None:
    members = read_snapshot(ledger.tx, ledger.project).members(fleet)
    if unknown := set(numbers) - {instance.number for instance in members}:
        raise not_found("instance", f"{fleet.name}-{min(unknown)}", "See `moorage fleet`.")
    doomed = [i for i in members if i.cause is None and (not numbers or i.number in numbers)]
    what = f"instances of fleet {fleet.name}" if numbers else f"fleet {fleet.name}"
    _refuse_if_in_use(ledger, f"delete {what}", doomed)
    cause = caused(common_pb2.REASON_TERMINATED_BY_USER, "A user deleted it.", ledger.now)
    for instance in doomed:
        ledger.retire(instance, cause)
    if not numbers and not fleet.deleted:
        fleets.update(ledger.tx, replace(fleet, deleted=True, wait=None))


def _refuse_if_in_use(ledger: Ledger, action: str, doomed: Sequence[Instance]) -> None:
    for instance in doomed:
        for holder in holders_on(ledger.tx, instance):
            assert holder.reservation_id is not None
            run = reservations.require(ledger.tx, holder.reservation_id).run.name
            raise UserError(
                grpc.StatusCode.FAILED_PRECONDITION,
                "FLEET_IN_USE",
                f"Cannot {action}: run {run} is using instance {instance.name}. "
                f"Let the run finish, or stop it with `moorage stop {run}`.",
                {"fleet": instance.fleet_name, "run": run},
            )
