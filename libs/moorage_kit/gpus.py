"""Reads nvidia-smi's list of GPUs into the names and sizes that users write."""

import csv
import re

from moorage.v1.resources_pb2 import ComputeCapability, Gpu

NVIDIA_SMI_ARGUMENTS = (
    "--query-gpu=index,name,memory.total,compute_cap",
    "--format=csv,noheader,nounits",
)

_NOMINAL_SIZES_GB = (4, 6, 8, 10, 11, 12, 16, 20, 24, 32, 40, 48, 64, 80, 94, 96, 141, 180, 192)
# Error correction and firmware take up to this share of a card's memory.
_HIDDEN_SHARE = 0.1
_NOISE = re.compile(
    r"\b(NVIDIA|Tesla|GeForce|Quadro|Generation|PCIE|SXM\d?|HBM\w*|\d+GB|Blackwell.*)\b"
    r"|\bRTX (?=A\d)",
    re.IGNORECASE,
)


def parse_nvidia_smi(output: str) -> list[Gpu]:
    """Raises ValueError if the output is not the list that was asked for."""
    rows = csv.reader(output.strip().splitlines(), skipinitialspace=True)
    return [
        Gpu(
            vendor="nvidia",
            name=short_name(name),
            # A GPU that shares the host's memory reports "[N/A]".
            memory_gb=nominal_gb(int(memory_mib)) if memory_mib.isdigit() else 0,
            compute_capability=_capability(capability),
            index=int(index),
        )
        for index, name, memory_mib, capability in rows
    ]


def short_name(reported: str) -> str:
    return re.sub(r"[\s-]+", "", _NOISE.sub("", reported))


def nominal_gb(reported_mib: int) -> float:
    reported_gb = reported_mib / 1024
    fitting = (gb for gb in _NOMINAL_SIZES_GB if gb * (1 - _HIDDEN_SHARE) <= reported_gb <= gb)
    return next(fitting, round(reported_gb))


def _capability(text: str) -> ComputeCapability | None:
    match = re.fullmatch(r"(\d+)\.(\d+)", text.strip())
    return ComputeCapability(major=int(match[1]), minor=int(match[2])) if match else None
