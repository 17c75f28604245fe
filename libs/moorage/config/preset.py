"""Presets. They parse, so that `check` can judge them; Moorage does not tune serving setups."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Annotated, Literal, Unpack

from pydantic import Field, PlainValidator

from moorage.config.base import Section
from moorage.config.environment import Env
from moorage.config.fields import AnyCase, Count, Positive, PositiveNumber, Text
from moorage.config.placement import Placement
from moorage.config.service import GatewayChoice
from moorage.config.source import Fault
from moorage.config.values import parse_text

if TYPE_CHECKING:
    from moorage.config.arguments import PresetArguments


class PresetModel(Section):
    repo: Text | None = None
    name: Text | None = None
    base: Text | None = None

    @classmethod
    def _expand(cls, value: object) -> object:
        return value if isinstance(value, Mapping) else {"repo": value}

    def _faults(self) -> Iterator[Fault]:
        if self.model_fields_set not in ({"repo"}, {"repo", "name"}, {"base"}):
            yield Fault((), "give `repo`, with or without `name`, or `base` alone")


class PromptFile(Section):
    path: Text


def _prompt(value: object) -> str | PromptFile:
    if isinstance(value, Mapping | PromptFile):
        return PromptFile.model_validate(value)
    return parse_text(value)


class Agent(Section):
    provider: Text
    model: Text | None = None
    effort: Text | None = None


class Preset(Placement):
    """A request to tune a serving setup by benchmarking it."""

    type: Annotated[Literal["preset"], AnyCase] = "preset"
    name: Text | None = None
    base: Text | None = None
    repo: Text | None = None
    model: PresetModel | None = None
    prompt: Annotated[str | PromptFile, PlainValidator(_prompt)] | None = None
    previous: list[Text] = Field(default=[])
    env: Env = Field(default={}, repr=False)
    gateway: GatewayChoice | None = None
    baseline: bool = True
    agent: Agent | None = None
    trials: Positive | None = None
    concurrency: Positive | None = None
    min_context_length: Positive | None = None
    max_ttft: PositiveNumber | None = None
    dataset: Text | None = None
    input_tokens: Positive = 1024
    output_tokens: Positive = 1024
    shared_prefix_tokens: Count = 0

    if TYPE_CHECKING:

        def __init__(self, **fields: Unpack[PresetArguments]) -> None: ...

    def _faults(self) -> Iterator[Fault]:
        given = self._written("base", "repo", "model")
        if len(given) != 1:
            yield Fault(tuple(given[-1:]), "give exactly one of `base`, `repo` and `model`")
