"""The services' link to the agent on a host. What an agent sends is untrusted, and bounded here."""

import asyncio
import contextlib
import os
import socket
import subprocess
import sys
from collections.abc import AsyncGenerator, AsyncIterator
from datetime import timedelta
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError

from moorage.v1 import agent_pb2 as pb
from moorage.v1.resources_pb2 import Endpoint

MAX_MESSAGE_BYTES = 4 << 20
MAX_LOG_PIECE_BYTES = 512 << 10
MAX_TEXT_CHARS = 2000
MAX_AGENT_ID_CHARS = 64
ANSWER_TIMEOUT_S = 30.0
# The agent flushes an archive to disk before it answers.
STORE_TIMEOUT_S = 300.0
# 0001 to 9999, as `datetime` and protobuf allow.
_VALID_SECONDS = range(-62135596800, 253402300800)


class LinkDown(Exception):
    """The agent cannot be reached, or made no sense. The text is a short cause for people."""


class AgentRefused(Exception):
    def __init__(self, kind: "pb.AgentRefusalKind.ValueType", message: str) -> None:
        super().__init__(message)
        self.kind = kind
        self.message = message


class AgentLink:
    """Each call has a connection of its own, so there is nothing to close."""

    def __init__(self, endpoint: Endpoint, agent_id: str = "") -> None:
        self._directory = endpoint.local_directory
        self._agent_id = agent_id

    async def ensure_agent(self) -> None:
        """Starts the agent if it does not answer, and returns once it does."""
        deadline = asyncio.get_running_loop().time() + ANSWER_TIMEOUT_S
        pause_s = 0.0
        while True:
            try:
                async with contextlib.aclosing(self.presence(ANSWER_TIMEOUT_S / 3)) as answers:
                    await anext(answers)
                return
            except AgentRefused:
                return  # It is there; the caller's next call will be refused likewise.
            except LinkDown:
                if not self._directory or asyncio.get_running_loop().time() > deadline:
                    raise
            # An agent on its way out still holds the lock, and makes the new one give up.
            await asyncio.sleep(pause_s)
            pause_s = pause_s * 2 + 0.05
            await asyncio.to_thread(_spawn_agent, self._directory)

    async def presence(self, interval_s: float) -> AsyncGenerator[pb.AgentPresence, None]:
        """Yields at once and at each interval. Raises LinkDown after three silent ones."""
        hello = pb.AgentHello()
        hello.interval.FromTimedelta(timedelta(seconds=interval_s))
        async with self._call(hello=hello) as call:
            while True:
                presence = (await call.receive("presence", timeout_s=3 * interval_s)).presence
                agent_id = presence.agent_id
                if not (0 < len(agent_id) <= MAX_AGENT_ID_CHARS and agent_id.isprintable()):
                    raise LinkDown("the agent sent a malformed id")
                yield presence

    async def put_archive(self, digest: str, path: Path) -> None:
        """Sends the archive unless the agent has it."""
        with await asyncio.to_thread(path.open, "rb") as file:
            size = os.fstat(file.fileno()).st_size
            async with self._call(put_archive=pb.AgentPutArchive(digest=digest, size=size)) as call:
                if (await call.receive("archive")).archive.stored:
                    return
                # If the agent hung up, as for a full disk, its answer says why.
                while piece := await asyncio.to_thread(file.read, 1 << 20):
                    if not await call.send(piece):
                        break
                if not (await call.receive("archive", timeout_s=STORE_TIMEOUT_S)).archive.stored:
                    raise LinkDown("the agent did not store the archive")

    async def start(self, start: pb.AgentStart) -> pb.JobReport:
        return await self._report(start=start)

    async def stop(self, job_id: str, *, abort: bool) -> pb.JobReport:
        return await self._report(stop=pb.AgentStop(job_id=job_id, abort=abort))

    async def follow(
        self, job_id: str, log_offset: int
    ) -> AsyncGenerator[pb.JobReport | bytes, None]:
        """Yields reports and log pieces. Returns only after the ENDED report and the last byte."""
        async with self._call(follow=pb.AgentFollow(job_id=job_id, log_offset=log_offset)) as call:
            answer = await call.receive("report")
            log_size = None
            while True:
                if answer.HasField("report"):
                    if answer.report.phase == pb.JOB_PHASE_ENDED:
                        log_size = answer.report.log_size
                    yield _checked(answer.report)
                else:
                    piece = answer.log
                    log_offset += len(piece)
                    overrun = log_size is not None and log_offset > log_size
                    if overrun or len(piece) > MAX_LOG_PIECE_BYTES:
                        raise LinkDown("the agent sent more log than it may")
                    yield piece
                if log_size is None:
                    answer = await call.receive("report", "log", timeout_s=None)
                elif log_offset < log_size:
                    answer = await call.receive("log")
                else:
                    return

    async def forget(self, job_id: str) -> None:
        await self._report(forget=pb.AgentForget(job_id=job_id))

    async def _report(self, **request: Any) -> pb.JobReport:
        async with self._call(**request) as call:
            return _checked((await call.receive("report")).report)

    @contextlib.asynccontextmanager
    async def _call(self, **request: Any) -> AsyncIterator["_Call"]:
        body = pb.AgentRequest(agent_id=self._agent_id, **request).SerializeToString()
        if len(body) > MAX_MESSAGE_BYTES:
            message = f"the request is {len(body):,} bytes, over the agent's limit of 4 MiB"
            raise AgentRefused(pb.AGENT_REFUSAL_KIND_UNSPECIFIED, message)
        with _connect(self._directory) as connection:
            call = _Call(connection)
            await call.send(len(body).to_bytes(4, "big") + body)
            yield call


class _Call:
    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._loop = asyncio.get_running_loop()

    async def send(self, data: bytes) -> bool:
        """False if the agent has hung up."""
        try:
            async with asyncio.timeout(ANSWER_TIMEOUT_S):
                await self._loop.sock_sendall(self._connection, data)
        except TimeoutError:
            raise LinkDown(f"the agent took nothing for {ANSWER_TIMEOUT_S:g} s") from None
        except OSError:
            return False
        return True

    async def receive(
        self, *expected: str, timeout_s: float | None = ANSWER_TIMEOUT_S
    ) -> pb.AgentResponse:
        await asyncio.sleep(0)  # A read that finds data waiting gives no other task a turn.
        try:
            async with asyncio.timeout(timeout_s):
                size = int.from_bytes(await self._read(4), "big")
                if size > MAX_MESSAGE_BYTES:
                    raise LinkDown("the agent sent a message over 4 MiB")
                answer = pb.AgentResponse.FromString(await self._read(size))
        except TimeoutError:
            raise LinkDown(f"the agent did not answer for {timeout_s:g} s") from None
        except OSError as error:
            raise LinkDown(f"the connection to the agent broke: {error.strerror}") from None
        except DecodeError:
            raise LinkDown("the agent sent a malformed message") from None
        if answer.HasField("refusal"):
            raise AgentRefused(answer.refusal.kind, _tamed(answer.refusal.message))
        if answer.WhichOneof("answer") not in expected:
            raise LinkDown("the agent sent an answer that does not fit the call")
        return answer

    async def _read(self, size: int) -> bytes:
        pieces = []
        while size:
            piece = await self._loop.sock_recv(self._connection, size)
            if not piece:
                raise LinkDown("the agent closed the connection")
            pieces.append(piece)
            size -= len(piece)
        return b"".join(pieces)


def _connect(directory: str) -> socket.socket:
    if not directory:
        raise LinkDown("the machine has no endpoint")
    connection = socket.socket(socket.AF_UNIX)
    connection.setblocking(False)
    try:
        # The directory's own path may be longer than a socket's can be.
        descriptor = os.open(directory, os.O_PATH | os.O_DIRECTORY)
        try:
            connection.connect(f"/proc/self/fd/{descriptor}/agent.sock")
        finally:
            os.close(descriptor)
    except OSError as error:
        connection.close()
        if isinstance(error, FileNotFoundError | ConnectionRefusedError):
            raise LinkDown("the agent is not running") from None
        raise LinkDown(f"cannot connect to the agent: {error.strerror}") from None
    return connection


def _spawn_agent(directory: str) -> None:
    if not os.path.isdir(directory):
        raise LinkDown(f"the agent's directory {directory} is gone")
    try:
        done = subprocess.run(
            [sys.executable, "-P", "-m", "moorage_agent", "serve", "--detach", directory],
            env={key: value for key, value in os.environ.items() if not key.startswith("MOORAGE_")},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            start_new_session=True,
            timeout=ANSWER_TIMEOUT_S,
            check=False,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise LinkDown(f"cannot start the agent: {error}") from None
    if done.returncode:
        cause = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise LinkDown(f"cannot start the agent: {_tamed(cause) or 'it was killed'}")


def _checked(report: pb.JobReport) -> pb.JobReport:
    ended = report.phase == pb.JOB_PHASE_ENDED
    times = (report.start_time, report.end_time)
    if not (
        report.phase in pb.JobPhase.values()[1:]
        and report.ending in pb.JobEnding.values()
        and ended == bool(report.ending)
        and report.log_size < 1 << 63
        and all(time.seconds in _VALID_SECONDS and 0 <= time.nanos < 10**9 for time in times)
    ):
        raise LinkDown("the agent sent a malformed report")
    report.message = _tamed(report.message)
    return report


def _tamed(text: str) -> str:
    """Bounds text, and keeps control characters out of databases and terminals."""
    return "".join(char if char.isprintable() else " " for char in text[:MAX_TEXT_CHARS])
