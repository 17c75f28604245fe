"""Gateways. They parse, so that `check` can judge them; Moorage's proxy does their job."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Literal, Unpack

from pydantic import Field

from moorage.config.base import Document, Section
from moorage.config.fields import AnyCase, Backend, Positive, Tags, Text
from moorage.config.interpolation import PROJECT_NAME, Template
from moorage.config.source import Fault

if TYPE_CHECKING:
    from moorage.config.arguments import GatewayArguments


class LoadBalancer(Section):
    type: Annotated[Literal["alb"], AnyCase]


class Certificate(Section):
    type: Annotated[Literal["lets-encrypt", "acm", "gcp-cm"], AnyCase]
    arn: Text | None = None
    name: Text | None = None

    def _faults(self) -> Iterator[Fault]:
        for kind, field in (("acm", "arn"), ("gcp-cm", "name")):
            if (self.type == kind) != (getattr(self, field) is not None):
                yield Fault((field,), f"`type: {kind}` and `{field}` go together")


class Gateway(Document):
    """A public entrance for services."""

    type: Annotated[Literal["gateway"], AnyCase] = "gateway"
    backend: Backend
    region: Text
    name: Text | None = None
    domain: Text | None = None
    default: bool | None = None
    instance_type: Text | None = None
    public_ip: bool = True
    replicas: Positive = 1
    tags: Tags | None = None
    load_balancer: LoadBalancer | None = None
    certificate: Certificate | None = Field(
        default_factory=lambda: Certificate(type="lets-encrypt")
    )

    if TYPE_CHECKING:

        def __init__(self, **fields: Unpack[GatewayArguments]) -> None: ...

    def _faults(self) -> Iterator[Fault]:
        if self.domain:
            yield from Template(("domain",), self.domain, (PROJECT_NAME,)).faults()
