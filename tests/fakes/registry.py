"""Debian's docker-registry on loopback, behind a login."""

import contextlib
import json
import re
import subprocess
import tarfile
import tempfile
import time
import uuid
from dataclasses import dataclass
from pathlib import Path

import docker


@dataclass
class Registry:
    address: str
    client: docker.DockerClient
    published: list
    username: str = "captain"
    password: str = "a registry's pa$$word"

    def publish(self, image, padding=b"") -> str:
        """Pushes `image` with one more layer, and returns a name that the host lacks."""
        repository = f"{self.address}/{uuid.uuid4().hex}"
        name = f"{repository}:latest"
        container = self.client.containers.create(image, ["true"])
        try:
            container.put_archive("/", _tar("padding", repository.encode() + padding))
            container.commit(repository, "latest")
        finally:
            container.remove()
        self.published.append(name)
        login = {"username": self.username, "password": self.password}
        for event in self.client.api.push(name, auth_config=login, stream=True, decode=True):
            assert "error" not in event, event
        self.client.images.remove(name)
        return name


@contextlib.contextmanager
def serve_registry():
    """Yields a Registry. Its images leave the host with it."""
    with tempfile.TemporaryDirectory() as scratch, contextlib.closing(docker.from_env()) as client:
        directory = Path(scratch)
        subprocess.run(
            ["htpasswd", "-Bci", directory / "logins", Registry.username],
            input=Registry.password.encode(),
            capture_output=True,
            check=True,
        )
        settings = {
            "version": "0.1",
            "storage": {"filesystem": {"rootdirectory": f"{scratch}/data"}},
            "http": {"addr": "127.0.0.1:0"},
            "auth": {"htpasswd": {"realm": "tests", "path": f"{scratch}/logins"}},
        }
        (directory / "config.yml").write_text(json.dumps(settings))
        log = directory / "log"
        with log.open("w") as output:
            command = ["docker-registry", "serve", directory / "config.yml"]
            server = subprocess.Popen(command, stdout=output, stderr=output)
        published = []
        try:
            while not (listening := re.search(r"listening on ([\d.:]+)\"", log.read_text())):
                assert server.poll() is None, log.read_text()
                time.sleep(0.01)
            yield Registry(listening[1], client, published)
        finally:
            server.kill()
            server.wait()
            for name in published:
                with contextlib.suppress(docker.errors.NotFound):
                    client.images.remove(name, force=True)


def _tar(name, data):
    info = tarfile.TarInfo(name)
    info.size = len(data)
    return info.tobuf() + data + bytes(-len(data) % 512 + 1024)
