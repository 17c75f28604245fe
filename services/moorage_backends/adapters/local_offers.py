"""What `local` sells: instances cut to measure from the server's own machine.

CPUs and memory are shared, so every instance may have all of them. Each GPU is sold once.
"""

from collections.abc import Iterator, Mapping, Sequence
from math import inf

from moorage.v1.resources_pb2 import Gpu, Hardware, Offer, Range, Requirements
from moorage_kit.hardware import offer_miss, wants_gpus


def cut_offers(
    whole: Hardware,
    requirements: Requirements,
    gpu_holders: Mapping[int, str],
    filled_by: Sequence[str] | None,
) -> list[Offer]:
    """`gpu_holders` maps a GPU's index to its machine. At the cap, `filled_by` is all machines."""
    offers = []
    for gpus, holders in _gpu_sets(whole, requirements, gpu_holders):
        cuts = [_offer(whole, cut) for cut in _cuts(whole, requirements, gpus)]
        # With no cut that fits, the one that comes closest shows the user what stands in the way.
        offer = max(cuts, key=lambda cut: getattr(offer_miss(requirements, cut), "passed", inf))
        offer.held_by_machine_ids.extend(holders or filled_by or ())
        offer.sold_out = bool(holders) or filled_by is not None
        offers.append(offer)
    return offers


def same_model(gpus: Sequence[Gpu], like: Gpu) -> list[Gpu]:
    return [gpu for gpu in gpus if (gpu.name, gpu.memory_gb) == (like.name, like.memory_gb)]


def _gpu_sets(
    whole: Hardware, requirements: Requirements, holders: Mapping[int, str]
) -> Iterator[tuple[list[Gpu], list[str]]]:
    """Each number of each model of GPU, fewest first, with the machines that stand in its way."""
    asked = wants_gpus(requirements.fleet_resources) or wants_gpus(requirements.job_resources)
    if not asked or not whole.gpus:
        yield [], []
        return
    for like in {(gpu.name, gpu.memory_gb): gpu for gpu in whole.gpus}.values():
        model = sorted(same_model(whole.gpus, like), key=lambda gpu: gpu.index in holders)
        taken = sorted({holders[gpu.index] for gpu in model if gpu.index in holders})
        for count in range(1, len(model) + 1):
            yield model[:count], taken if model[count - 1].index in holders else []


def _cuts(whole: Hardware, requirements: Requirements, gpus: list[Gpu]) -> Iterator[Hardware]:
    """Sizes that give the job one block, then more and more of them."""
    fleet, job = requirements.fleet_resources, requirements.job_resources
    blocks = requirements.blocks or len(gpus) or 1
    for held in range(1, min(blocks, whole.cpus) + 1):
        cpus = int(_cap(whole.cpus, fleet.cpus, job.cpus, blocks / held))
        yield Hardware(
            cpus=cpus - cpus % blocks or cpus or 1,
            cpu_arch=whole.cpu_arch,
            memory_gb=_cap(whole.memory_gb, fleet.memory_gb, job.memory_gb, blocks / held),
            disk_gb=_cap(whole.disk_gb, fleet.disk_gb, job.disk_gb, 1),
            gpus=gpus,
        )
    # The fleet's own size, for a job that takes a few blocks of `blocks: auto`.
    yield Hardware(
        cpus=int(_cap(whole.cpus, fleet.cpus, Range(), 1)) or 1,
        cpu_arch=whole.cpu_arch,
        memory_gb=_cap(whole.memory_gb, fleet.memory_gb, Range(), 1),
        disk_gb=_cap(whole.disk_gb, fleet.disk_gb, job.disk_gb, 1),
        gpus=gpus,
    )


def _cap(whole: float, fleet: Range, job: Range, shares: float) -> float:
    return min(
        whole,
        fleet.max if fleet.HasField("max") else whole,
        job.max * shares if job.HasField("max") else whole,
    )


def _offer(whole: Hardware, cut: Hardware) -> Offer:
    gpus = f"-{len(cut.gpus)}x{cut.gpus[0].name}-{cut.gpus[0].memory_gb:g}gb" if cut.gpus else ""
    return Offer(
        backend="local",
        region="local",
        instance_type=f"{cut.cpus}cpu-{round(cut.memory_gb, 1):g}gb{gpus}",
        hardware=cut,
        price=0,
        cut_from=whole,
    )
