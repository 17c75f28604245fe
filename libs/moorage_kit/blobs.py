"""The blob store: a directory that holds logs and code archives. Runs and jobs share it."""

import asyncio
import hashlib
import os
import shutil
import tempfile
import time
from collections.abc import AsyncIterable
from contextlib import suppress
from pathlib import Path

from moorage.v1.agent_pb2 import Workload
from moorage.v1.spec_pb2 import RunSpec

_DEAD_UPLOAD_S = 3600


def archives_of(code: RunSpec | Workload) -> list[str]:
    """The digests of the archives that a job needs, each once."""
    digests = [code.repo.archive_digest, *(file.archive_digest for file in code.files)]
    return list(dict.fromkeys(filter(None, digests)))


class BlobStore:
    def __init__(self, directory: Path) -> None:
        self._logs = directory / "logs"
        self._archives = directory / "archives"
        self._uploads = directory / "uploads"
        self._logs.mkdir(parents=True, exist_ok=True)
        self._archives.mkdir(exist_ok=True)
        self._uploads.mkdir(exist_ok=True)

    def log_size(self, job_id: str) -> int:
        try:
            return (self._logs / job_id).stat().st_size
        except FileNotFoundError:
            return 0

    async def write_log(self, job_id: str, offset: int, data: bytes) -> None:
        """Writes at an offset, so that a replica that lost its lease cannot double any bytes."""

        def write() -> None:
            flags = os.O_WRONLY | os.O_CREAT
            with open(os.open(self._logs / job_id, flags, 0o600), "wb") as log:
                log.seek(offset)
                log.write(data)

        await asyncio.to_thread(write)

    async def read_log(self, job_id: str, offset: int, size: int) -> bytes:
        def read() -> bytes:
            with open(self._logs / job_id, "rb") as log:
                return os.pread(log.fileno(), size, offset)

        return await asyncio.to_thread(read) if offset < self.log_size(job_id) else b""

    async def sync_log(self, job_id: str) -> None:
        """Makes a log durable, before the host drops its own copy."""
        if self.log_size(job_id):
            await asyncio.to_thread(_sync, self._logs / job_id)

    async def delete_log(self, job_id: str) -> None:
        await asyncio.to_thread((self._logs / job_id).unlink, missing_ok=True)

    def archive_path(self, project: str, digest: str) -> Path:
        return self._archives / project / digest

    async def write_archive(self, project: str, pieces: AsyncIterable[bytes]) -> str:
        """Stores an archive under its digest, whole or not at all."""
        digest = hashlib.sha256()
        (self._archives / project).mkdir(parents=True, exist_ok=True)
        await asyncio.to_thread(self._drop_dead_uploads)
        with tempfile.TemporaryDirectory(dir=self._uploads) as scratch:
            partial = Path(scratch, "archive")
            with await asyncio.to_thread(partial.open, "wb") as file:

                def take(piece: bytes) -> None:
                    digest.update(piece)
                    file.write(piece)

                async for piece in pieces:
                    await asyncio.to_thread(take, piece)
            await asyncio.to_thread(_sync, partial)
            await asyncio.to_thread(partial.replace, self.archive_path(project, digest.hexdigest()))
        return digest.hexdigest()

    def _drop_dead_uploads(self) -> None:
        """A server that is killed leaves its uploads behind. Younger ones may be another's."""
        for partial in self._uploads.glob("*/archive"):
            with suppress(FileNotFoundError):
                if partial.stat().st_mtime < time.time() - _DEAD_UPLOAD_S:
                    shutil.rmtree(partial.parent)


def _sync(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())
