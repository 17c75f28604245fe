"""Puts a job's repository and files into a tree, for either runtime."""

import os
import posixpath
from collections.abc import Iterable

from moorage.v1 import agent_pb2 as pb
from moorage.v1.spec_pb2 import FileMapping, HostMount
from moorage_agent.git import clone
from moorage_agent.layout import Layout, remove
from moorage_agent.runtime import SetupFailed
from moorage_agent.unpack import Tree
from moorage_agent.watch import Watch


def job_path(path: str, working_dir: str, home: str) -> str:
    if path == "~" or path.startswith("~/"):
        path = home + path[1:]
    return "/" + posixpath.normpath(posixpath.join(working_dir, path)).lstrip("/")


def make_host_directories(mounts: Iterable[HostMount]) -> None:
    for mount in mounts:
        try:
            if not os.path.exists(mount.instance_path):
                os.makedirs(mount.instance_path, exist_ok=True)
        except OSError as error:
            raise SetupFailed(
                f"cannot make {mount.instance_path} on the host: {error.strerror}"
            ) from error


def put_repo(layout: Layout, start: pb.AgentStart, tree: Tree, place: str, watch: Watch) -> None:
    repo = start.workload.repo
    if repo.HasField("archive_digest"):
        watch.doing("unpacking the repository")
        tree.unpack(layout.archive(repo.archive_digest), place, repo.path or ".")
    elif repo.HasField("remote"):
        clone(repo.remote, tree.directory(place), layout.job(start.job_id).scratch / "git", watch)
        for hidden in tree.hidden_under(place):
            if (path := tree.find(hidden)) is not None:
                remove(path)


def put_files(
    layout: Layout, files: Iterable[tuple[FileMapping, str]], tree: Tree, watch: Watch
) -> None:
    for file, place in files:
        watch.doing(f"unpacking {file.path}")
        tree.unpack(layout.archive(file.archive_digest), place, file.path)
