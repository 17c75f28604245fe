"""Chooses which of the files under a path are shipped."""

import os
import stat
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from moorage.code import git
from moorage.code.ignore import Rule, is_ignored, read_rules

OWN_IGNORE_FILE = ".dstackignore"
ALL_IGNORE_FILES = (".gitignore", OWN_IGNORE_FILE)

Listing = dict[str, "Listing"]


class Entry(NamedTuple):
    name: str  # Relative to the root, whose own name is empty.
    path: str
    mode: int
    size_bytes: int


def select(
    root: Path, *, ask_git: bool = False, ignore_files: Sequence[str] = ALL_IGNORE_FILES
) -> Iterator[Entry]:
    """The root and what lies under it, sorted, each directory before its contents.

    Only the root may be reached through a link. With `ask_git`, a repository's own view of its
    working tree takes the place of the .gitignore files.
    """
    real_root = os.path.realpath(root)
    # A stack, since a tree can be deeper than Python's recursion limit.
    pending: list[tuple[Entry, Listing | None, tuple[Rule, ...]]] = [
        (_entry("", real_root), None, ())
    ]
    while pending:
        entry, listing, rules = pending.pop()
        yield entry
        if not stat.S_ISDIR(entry.mode):
            continue
        if ask_git and (not entry.name or os.path.lexists(f"{entry.path}/.git")):
            listing = _as_listing(git.working_tree(Path(entry.path)))
        prefix = f"{entry.name}/" if entry.name else ""
        file_names = ignore_files if listing is None else [OWN_IGNORE_FILE]
        rules += tuple(read_rules(entry.path, prefix, file_names))
        names = os.listdir(entry.path) if listing is None else listing
        for name in sorted(names, key=os.fsencode, reverse=True):
            try:
                child = _entry(prefix + name, os.path.join(entry.path, name))
            except FileNotFoundError:
                continue  # Tracked by Git and deleted, or deleted just now.
            ignored = name == ".git" or is_ignored(child.name, stat.S_ISDIR(child.mode), rules)
            if is_shippable(child.mode) and not ignored:
                pending.append((child, None if listing is None else listing[name], rules))


def is_shippable(mode: int) -> bool:
    return stat.S_ISREG(mode) or stat.S_ISDIR(mode) or stat.S_ISLNK(mode)


def _entry(name: str, path: str) -> Entry:
    status = os.lstat(path)
    return Entry(name, path, status.st_mode, status.st_size if stat.S_ISREG(status.st_mode) else 0)


def _as_listing(paths: Iterable[str] | None) -> Listing | None:
    if paths is None:
        return None
    root: Listing = {}
    for path in paths:
        directory = root
        for part in path.split("/"):
            directory = directory.setdefault(part, {})
    return root
