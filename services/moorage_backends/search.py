"""The search for a machine: which offer to try next, and when and why to give up."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

from moorage.v1 import common_pb2
from moorage.v1.common_pb2 import Cause
from moorage.v1.resources_pb2 import Offer
from moorage_backends.adapter import Fault, Scope
from moorage_backends.offers import Catalog, rank, scope_key
from moorage_backends.tables import Attempt, Machine
from moorage_kit.clock import backoff_s
from moorage_kit.timeouts import Timeouts
from moorage_kit.waits import caused
from moorage_kit.wording import counted, sentence, spoken_duration

_RELIST_S = 5


@dataclass(frozen=True)
class Try:
    offer: Offer


@dataclass(frozen=True)
class Pause:
    why: str
    until: float


def decide_search(
    machine: Machine,
    catalog: Catalog,
    failed: Sequence[Attempt],
    recent_refusals: Sequence[tuple[Offer, Scope]],
    timeouts: Timeouts,
    now: float,
) -> Try | Pause | Cause:
    """`failed` holds this search's own attempts, oldest first. Only those can use an offer up."""
    refused = {scope_key(a.offer, Scope.OFFER) for a in failed if a.fault and not a.fault.passes}
    locked_out = {a.offer.backend for a in failed if a.fault is Fault.CREDENTIALS}
    untried = [
        offer
        for offer in catalog.in_stock
        if scope_key(offer, Scope.OFFER) not in refused and offer.backend not in locked_out
    ]
    pauses = {
        backend: pause
        for backend in {offer.backend for offer in untried}
        if (pause := _pause_for(backend, failed, timeouts)) and pause.until > now
    }
    hopes = list(pauses.values()) + [
        Pause(f"{backend} cannot list its offers: {error}", now + _RELIST_S)
        for backend, error in catalog.errors.items()
        if error.fault.passes
    ]
    if not untried and not hopes:
        return _exhausted(catalog, failed, now)
    if now >= machine.search_until:
        return _out_of_time(catalog, len(untried), failed, timeouts, now)
    if ready := [offer for offer in untried if offer.backend not in pauses]:
        return Try(rank(ready, machine.requirements, recent_refusals)[0])
    return min(hopes, key=lambda pause: pause.until)


def _pause_for(backend: str, failed: Sequence[Attempt], timeouts: Timeouts) -> Pause | None:
    latest_first = (a for a in reversed(failed) if a.offer.backend == backend)
    streak = list(takewhile(lambda a: a.fault is not None and a.fault.passes, latest_first))
    if not streak:
        return None
    last = streak[0]
    pause_s = max(last.retry_after_s, backoff_s(len(streak), timeouts.max_backoff_s))
    return Pause(f"{backend}: {last.fault}: {last.failure}", (last.failed_at or 0) + pause_s)


def _exhausted(catalog: Catalog, failed: Sequence[Attempt], now: float) -> Cause:
    lockouts = catalog.error_sentences + [
        f"{a.offer.backend} rejects the credentials: {a.failure}"
        for a in failed
        if a.fault is Fault.CREDENTIALS
    ]
    if lockouts:
        if others := [a for a in failed if a.fault is not Fault.CREDENTIALS]:
            lockouts.append(f"other offers were refused: {_tally(others)}")
        return caused(common_pb2.REASON_BACKEND_ERROR, sentence("; ".join(lockouts)), now)
    if failed and all(a.fault is Fault.BOOT for a in failed):
        message = f"no machine came up: {_tally(failed)}"
        return caused(common_pb2.REASON_PROVISIONING_TIMEOUT, sentence(message), now)
    message = catalog.why_none
    if failed:
        sold_out = f", and {len(catalog.sold_out)} sold out" if catalog.sold_out else ""
        message = f"every offer that matches was refused{sold_out}: {_tally(failed)}"
    return caused(common_pb2.REASON_NO_OFFERS, sentence(message), now)


def _out_of_time(
    catalog: Catalog, untried: int, failed: Sequence[Attempt], timeouts: Timeouts, now: float
) -> Cause:
    message = (
        f"the search for a machine ran out of time after {spoken_duration(timeouts.search_s)}, "
        f"with {counted(untried, 'offer')} left"
    )
    if details := catalog.error_sentences + ([_tally(failed)] if failed else []):
        message += f": {'; '.join(details)}"
    # More time would not have helped while the provider turned calls away.
    turned_away = not untried or any(a.fault and a.fault.passes for a in failed[-1:])
    reason = (
        common_pb2.REASON_BACKEND_ERROR if turned_away else common_pb2.REASON_PROVISIONING_TIMEOUT
    )
    return caused(reason, sentence(message), now)


def _tally(failed: Sequence[Attempt]) -> str:
    counts = Counter(attempt.fault for attempt in failed)
    by_cause = ", ".join(f"{count} {fault}" for fault, count in counts.most_common())
    return f"{by_cause}; the last, from {failed[-1].offer.backend}: {failed[-1].failure}"
