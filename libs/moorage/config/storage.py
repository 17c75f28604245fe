"""The items of `volumes`, `files` and `repos`."""

import re
from collections.abc import Iterator, Mapping
from typing import Annotated, ClassVar, Literal

from pydantic import AfterValidator, Field

from moorage.config.base import Section
from moorage.config.fields import AnyCase, OneOrMany, Text
from moorage.config.rules import absolute_path_fault, job_path_fault
from moorage.config.source import Fault
from moorage.config.values import parse_text


def _mount_path(path: str) -> str:
    if fault := absolute_path_fault(path):
        raise ValueError(fault)
    return "/" + "/".join(part for part in path.split("/") if part not in ("", "."))


MountPath = Annotated[Text, AfterValidator(_mount_path)]


def _filled(text: str) -> str:
    if not text:
        raise ValueError("must not be empty")
    return text


Filled = Annotated[Text, AfterValidator(_filled)]


class Mount(Section):
    """A directory of the host (`instance_path`), or any one of the network volumes in `name`."""

    path: MountPath
    name: Annotated[list[Filled], Field(min_length=1), OneOrMany] | None = None
    instance_path: MountPath | None = None
    optional: bool = False

    @classmethod
    def _expand(cls, value: object) -> object:
        if isinstance(value, Mapping):
            return value
        match parse_text(value).split(":"):
            case [source, path]:
                return {"instance_path" if "/" in source else "name": source, "path": path}
            case [_, _, "ro" | "rw"]:
                raise ValueError("mounts are always read-write; remove the `:ro` or `:rw`")
        raise ValueError("must be `/host/dir:/path` or `VOLUME:/path`")

    def _faults(self) -> Iterator[Fault]:
        if (self.name is None) == (self.instance_path is None):
            yield Fault((), "give one of `name` (a volume) and `instance_path` (a host directory)")
        elif self.name and self.optional:
            yield Fault(("optional",), "goes with `instance_path`, not with `name`")


def _split_local(text: str) -> list[str]:
    """Splits at colons, but not at that of a Windows drive."""
    drive = text[:2] if re.match(r"[A-Za-z]:[\\/]", text) else ""
    first, *rest = text.removeprefix(drive).split(":")
    return [drive + first, *rest]


class File(Section):
    local_path: Filled
    path: Filled

    @classmethod
    def _expand(cls, value: object) -> object:
        if isinstance(value, Mapping):
            return value
        parts = _split_local(parse_text(value))
        if len(parts) > 2:
            raise ValueError("must be `LOCAL` or `LOCAL:PATH`, or else `{local_path, path}`")
        return {"local_path": parts[0], "path": parts[-1]}


class Repo(Section):
    misplaced_keys: ClassVar = {"commit": "did you mean `hash`?", "tag": "give it as `branch`"}

    local_path: Filled | None = None
    url: Filled | None = Field(default=None, repr=False)
    branch: Text | None = None
    hash: Text | None = None
    path: Filled = "."
    if_exists: Annotated[Literal["error", "skip"], AnyCase] = "error"

    @classmethod
    def _expand(cls, value: object) -> object:
        if isinstance(value, Mapping):
            return value
        text = parse_text(value)
        # The colons before a URL's own path belong to its scheme, login, port or host.
        if origin := re.match(r"[A-Za-z][\w+.-]*://[^/]*|[^@/:]+@[^@/:]+:", text):
            rest, *paths = text[origin.end() :].split(":")
            source = {"url": origin[0] + rest}
        else:
            local_path, *paths = _split_local(text)
            source = {"local_path": local_path}
        if len(paths) > 1:
            raise ValueError("must be `SOURCE` or `SOURCE:PATH`, SOURCE being a directory or a URL")
        return source | ({"path": paths[0]} if paths else {})

    def _faults(self) -> Iterator[Fault]:
        if (self.local_path is None) == (self.url is None):
            yield Fault((), "give one of `local_path` and `url`")
        if fault := job_path_fault(self.path):
            yield Fault(("path",), fault)
