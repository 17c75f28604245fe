"""Asks Git what a local repository holds."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from moorage.errors import InvalidInputError

# Set inside Git hooks, where they would point every command at the hook's repository.
_LOCATION_VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR")


def working_tree(directory: Path) -> list[str] | None:
    """The tracked and the untracked, unignored paths, or None for a directory that is no repo.

    A submodule or nested repository is one path. Tracked paths may have been deleted.
    """
    if shutil.which("git") is None:
        return None
    # A directory with nothing tracked merely lies under a repository, which may well ignore it.
    if not (directory / ".git").exists() and not _try(directory, "ls-files", "-z"):
        return None
    listed = _run(directory, "ls-files", "-z", "--cached", "--others", "--exclude-standard")
    return [path.rstrip("/") for path in listed.split("\0") if path]


def find_tree(directory: Path, *, branch: str | None, commit: str | None) -> str:
    """The id of what `directory` holds at the commit, or else at the head of the branch."""
    _run(directory, "rev-parse", "--git-dir")
    for name in [commit] if commit else [branch, f"origin/{branch}"]:
        if tree := _try(directory, "rev-parse", "--verify", "--end-of-options", f"{name}:./"):
            return tree.strip()
    wanted = f"commit {commit}" if commit else f"branch {branch}"
    raise InvalidInputError(
        f"The repository at {directory} has no {wanted}. Check the name, or run `git fetch`.",
        "CODE_UNREADABLE",
    )


def file_sizes(directory: Path, tree: str) -> dict[str, int]:
    return {path: int(size) for kind, _, size, path in _list(directory, tree) if kind == "blob"}


def check_out(directory: Path, tree: str, destination: Path) -> None:
    """Writes a tree, with its submodules, to `destination`. The repository is left untouched."""
    top = Path(_run(directory, "rev-parse", "--show-toplevel").removesuffix("\n"))
    # Not `git archive`, which drops and rewrites files by their export attributes.
    with tempfile.TemporaryDirectory(prefix="moorage-index-") as scratch:
        index = {"GIT_INDEX_FILE": f"{scratch}/index"}
        whole = ("-c", "core.sparseCheckout=false", "-c", "core.splitIndex=false")
        _run(top, *whole, "read-tree", tree, **index)
        _run(top, *whole, "checkout-index", "--all", f"--prefix={destination}/", **index)
    for kind, commit, _, path in _list(directory, tree):
        if kind == "commit" and (directory / path / ".git").exists():
            subtree = find_tree(directory / path, branch=None, commit=commit)
            check_out(directory / path, subtree, destination / path)


def _list(directory: Path, tree: str) -> Iterator[tuple[str, str, str, str]]:
    for line in _run(directory, "ls-tree", "-r", "-l", "-z", "--full-tree", tree).split("\0")[:-1]:
        facts, _, path = line.partition("\t")
        _, kind, object_id, size = facts.split()
        yield kind, object_id, size, path


def _try(directory: Path, *arguments: str) -> str | None:
    try:
        return _run(directory, *arguments)
    except InvalidInputError:
        return None


def _run(directory: Path, *arguments: str, **variables: str) -> str:
    inherited = {name: text for name, text in os.environ.items() if name not in _LOCATION_VARIABLES}
    try:
        result = subprocess.run(
            ["git", *arguments],
            cwd=directory,
            env=inherited | variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            check=False,
        )
    except OSError as error:
        complaint = f"{error.filename}: {error.strerror}"
    else:
        if result.returncode == 0:
            return os.fsdecode(result.stdout)
        complaint = result.stderr.decode(errors="replace").strip()
    raise InvalidInputError(
        f"Git cannot read the repository at {directory}: {complaint}", "CODE_UNREADABLE"
    )
