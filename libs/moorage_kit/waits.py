"""Waits and causes: why something has not happened yet, and why it ended."""

from moorage.v1.common_pb2 import Cause, Reason, Wait
from moorage_kit.clock import instant, timestamp


def waiting(
    current: Wait | None, kind: str, message: str, now: float, limit_s: float | None
) -> Wait:
    """Enters a wait, or rewords the one in progress. Its deadline is set once and never renewed."""
    if current is not None and current.kind == kind:
        reworded = Wait()
        reworded.CopyFrom(current)
        reworded.message = message
        return reworded
    deadline = None if limit_s is None else timestamp(now + limit_s)
    return Wait(kind=kind, message=message, since=timestamp(now), deadline=deadline)


def relayed(wait: Wait, prefix: str) -> Wait:
    """Another service's wait, passed on with its deadline, which is still theirs to enforce."""
    return waiting(wait, wait.kind, f"{prefix}: {wait.message}", 0, None)


def deadline_of(wait: Wait | None) -> float | None:
    return instant(wait.deadline) if wait is not None and wait.HasField("deadline") else None


def expired(wait: Wait | None, kind: str, now: float) -> bool:
    deadline = deadline_of(wait)
    return wait is not None and wait.kind == kind and deadline is not None and now >= deadline


def caused(reason: Reason.ValueType, message: str, now: float) -> Cause:
    return Cause(reason=reason, message=message, time=timestamp(now))


def reason_name(cause: Cause) -> str:
    return Reason.Name(cause.reason).removeprefix("REASON_").lower()
