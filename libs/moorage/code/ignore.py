"""The rules in .gitignore and .dstackignore files."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from pathspec import GitIgnoreSpec


class Rule(NamedTuple):
    prefix: str  # Of the names under the directory that the rule was found in.
    pattern: re.Pattern[str]
    ignores: bool
    directories_only: bool


def read_rules(directory: str, prefix: str, file_names: Sequence[str]) -> Iterator[Rule]:
    for path in (Path(directory, name) for name in file_names):
        if path.is_file():
            for line in path.read_text("utf-8-sig", "surrogateescape").split("\n"):
                with suppress(ValueError, re.error):  # As in Git, a bad pattern matches nothing.
                    yield from _parse(line, prefix)


def is_ignored(name: str, is_directory: bool, rules: Sequence[Rule]) -> bool:
    """The last rule that matches the entry itself decides. Its parents were judged before it."""
    for rule in reversed(rules):
        applies = is_directory or not rule.directories_only
        if applies and rule.pattern.fullmatch(name.removeprefix(rule.prefix)):
            return rule.ignores
    return False


def _parse(line: str, prefix: str) -> Iterator[Rule]:
    # Pathspec's own matching lets a rule about a directory speak for all that is under it, which
    # gets `!*/` and `dir/**` wrong. So only its expressions are used, to match whole names, and
    # the endings that it would turn into open prefixes are spelt another way.
    line = re.sub(r"(?<!\\) +$", "", line)
    glob = re.sub(r"(^!?|/)(\*\*?)$", _whole_name, line.removesuffix("/"))
    for pattern in GitIgnoreSpec.from_lines([glob]).patterns:
        if pattern.regex is not None and pattern.include is not None:
            yield Rule(prefix, re.compile(pattern.regex), pattern.include, line.endswith("/"))


def _whole_name(ending: re.Match[str]) -> str:
    return ending[1] + ("?*" if ending[2] == "*" else "**/?*")
