"""Network volumes."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Literal, Unpack

from pydantic import Field

from moorage.config.base import Document
from moorage.config.fields import AnyCase, Gigabytes, IdleLimit, Tags, Text
from moorage.config.source import Fault

if TYPE_CHECKING:
    from moorage.config.arguments import VolumeArguments

_COMMON_FIELDS = {"type", "backend", "name", "tags", "auto_cleanup_duration"}
_CLOUD_FIELDS = {"region", "availability_zone", "size", "volume_id"}
_FIELDS_BY_BACKEND = {
    "local": _CLOUD_FIELDS,
    "aws": _CLOUD_FIELDS,
    "gcp": _CLOUD_FIELDS,
    "runpod": _CLOUD_FIELDS,
    "kubernetes": {
        "region",
        "size",
        "claim_name",
        "storage_class_name",
        "access_modes",
        "read_only",
    },
    "daytona": {"volume_id"},
    "lium": {"volume_id"},
}


class Volume(Document):
    """A disk that outlives the runs that mount it."""

    type: Annotated[Literal["volume"], AnyCase] = "volume"
    backend: Annotated[
        Literal["local", "aws", "gcp", "runpod", "kubernetes", "daytona", "lium"], AnyCase
    ]
    name: Text | None = None
    tags: Tags | None = None
    auto_cleanup_duration: IdleLimit = None
    region: Text | None = None
    availability_zone: Text | None = None
    size: Gigabytes | None = None
    volume_id: Text | None = None
    claim_name: Text | None = None
    storage_class_name: Text | None = None
    access_modes: list[Text] = Field(default=["ReadWriteOnce"])
    read_only: bool = False

    if TYPE_CHECKING:

        def __init__(self, **fields: Unpack[VolumeArguments]) -> None: ...

    def _faults(self) -> Iterator[Fault]:
        for field in sorted(self.model_fields_set - _COMMON_FIELDS):
            if field not in _FIELDS_BY_BACKEND[self.backend]:
                yield Fault((field,), f"does not apply to a volume on `{self.backend}`; remove it")
        if self.backend in ("aws", "gcp", "runpod") and not self.region:
            yield Fault(("region",), f"a volume on `{self.backend}` needs `region`")
