"""The base classes of the format's models."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from types import NoneType
from typing import Any, ClassVar, Self, TypeVar, get_args

from pydantic import BaseModel, ConfigDict, PrivateAttr, ValidationError, model_validator

from moorage.config.explain import explain, raise_faults
from moorage.config.problems import ConfigError
from moorage.config.source import MAX_PROBLEMS, Fault, Source, in_order
from moorage.config.values import nearest

Model = TypeVar("Model", bound=BaseModel)


class Section(BaseModel):
    """An immutable mapping that refuses unknown keys, and reads an empty value as an absent one."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        defer_build=True,
        coerce_numbers_to_str=True,
        allow_inf_nan=False,
        hide_input_in_errors=True,
    )

    # Advice for keys that people expect here, and that no spelling would make valid.
    misplaced_keys: ClassVar[Mapping[str, str]] = {}

    @classmethod
    def _expand(cls, value: object) -> object:
        """Turns a shorthand into the mapping that it stands for."""
        return value

    def _faults(self) -> Iterator[Fault]:
        """The rules that span fields. A message names, in backticks, each field it rests on."""
        yield from ()

    @model_validator(mode="before")
    @classmethod
    def _prepare(cls, value: object) -> object:
        if isinstance(value, cls):
            return value
        value = cls._expand(value)
        if not isinstance(value, Mapping):
            return value
        return {k: v for k, v in value.items() if v is not None or not cls._null_is_absent(k)}

    @classmethod
    def _null_is_absent(cls, key: str) -> bool:
        if (field := cls.model_fields.get(key)) is None:
            return False
        return field.default is None or NoneType not in get_args(field.annotation)

    @model_validator(mode="after")
    def _check(self) -> Self:
        raise_faults(self._faults())
        return self

    def _written(self, *fields: str) -> list[str]:
        return [field for field in fields if field in self.model_fields_set]


class Document(Section):
    """A whole configuration, which remembers where it came from."""

    _source: Source | None = PrivateAttr(default=None)

    def __init__(self, /, **fields: Any) -> None:
        try:
            super().__init__(**fields)
        except ValidationError as error:
            Source(f"{type(self).__name__}()").refuse(explain(error, type(self), fields))

    # Without this mark pydantic would validate files through the __init__ above as well.
    __init__.__pydantic_base_init__ = True  # type: ignore[attr-defined]

    def __eq__(self, other: object) -> bool:
        # Unlike pydantic's, this leaves out where the values came from.
        return type(other) is type(self) and vars(other) == vars(self)

    __hash__ = None  # type: ignore[assignment]

    @property
    def base_dir(self) -> Path:
        """The directory that local paths are relative to: the file's, else the current one."""
        return source_of(self).directory or Path.cwd()


def source_of(document: Document) -> Source:
    return document._source or Source(f"{type(document).__name__}()")


def attach_source(document: Document, source: Source) -> None:
    document._source = source


def validate(model: type[Model], data: object, source: Source) -> Model:
    try:
        return model.model_validate(data)
    except ValidationError as error:
        faults = list(explain(error, model, data))
    if isinstance(data, dict) and len(faults) < MAX_PROBLEMS:
        faults += _faults_among_the_rest(model, data, faults)
    problems = list(map(source.problem, faults))
    # A character that only looks right is often the real cause of an error beside it.
    near = {(problem.line or 0) + offset for problem in problems for offset in (-1, 0, 1)}
    causes = [note for note in source.notes if note.field is None and note.line in near]
    raise ConfigError(in_order([*causes, *problems]))


def _faults_among_the_rest(
    model: type[BaseModel], data: dict[str, object], faults: list[Fault]
) -> list[Fault]:
    """Pydantic skips the rules that span fields once any field is bad; run them on the others."""
    bad = {str(fault.location[0]) for fault in faults if fault.location}
    rest = {key: value for key, value in data.items() if key not in bad}
    unsure = bad | {nearest(key, model.model_fields) or key for key in bad}
    if unsure & {"groups", "replicas"}:
        unsure.add("commands")  # They may be in the groups.
    try:
        model.model_validate(rest)
    except ValidationError as error:
        return [
            fault
            for fault in explain(error, model, rest)
            if not unsure.intersection(fault.location[:1])
            and not any(f"`{key}`" in fault.message for key in unsure)
        ]
    return []
