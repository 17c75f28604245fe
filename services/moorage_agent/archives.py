"""The store of code archives, each named by its SHA-256."""

import asyncio
import hashlib
import os
import time
import uuid

from moorage_agent.layout import Layout, sync

UNUSED_LIFE_S = 3 * 24 * 3600
UPLOAD_STALL_S = 60


def renew_archive(layout: Layout, digest: str) -> bool:
    """True if the archive is stored, in which case it will be for a while yet."""
    try:
        os.utime(layout.archive(digest))
    except FileNotFoundError:
        return False
    return True


async def receive_archive(
    layout: Layout, digest: str, size: int, reader: asyncio.StreamReader
) -> None:
    partial = layout.archives / f"partial-{uuid.uuid4()}"
    seen = hashlib.sha256()
    try:
        with partial.open("wb") as file:
            while size:
                piece = await asyncio.wait_for(
                    reader.readexactly(min(size, 1 << 20)), UPLOAD_STALL_S
                )
                seen.update(piece)
                await asyncio.to_thread(file.write, piece)
                size -= len(piece)
        if seen.hexdigest() != digest:
            raise ValueError(f"the archive's SHA-256 is {seen.hexdigest()}, not {digest}")
        await asyncio.to_thread(sync, partial)
        partial.replace(layout.archive(digest))
    finally:
        partial.unlink(missing_ok=True)


def prune_archives(layout: Layout) -> None:
    for path in layout.archives.iterdir():
        if time.time() - path.stat().st_mtime > UNUSED_LIFE_S:
            path.unlink()
