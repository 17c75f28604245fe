"""Profiles: named sets of placement fields, kept in `.dstack/profiles.yml`."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

from pydantic import Field

from moorage.config.base import Section, attach_source, validate
from moorage.config.fields import Text
from moorage.config.loading import read_file
from moorage.config.placement import Placement
from moorage.config.problems import ConfigError, Problem
from moorage.config.values import as_switch, show, suggest

if TYPE_CHECKING:
    from moorage.config.arguments import ProfileArguments


class Profile(Placement):
    """Values for the placement fields that a run leaves out."""

    name: Text = ""
    default: bool = False

    if TYPE_CHECKING:

        def __init__(self, **fields: Unpack[ProfileArguments]) -> None: ...


class _ProfilesFile(Section):
    profiles: list[Profile] = Field(default=[])


def find_profile(
    name: str | None, *, disabled: bool, directory: Path, environ: Mapping[str, str]
) -> Profile | None:
    """Returns the profile named by the flag or by DSTACK_PROFILE, else the default one, if any."""
    no_profile = environ.get("DSTACK_NO_PROFILE", "")
    if disabled or (
        not name and no_profile not in ("", "0") and as_switch(no_profile) is not False
    ):
        return None
    path, field = ("command line", "--profile") if name else ("environment", "DSTACK_PROFILE")
    name = name or environ.get("DSTACK_PROFILE")
    home = environ.get("HOME") or os.path.expanduser("~")
    known = []
    for profile in _profiles_in(directory, Path(home)):
        if profile.name == name if name else profile.default:
            return profile
        known.append(profile.name)
    if not name:
        return None
    advice = suggest(name, dict.fromkeys(known)) if known else "add it to `.dstack/profiles.yml`"
    raise ConfigError([Problem(path, None, field, f"no profile is called {show(name)}; {advice}")])


def _profiles_in(*directories: Path) -> Iterator[Profile]:
    for directory in directories:
        paths = (directory / ".dstack" / name for name in ("profiles.yml", "profiles.yaml"))
        if (path := next(filter(os.path.exists, paths), None)) is None:
            continue
        data, source = read_file(path)
        profiles = validate(_ProfilesFile, {} if data is None else data, source).profiles
        for index, profile in enumerate(profiles):
            root = source.root.children["profiles"].children[index]
            attach_source(profile, replace(source, root=root))
            yield profile
