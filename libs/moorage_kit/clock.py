"""Time, as something that is passed in. Instants are Unix seconds, and their names end in `_at`."""

import asyncio
import contextlib
import time

from google.protobuf.timestamp_pb2 import Timestamp


class Clock:
    def now(self) -> float:
        return time.time()

    async def wait(self, signal: asyncio.Event, until: float | None) -> None:
        """Returns when the signal is set or the time has come."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(None if until is None else until - self.now()):
                await signal.wait()

    async def sleep(self, seconds: float) -> None:
        await self.wait(asyncio.Event(), self.now() + seconds)


def timestamp(at: float | None) -> Timestamp | None:
    if at is None:
        return None
    seconds, microseconds = divmod(round(at * 1e6), 1_000_000)
    return Timestamp(seconds=seconds, nanos=microseconds * 1000)


def instant(stamp: Timestamp) -> float:
    return stamp.seconds + stamp.nanos / 1e9


def backoff_s(failures: int, cap_s: float) -> float:
    """The pause after this many failures in a row: 50 ms, doubling up to the cap."""
    return min(cap_s, 0.05 * (1 << min(max(failures - 1, 0), 20)))
