"""Looks into an image, and copies files into a container, with nothing run in either."""

import base64
import contextlib
import json
import os
import posixpath
import stat
import tarfile
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import docker
import requests
from docker.errors import create_api_error_from_http_exception

from moorage.v1.spec_pb2 import HostMount
from moorage_agent.runtime import ContainerFailed, SetupFailed
from moorage_agent.unpack import PIECE_BYTES, within

MAX_LINKS = 40
MAX_ACCOUNTS_BYTES = 16 << 20
# Bits of Go's file mode, which the engine reports.
_GO_DIRECTORY = 1 << 31
_GO_LINK = 1 << 27


@dataclass(frozen=True)
class Account:
    uid: int = 0
    gid: int = 0
    home: str = "/"


@dataclass(frozen=True)
class Node:
    kind: Literal["missing", "directory", "file", "link"]
    target: str = ""


def find_account(user: str, passwd: str, group: str) -> Account:
    """Reads `user[:group]` as the engine will."""
    name, _, group_name = user.partition(":")
    name = name or "0"
    if row := _row(passwd, name, columns=6):
        uid, gid, home = int(row[2]), int(row[3] or 0), row[5] or "/"
    elif name.isdecimal():
        uid, gid, home = int(name), 0, "/"
    else:
        raise ContainerFailed(f"the image has no user {name}")
    if group_name.isdecimal():
        gid = int(group_name)
    elif group_name:
        if not (row := _row(group, group_name, columns=3)):
            raise ContainerFailed(f"the image has no group {group_name}")
        gid = int(row[2])
    return Account(uid, gid, home)


def _row(table: str, key: str, columns: int) -> list[str] | None:
    rows = (line.split(":") for line in table.splitlines())
    return next((row for row in rows if len(row) >= columns and key in (row[0], row[2])), None)


class JobView:
    """The file system that a job will see: the image's, with the host's mounts over it.

    `probe` is a container of the image that is never started. It has no mounts, and not the job's
    working directory, because the engine would make those and hide what the image lacks.
    """

    def __init__(self, api: docker.APIClient, probe: str, mounts: Iterable[HostMount]) -> None:
        self._api = api
        self._probe = probe
        self._in_image = {"/": Node("directory")}
        self.mounts: dict[str, str] = {}
        self.mounts = {self.resolve(mount.path): mount.instance_path for mount in mounts}

    def account(self, user: str) -> Account:
        group = self._text("/etc/group") if ":" in user else ""
        return find_account(user, self._text("/etc/passwd"), group)

    def node(self, path: str) -> Node:
        """What is at a path whose parents are not links."""
        if on_host := self._on_host(path):
            if os.path.islink(on_host):
                return Node("link", os.readlink(on_host))
            if not os.path.exists(on_host):
                return Node("missing")
            return Node("directory" if os.path.isdir(on_host) else "file")
        if path not in self._in_image:
            in_directory = self.node(posixpath.dirname(path)).kind == "directory"
            self._in_image[path] = self._ask(path) if in_directory else Node("missing")
        return self._in_image[path]

    def resolve(self, path: str) -> str:
        done, ahead, links = "/", path.split("/"), 0
        while ahead:
            step = posixpath.normpath(posixpath.join(done, ahead.pop(0)))
            node = self.node(step)
            if node.kind != "link":
                done = step
                continue
            if (links := links + 1) > MAX_LINKS:
                raise SetupFailed(f"{path} leads into a loop of links")
            ahead[:0] = node.target.split("/")
            done = "/" if node.target.startswith("/") else done
        return done

    def place(self, path: str) -> str:
        """Where to put something. A link to a directory is followed; any other is replaced."""
        if self.node(resolved := self.resolve(path)).kind == "directory":
            return resolved
        parent, name = posixpath.split(path)
        return posixpath.join(self.resolve(parent), name)

    def occupied(self, path: str) -> bool:
        if (kind := self.node(path).kind) != "directory":
            return kind != "missing"
        if on_host := self._on_host(path):
            with os.scandir(on_host) as entries:
                return any(entries)
        with self._download(path) as tar:
            return tar.next() is not None and tar.next() is not None

    def _on_host(self, path: str) -> str | None:
        point = max((point for point in self.mounts if within(path, point)), key=len, default=None)
        return point and os.path.realpath(self.mounts[point]) + path[len(point) :]

    def _ask(self, path: str) -> Node:
        response = self._api.head(_url(self._api, self._probe), params={"path": path}, timeout=120)
        if response.status_code == 404:
            return Node("missing")
        _check(response)
        status = json.loads(base64.b64decode(response.headers["X-Docker-Container-Path-Stat"]))
        if status["mode"] & _GO_LINK:
            return Node("link", status["linkTarget"])
        return Node("directory" if status["mode"] & _GO_DIRECTORY else "file")

    def _text(self, path: str) -> str:
        path = self.resolve(path)
        if self.node(path).kind != "file":
            return ""
        if on_host := self._on_host(path):
            return Path(on_host).read_text(errors="replace")
        with self._download(path) as tar:
            file = tar.extractfile(member) if (member := tar.next()) else None
            return file.read(MAX_ACCOUNTS_BYTES).decode(errors="replace") if file else ""

    @contextlib.contextmanager
    def _download(self, path: str) -> Iterator[tarfile.TarFile]:
        url, plain = _url(self._api, self._probe), {"Accept-Encoding": "identity"}
        with self._api.get(url, params={"path": path}, headers=plain, stream=True) as response:
            _check(response)
            with tarfile.open(fileobj=response.raw, mode="r|") as tar:
                yield tar


def upload(api: docker.APIClient, container: str, entries: Iterable[bytes]) -> None:
    def archive() -> Iterator[bytes]:
        batch = bytearray()
        for piece in entries:
            batch += piece
            if len(batch) >= PIECE_BYTES:
                yield bytes(batch)
                batch.clear()
        yield bytes(batch) + bytes(2 * tarfile.BLOCKSIZE)

    # Left to itself, the engine deletes a directory that is in the way of a file.
    params = {"path": "/", "noOverwriteDirNonDir": "true"}
    _check(api.put(_url(api, container), params=params, data=archive()))


def own_entries(directory: str, files: Mapping[str, str]) -> Iterator[bytes]:
    yield _header(directory, tarfile.DIRTYPE, 0o755, Account())
    for path, text in files.items():
        data = text.encode()
        yield _header(path, tarfile.REGTYPE, 0o644, Account(), len(data))
        yield data + bytes(-len(data) % tarfile.BLOCKSIZE)


def staged_entries(stage: Path, view: JobView, owner: Account) -> Iterator[bytes]:
    """A staged tree as tar entries. Directories that exist get none, and so stay as they are."""
    directories = [""]
    while directories:
        directory = directories.pop()
        for entry in list(os.scandir(f"{stage}{directory}")):
            path = f"{directory}/{entry.name}"
            status = entry.stat(follow_symlinks=False)
            mode, mtime = stat.S_IMODE(status.st_mode), int(status.st_mtime)
            if entry.is_symlink():
                yield _header(path, tarfile.SYMTYPE, mode, owner, 0, mtime, os.readlink(entry))
            elif entry.is_dir():
                directories.append(path)
                if (kind := view.node(path).kind) == "missing":
                    yield _header(path, tarfile.DIRTYPE, mode, owner, 0, mtime)
                elif kind != "directory":
                    raise SetupFailed(f"cannot put a directory at {path}, which is a {kind}")
            else:
                yield _header(path, tarfile.REGTYPE, mode, owner, status.st_size, mtime)
                with open(entry, "rb") as file:
                    while piece := file.read(PIECE_BYTES):
                        yield piece
                yield bytes(-status.st_size % tarfile.BLOCKSIZE)


def _header(
    path: str, kind: bytes, mode: int, owner: Account, size: int = 0, mtime: int = 0, link: str = ""
) -> bytes:
    info = tarfile.TarInfo(path.lstrip("/"))
    info.type, info.mode, info.size, info.mtime, info.linkname = kind, mode, size, mtime, link
    info.uid, info.gid = owner.uid, owner.gid
    return info.tobuf(tarfile.GNU_FORMAT)


def _url(api: docker.APIClient, container: str) -> str:
    return f"{api.base_url}/v{api.api_version}/containers/{container}/archive"


def _check(response: requests.Response) -> None:
    try:
        response.raise_for_status()
    except requests.HTTPError as error:
        create_api_error_from_http_exception(error)
