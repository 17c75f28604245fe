"""Lays flags over a configuration, and a profile under it."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, TypeAdapter, ValidationError

from moorage.config.base import Document, attach_source, source_of
from moorage.config.environment import parse_assignment
from moorage.config.explain import explain
from moorage.config.placement import Placement, Retry
from moorage.config.problems import ConfigError, Problem
from moorage.config.profiles import Profile
from moorage.config.resources import Resources
from moorage.config.source import Fault, Location, Source

Resolved = TypeVar("Resolved", bound=Document)

_SECTIONS: dict[str, type[BaseModel]] = {"resources": Resources, "retry": Retry}
# The flags that are not their field's path with dashes in it.
_FLAG_NAMES = {
    "backends": "--backend",
    "regions": "--region",
    "availability_zones": "--availability-zone",
    "instance_types": "--instance-type",
    "fleets": "--fleet",
    "creation_policy": "--reuse",
    "ports": "--port",
    "repos": "--repo",
}


def flag_source(key: str) -> Source:
    dashed = key.removeprefix("resources.").replace(".", "-").replace("_", "-")
    return Source("command line", label=_FLAG_NAMES.get(key, f"--{dashed}"))


def resolve(
    configuration: Resolved, *, profile: Profile | None = None, flags: Mapping[str, object] = {}
) -> Resolved:
    """Returns a copy in which flags beat the configuration, which beats the profile.

    `flags` holds values as typed, by field path (`resources.gpu`); None is a flag not given.
    `env` and `ports` merge, and the rest replace. A profile applies to runs and presets only.
    """
    source = source_of(configuration)
    origins = dict(source.overrides)
    notes = source.notes
    if profile is not None and isinstance(configuration, Placement):
        inherited = {
            field: getattr(profile, field)
            for field in Placement.model_fields
            if getattr(configuration, field) is None and getattr(profile, field) is not None
        }
        origins |= {(field,): source_of(profile) for field in inherited}
        notes += source_of(profile).notes
        configuration = configuration.model_copy(update=inherited)

    problems: list[Problem] = []
    for key in sorted(key for key, value in flags.items() if value is not None):
        origin = flag_source(key)
        try:
            update, locations = _apply_flag(configuration, key, flags[key])
        except ValidationError as error:
            problems += origin.problems(explain(error, type(configuration), flags[key]))
        except ValueError as error:
            problems.append(origin.problem(Fault((), str(error))))
        else:
            configuration = configuration.model_copy(update=update)
            origins |= dict.fromkeys(locations, origin)

    resolved = configuration.model_copy()
    attach_source(resolved, replace(source, overrides=origins, notes=notes))
    if problems := problems + source_of(resolved).problems(resolved._faults()):
        raise ConfigError(problems)
    return resolved


def _apply_flag(document: Document, key: str, raw: object) -> tuple[dict[str, Any], list[Location]]:
    """Returns the fields that the flag changes, and the locations that it now answers for."""
    field, _, part = key.partition(".")
    section = _SECTIONS.get(field) if part else None
    if field not in type(document).model_fields or (
        part and (section is None or part not in section.model_fields)
    ):
        kind = getattr(document, "type", None)
        raise ValueError(f"does not apply to a {kind}" if kind else "does not apply to offers")
    current = getattr(document, field)
    if section:
        value = _parse(section, part, raw)
        changed = (current or section()).model_copy(update={part: value})
        return {field: changed}, [(field, part)] if current else [(field,), (field, part)]
    if field == "env" and isinstance(raw, list | tuple):
        variables = dict(map(parse_assignment, raw))  # Unlike in a file, the last of two wins.
        return {field: current | variables}, [(field, name) for name in variables]
    value = _parse(type(document), field, raw)
    if field == "env":
        return {field: current | value}, [(field, name) for name in value]
    if field == "ports":
        merged = {port.container_port: port for port in [*current, *value]}
        return {field: list(merged.values())}, [(field,)] if value else []
    if field == "repos":
        value = [_from_current_directory(repo) for repo in value]
    return {field: value}, [(field,)]


def _parse(model: type[BaseModel], name: str, raw: object) -> Any:
    field = model.model_fields[name]
    annotation: Any = Annotated[field.annotation, *field.metadata, None]
    return TypeAdapter(annotation).validate_python(raw)


def _from_current_directory(repo: Any) -> Any:
    """A path typed at the shell starts from there, not from the configuration's directory."""
    if repo.local_path is None or repo.local_path.startswith("~"):
        return repo
    return repo.model_copy(update={"local_path": os.path.abspath(repo.local_path)})
