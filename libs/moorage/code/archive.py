"""Reproducible tar archives: the same files give the same bytes, wherever and whenever."""

import hashlib
import heapq
import os
import stat
import tarfile
import tempfile
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from moorage.code import git
from moorage.code.selection import OWN_IGNORE_FILE, Entry, is_shippable, select
from moorage.errors import InvalidInputError

LIMIT_BYTES = 4 * 2**30
CHUNK_BYTES = 2**20

_END_OF_ARCHIVE = bytes(2 * tarfile.BLOCKSIZE)


@dataclass(frozen=True)
class Source:
    """A file or directory to ship. A repo is shipped as Git sees it, now or as of `tree`."""

    path: Path
    is_repo: bool = False
    tree: str | None = None

    @classmethod
    def repo(cls, path: Path, branch: str | None = None, commit: str | None = None) -> "Source":
        if not path.is_dir():
            raise InvalidInputError(f"The repo {path} is not a directory.", "CODE_UNREADABLE")
        tree = git.find_tree(path, branch=branch, commit=commit) if branch or commit else None
        return cls(path, is_repo=True, tree=tree)


@dataclass(frozen=True)
class Archive:
    """A source as it was when it was measured. The bytes are kept nowhere."""

    source: Source
    digest: str
    size_bytes: int


def measure(sources: Iterable[Source]) -> list[Archive]:
    """Hashes the sources, once it is clear that none of them is missing or too large."""
    sources = list(sources)
    for source in sources[1:]:
        if source.tree is None:
            with _entries(source):
                pass
    archives = []
    for source in sources:
        digest, size_bytes = hashlib.sha256(), 0
        for chunk in chunks(source):
            digest.update(chunk)
            size_bytes += len(chunk)
        archives.append(Archive(source, digest.hexdigest(), size_bytes))
    return archives


def chunks(source: Source) -> Generator[bytes, None, None]:
    """The archive of the source as it is now, in pieces of at most CHUNK_BYTES."""
    buffer = bytearray()
    with _entries(source) as entries:
        for entry in entries:
            for piece in _member(entry):
                buffer += piece
                while len(buffer) >= CHUNK_BYTES:
                    yield bytes(buffer[:CHUNK_BYTES])
                    del buffer[:CHUNK_BYTES]
    if buffer:
        yield bytes(buffer)
    yield _END_OF_ARCHIVE


@contextmanager
def _entries(source: Source) -> Iterator[list[Entry]]:
    try:
        if source.tree is None:
            yield _within_limit(source, select(source.path, ask_git=source.is_repo))
            return
        sizes = git.file_sizes(source.path, source.tree)
        if not any(os.path.basename(name) == OWN_IGNORE_FILE for name in sizes):
            _check_size(source, sizes)
        with tempfile.TemporaryDirectory(prefix="moorage-code-") as scratch:
            git.check_out(source.path, source.tree, Path(scratch))
            yield _within_limit(source, select(Path(scratch), ignore_files=[OWN_IGNORE_FILE]))
    except OSError as error:
        path = error.filename or source.path
        advice = (
            "Check the path."
            if isinstance(error, FileNotFoundError)
            else f"Make it readable, or list it in {OWN_IGNORE_FILE}."
        )
        raise InvalidInputError(
            f"Cannot upload {path}: {error.strerror}. {advice}", "CODE_UNREADABLE"
        ) from error


def _within_limit(source: Source, selected: Iterable[Entry]) -> list[Entry]:
    entries = list(selected)
    if not is_shippable(entries[0].mode):
        raise InvalidInputError(
            f"Cannot upload {source.path}: it is neither a file nor a directory.", "CODE_UNREADABLE"
        )
    _check_size(source, {entry.name or source.path.name: entry.size_bytes for entry in entries})
    return entries


def _check_size(source: Source, sizes: Mapping[str, int]) -> None:
    total = sum(tarfile.BLOCKSIZE + size + -size % tarfile.BLOCKSIZE for size in sizes.values())
    if total + len(_END_OF_ARCHIVE) <= LIMIT_BYTES:
        return
    largest = heapq.nlargest(5, filter(sizes.get, sizes), key=sizes.__getitem__)
    lines = "".join(f"  {format_size(sizes[name]):>9}  {name}\n" for name in largest)
    raise InvalidInputError(
        f"Cannot upload {source.path}: it holds {format_size(total)}, and the limit is "
        f"{format_size(LIMIT_BYTES)}. The largest files are:\n{lines}"
        f"List what the job does not need in {OWN_IGNORE_FILE}, or mount data with `volumes`.",
        "CODE_TOO_LARGE",
    )


def format_size(size_bytes: int) -> str:
    for unit, factor in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if size_bytes >= factor:
            return f"{round(size_bytes / factor, 1):g} {unit}"
    return f"{size_bytes} B"


def _member(entry: Entry) -> Iterator[bytes]:
    """One entry's header and data. TarFile is of no use here: it cannot pause inside a file."""
    header = tarfile.TarInfo(f"content/{entry.name}" if entry.name else "content")
    header.mode = 0o755
    if stat.S_ISDIR(entry.mode):
        header.type = tarfile.DIRTYPE
        yield header.tobuf(tarfile.GNU_FORMAT)
        return
    try:
        if stat.S_ISLNK(entry.mode):
            header.type, header.linkname = tarfile.SYMTYPE, os.readlink(entry.path)
            yield header.tobuf(tarfile.GNU_FORMAT)
            return
        descriptor = os.open(entry.path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    except FileNotFoundError:
        if entry.name:
            return  # Editors and builds delete files all the time.
        raise
    with open(descriptor, "rb", buffering=0) as file:
        header.mode = 0o755 if entry.mode & stat.S_IXUSR else 0o644
        header.size = left = os.fstat(descriptor).st_size
        yield header.tobuf(tarfile.GNU_FORMAT)
        while left:
            piece = file.read(min(left, CHUNK_BYTES))
            if not piece:
                raise InvalidInputError(
                    f"Cannot upload {entry.path}: it shrank while it was being read. "
                    f"Try again, or list it in {OWN_IGNORE_FILE}.",
                    "CODE_UNREADABLE",
                )
            left -= len(piece)
            yield piece
    yield bytes(-header.size % tarfile.BLOCKSIZE)
