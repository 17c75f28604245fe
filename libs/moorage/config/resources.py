"""The `resources` of a run or fleet. What the user did not write stays None or unset."""

import re
from collections.abc import Callable, Mapping
from typing import Annotated, ClassVar, Literal

from pydantic import AfterValidator, BeforeValidator, PlainValidator

from moorage.config.base import Section
from moorage.config.fields import (
    AnyCase,
    CountRange,
    Gigabytes,
    OneOrMany,
    SizeRange,
    Text,
    parse_size_range,
    tokens_of,
)
from moorage.config.rules import ARCHITECTURES, VENDORS
from moorage.config.values import Range, show, suggest

_VENDOR_ALIASES = {"tpu": "google", "tt": "tenstorrent"}


def _gather(value: object, classify: Callable[[object], tuple[str, object]]) -> dict[str, object]:
    parts: dict[str, object] = {}
    for kind, part in map(classify, tokens_of(value)):
        if kind in parts:
            advice = "join names with commas" if kind == "name" else "give it once"
            raise ValueError(f"{show(value)} gives the {kind} twice; {advice}")
        parts[kind] = part
    return parts


def _classify_cpu(token: object) -> tuple[str, object]:
    if isinstance(token, str) and token[:1].isalpha():
        if token.lower() not in ARCHITECTURES:
            raise ValueError(
                f"{show(token)} is not an architecture; {suggest(token, ARCHITECTURES)}"
            )
        return "arch", token
    return "count", token


class Cpu(Section):
    arch: Annotated[Literal["x86", "arm"], AnyCase] | None = None
    count: CountRange = Range(2, None)

    @classmethod
    def _expand(cls, value: object) -> object:
        if isinstance(value, Mapping):
            return {"count": value} if "min" in value or "max" in value else value
        return _gather(value, _classify_cpu)


def _vendor(value: object) -> object:
    if not isinstance(value, str):
        return value
    return _VENDOR_ALIASES.get(name := value.strip().lower(), name)


def _classify_gpu(token: object) -> tuple[str, object]:
    if not isinstance(token, str):
        return "count", token
    if _vendor(token) in VENDORS:
        return "vendor", token
    if token[0].isalpha():
        if not all(names := token.split(",")):
            raise ValueError(f"{show(token)} has an empty name; remove the extra comma")
        return "name", names
    if not any(character.isalpha() for character in token):
        return "count", token
    if re.fullmatch(r"[0-9]{4}(ti|super)", token.lower()):
        raise ValueError(f"a GPU's name starts with a letter; did you mean `RTX{token}`?")
    return "memory", token


def _compute_capability(value: object) -> tuple[int, int]:
    text = ".".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
    if not (match := re.fullmatch(r"([0-9]{1,3})(?:\.([0-9]{1,3}))?", text.strip())):
        raise ValueError(f"{show(value)} is not a compute capability; write it like `8.6`")
    return int(match[1]), int(match[2] or 0)


GpuName = Annotated[Text, AfterValidator(lambda name: name.removeprefix("tpu-"))]
Vendor = Annotated[
    Literal["nvidia", "amd", "intel", "google", "tenstorrent"], BeforeValidator(_vendor)
]


class Gpu(Section):
    misplaced_keys: ClassVar = {"model": "did you mean `name`?", "type": "did you mean `name`?"}

    vendor: Vendor | None = None
    name: Annotated[list[GpuName], OneOrMany] | None = None
    count: CountRange = Range(1, None)
    memory: SizeRange | None = None
    total_memory: SizeRange | None = None
    compute_capability: Annotated[tuple[int, int], PlainValidator(_compute_capability)] | None = (
        None
    )

    @classmethod
    def _expand(cls, value: object) -> object:
        if isinstance(value, list):
            raise ValueError("must not be a list; join names with commas, as in `L4,A10G`")
        return value if isinstance(value, Mapping) else _gather(value, _classify_gpu)


def _disk(value: object) -> Range[float]:
    if isinstance(value, Mapping) and set(value) == {"size"}:
        value = value["size"]
    elif isinstance(value, Mapping) and not set(value) <= {"min", "max"}:
        raise ValueError("takes a size range such as `100GB..`, or a mapping with the key `size`")
    return parse_size_range(value)


class Resources(Section):
    cpu: Cpu | None = None
    memory: SizeRange | None = None
    gpu: Gpu | None = None
    disk: Annotated[Range[float], PlainValidator(_disk)] | None = None
    shm_size: Gigabytes | None = None
