"""What the state of its machine and its agent means for an instance that is still wanted."""

from dataclasses import replace

from moorage.v1 import backends_pb2, common_pb2
from moorage.v1.backends_pb2 import Machine
from moorage.v1.common_pb2 import Cause
from moorage_fleet.contact import Answering, Contact, Silent
from moorage_fleet.tables import Instance, Phase
from moorage_kit.hardware import describe_hardware, offer_miss
from moorage_kit.timeouts import Timeouts
from moorage_kit.waits import caused, expired, waiting
from moorage_kit.wording import sentence, spoken_duration

_AGENT = "agent"
_UNREACHABLE = "unreachable"


def after_machine(
    instance: Instance, machine: Machine, timeouts: Timeouts, now: float
) -> Instance | Cause:
    if machine.HasField("cause"):
        return machine.cause
    if instance.endpoint is not None:
        return instance
    if machine.status == backends_pb2.MACHINE_STATUS_SEARCHING:
        return replace(instance, phase=Phase.PENDING, provider_id="", wait=machine.waiting_for)
    if miss := offer_miss(instance.requirements, machine.offer):
        # Kept, it would seat nobody, and its gang would order one machine after another.
        has = describe_hardware(machine.offer.hardware)
        message = f"Its machine came with {has}, and does not meet {miss.constraint}."
        return caused(common_pb2.REASON_BACKEND_ERROR, message, now)
    made = replace(
        instance, phase=Phase.PROVISIONING, offer=machine.offer, provider_id=machine.provider_id
    )
    if machine.status == backends_pb2.MACHINE_STATUS_BOOTING:
        return replace(made, wait=machine.waiting_for)
    wait = waiting(instance.wait, _AGENT, "starting its agent", now, timeouts.boot_s)
    return replace(made, address=machine.address, endpoint=machine.endpoint, wait=wait)


def after_contact(
    instance: Instance, contact: Contact | None, timeouts: Timeouts, now: float
) -> Instance | Cause:
    """`contact` is None until this replica has dialled, so a restart alone ends nothing."""
    match contact:
        case None:
            return instance
        case Answering(agent_id) if instance.agent_id not in ("", agent_id):
            message = "Its machine came back with a blank disk."
            return caused(common_pb2.REASON_UNREACHABLE, message, now)
        case Answering(agent_id) if instance.phase is not Phase.READY:
            return replace(
                instance, phase=Phase.READY, agent_id=agent_id, idle_since=now, wait=None
            )
        case Answering():
            return replace(instance, unreachable=False, wait=None)
        case Silent(why) if expired(instance.wait, _AGENT, now):
            message = f"Its agent did not answer within {spoken_duration(timeouts.boot_s)}: {why}"
            return caused(common_pb2.REASON_PROVISIONING_TIMEOUT, sentence(message), now)
        case Silent(why) if instance.phase is not Phase.READY:
            wait = waiting(
                instance.wait, _AGENT, f"starting its agent: {why}", now, timeouts.boot_s
            )
            return replace(instance, wait=wait)
        case Silent(why) if expired(instance.wait, _UNREACHABLE, now):
            # No network lies between the server and `local`, so the silence is the instance's own.
            message = (
                f"Its agent did not answer for {spoken_duration(timeouts.unreachable_s)}: {why}"
            )
            return caused(common_pb2.REASON_UNREACHABLE, sentence(message), now)
        case Silent(why):
            message = f"its agent does not answer: {why}"
            wait = waiting(instance.wait, _UNREACHABLE, message, now, timeouts.unreachable_s)
            return replace(instance, unreachable=True, wait=wait)


def expires_at(instance: Instance) -> float | None:
    """When the instance should end if it is spare by then."""
    if instance.phase is Phase.PENDING and instance.made_for is not None:
        # The run that wanted it has gone, and nothing has been bought yet.
        return instance.idle_since
    if instance.phase is not Phase.READY or instance.idle_limit_s is None:
        return None
    return (instance.idle_since or 0) + instance.idle_limit_s


def idle_cause(instance: Instance, now: float) -> Cause:
    message = "No job waited for it any more."
    if instance.phase is Phase.READY:
        message = f"It was idle for {spoken_duration(instance.idle_limit_s or 0)}."
    return caused(common_pb2.REASON_IDLE_TIMEOUT, message, now)
