"""Where each value of a configuration came from, so that any later refusal can point at it."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from moorage.config.problems import ConfigError, Problem

Location = tuple[str | int, ...]

MAX_PROBLEMS = 50


class Fault(NamedTuple):
    """A problem that knows its field, and not yet its file."""

    location: Location
    message: str


@dataclass
class Place:
    """The line of a value, and the places of its keys or items."""

    line: int | None = None
    children: dict[str | int, "Place"] = field(default_factory=dict)


@dataclass(frozen=True)
class Source:
    path: str
    root: Place = field(default_factory=Place)
    directory: Path | None = None
    # Warnings about the text itself, such as a key given twice.
    notes: tuple[Problem, ...] = ()
    # Fields whose values came from a profile or a flag.
    overrides: Mapping[Location, "Source"] = field(default_factory=dict)
    # What the user calls the field, if not by its path: `--gpu`.
    label: str | None = None

    def problem(self, fault: Fault) -> Problem:
        location, message = fault
        for length in range(len(location), 0, -1):
            if override := self.overrides.get(location[:length]):
                return override.problem(fault)
        place = self.root
        for step in location:
            if step not in place.children:
                break
            place = place.children[step]
        return Problem(self.path, place.line, self.label or field_name(location), message)

    def problems(self, faults: Iterable[Fault]) -> list[Problem]:
        return in_order(map(self.problem, faults))

    def refuse(self, faults: Iterable[Fault]) -> None:
        if problems := self.problems(faults):
            raise ConfigError(problems) from None


def in_order(problems: Iterable[Problem]) -> list[Problem]:
    """Sorts by line, without repeats, and stops at MAX_PROBLEMS."""
    ordered = sorted(dict.fromkeys(problems), key=lambda problem: (problem.path, problem.line or 0))
    if len(ordered) > MAX_PROBLEMS:
        rest = ordered[MAX_PROBLEMS:]
        return [*ordered[:MAX_PROBLEMS], Problem(rest[0].path, None, None, f"and {len(rest)} more")]
    return ordered


def field_name(location: Location) -> str | None:
    name = "".join(f"[{s}]" if isinstance(s, int) else f".{_key_name(s)}" for s in location)
    return name.removeprefix(".") or None


def _key_name(key: str) -> str:
    # A slip such as `{password:hunter2}` or `TOKEN=abc: x` puts a secret into the key.
    name = re.split(r"[:=]|(?<=\S)\s", key[:60], maxsplit=1)[0]
    return printable(name) + ("..." if name != key else "")


def printable(text: str) -> str:
    """Spells out what a terminal would hide or obey."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
