"""Which offers match, and in what order to try them."""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter

from moorage.v1.resources_pb2 import Offer, Requirements
from moorage_backends.adapter import ProviderError, Scope
from moorage_kit.hardware import describe_hardware, offer_miss

# How long a refusal demotes its scope.
DEMOTION_S = 10 * 60
# After this many refusals, what they have in common gives way to something unlike them.
_REFUSALS_PER_STEP = 3
# What a cloud machine should have where the user wrote no minimum.
_USUAL_MINIMUMS = {"cpus": 2, "memory_gb": 8, "disk_gb": 100}
_SCOPE_FIELDS = {
    Scope.OFFER: attrgetter("backend", "region", "zone", "instance_type", "spot"),
    Scope.ZONE: attrgetter("backend", "region", "zone"),
    Scope.REGION: attrgetter("backend", "region"),
    Scope.MARKET: attrgetter("backend", "spot"),
}


@dataclass(frozen=True)
class Catalog:
    in_stock: Sequence[Offer]
    sold_out: Sequence[Offer]
    errors: Mapping[str, ProviderError]
    # If nothing matches, in stock or not: the constraint that removed the last offers.
    mismatch: str

    @property
    def error_sentences(self) -> list[str]:
        return [f"{name} cannot list its offers: {error}" for name, error in self.errors.items()]

    @property
    def why_none(self) -> str:
        if self.in_stock:
            return ""
        if held := next((offer for offer in self.sold_out if offer.held_by_machine_ids), None):
            return f"what {held.backend} has that matches is taken by other instances"
        if self.sold_out:
            return f"every offer that matches is sold out ({len(self.sold_out)} in all)"
        return self.mismatch


def sift(
    offers: Sequence[Offer],
    requirements: Requirements,
    errors: Mapping[str, ProviderError],
    *,
    configured: Sequence[str],
    asked: Sequence[str],
) -> Catalog:
    misses = [(offer_miss(requirements, offer), offer) for offer in offers]
    matching = [offer for miss, offer in misses if miss is None]
    if matching:
        mismatch = ""
    elif misses:
        miss, closest = max(
            ((m, o) for m, o in misses if m),
            key=lambda pair: (pair[0].passed, len(pair[1].hardware.gpus)),
        )
        hardware = describe_hardware(closest.hardware)
        mismatch = (
            f"no offer meets {miss.constraint}; the closest, from {closest.backend}, has {hardware}"
        )
    elif not configured:
        mismatch = "the project has no backend in server.yml"
    elif not asked:
        mismatch = f"`backends` rules out all that the project has: {', '.join(configured)}"
    else:
        mismatch = "no backend lists any offer"
    return Catalog(
        in_stock=[offer for offer in matching if not offer.sold_out],
        sold_out=[offer for offer in matching if offer.sold_out],
        errors=errors,
        mismatch=mismatch,
    )


def scope_key(offer: Offer, scope: Scope) -> Hashable:
    """Equal for two offers that lie in the same scope."""
    return scope, _SCOPE_FIELDS[scope](offer)


def rank(
    offers: Iterable[Offer], requirements: Requirements, refusals: Iterable[tuple[Offer, Scope]]
) -> list[Offer]:
    """Cheapest first, but for what recent refusals cast doubt on. No offer is ever removed."""
    doubts = [(offer, scope) for offer, scope in refusals if scope is not Scope.NONE]
    demoted = {scope_key(offer, scope) for offer, scope in doubts}
    scopes = {scope for _, scope in doubts}
    refused = {scope_key(offer, Scope.OFFER) for offer, _ in doubts}
    shared = Counter(trait for offer, _ in doubts for trait in _traits(offer))

    def order(offer: Offer) -> tuple[object, ...]:
        return (
            any(scope_key(offer, scope) in demoted for scope in scopes),
            scope_key(offer, Scope.OFFER) in refused,
            _below_usual(offer, requirements),
            sum(shared[trait] // _REFUSALS_PER_STEP for trait in _traits(offer)),
            not offer.HasField("price"),
            offer.price,
        )

    return sorted(offers, key=order)


def _traits(offer: Offer) -> tuple[Hashable, ...]:
    return (
        scope_key(offer, Scope.REGION),
        scope_key(offer, Scope.MARKET),
        (offer.backend, offer.instance_type),
    )


def _below_usual(offer: Offer, requirements: Requirements) -> bool:
    written = (requirements.fleet_resources, requirements.job_resources)
    return not offer.HasField("cut_from") and any(
        getattr(offer.hardware, name) < least and not any(r.HasField(name) for r in written)  # type: ignore[arg-type]
        for name, least in _USUAL_MINIMUMS.items()
    )
