"""Finds, starts and stops the embedded server of a home.

The server holds `server.lock` for its whole life and publishes `server.json` while it serves.
The file is believed only while the lock is held: after a crash its pid and port may be someone
else's. A clean stop removes it, which is how a crash is told from `moorage server stop`.
Clients take turns at starting and stopping by `start.lock`.
"""

import fcntl
import json
import logging
import os
import re
import signal
import stat
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from moorage import __version__
from moorage.errors import InvalidInputError, UnavailableError

StartPolicy = Literal["always", "after_crash", "never"]

SERVER_COMMAND = (sys.executable, "-P", "-m", "moorage_server")
GIT_TOKEN_VARIABLE = "MOORAGE_GIT_TOKEN"

_START_SECONDS = 90
_STOP_SECONDS = 20
_POLL_SECONDS = 0.01
_EXIT_BAD_SETTINGS = 2
_EXIT_LOCK_HELD = 3
_LOG_ROTATION_BYTES = 16 * 2**20

log = logging.getLogger("moorage")


@dataclass(frozen=True)
class Server:
    address: str
    token: str = field(repr=False)
    pid: int = 0
    version: str = __version__

    @property
    def outdated(self) -> bool:
        return _release(self.version) < _release(__version__)


def find(home: Path) -> Server | None:
    """The server that is serving now, if there is one."""
    with _explaining_os_errors(home):
        return _read_record(home) if _is_locked(home) else None


def mention_unread_settings(home: Path) -> None:
    with suppress(OSError):
        edited, started = ((home / name).stat().st_mtime for name in ("server.yml", "server.json"))
        if edited > started and _is_locked(home):
            log.info("server.yml has changed. It takes effect after `moorage server stop`.")


def ensure(home: Path, policy: StartPolicy = "always") -> Server:
    """The home's server, started or replaced by a newer one if need be and `policy` allows."""
    if policy == "never":
        if server := find(home):
            return server
        raise _not_running()
    with _explaining_os_errors(home), _turn_to_start(home):
        server = _await_holder(home)
        if server and not (server.outdated and policy == "always"):
            return server
        if server:
            log.info("Restarting the server to upgrade it to %s; jobs go on.", __version__)
            _terminate(home, server)
        elif (home / "server.json").exists():
            log.info("The server had died; starting it again. Its log is %s.", home / "server.log")
        elif policy == "always":
            log.info("Starting the server in the background; `moorage server stop` stops it.")
        else:
            raise _not_running()
        return _start(home)


def stop(home: Path) -> bool:
    """Stops the home's server and waits until it is gone. False if none was running."""
    if not home.is_dir():
        return False
    with _explaining_os_errors(home), _turn_to_start(home):
        server = _await_holder(home)
        if server:
            _terminate(home, server)
        _remove_stale_record(home)
        return server is not None


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]


def _not_running() -> UnavailableError:
    return UnavailableError("The server was stopped.", "SERVER_STOPPED")


def _read_record(home: Path) -> Server | None:
    try:
        record = json.loads((home / "server.json").read_bytes())
        return Server(record["address"], record["token"], record["pid"], record.get("version", ""))
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return None


@contextmanager
def _try_lock(path: Path, mode: int, flags: int = 0) -> Iterator[bool]:
    descriptor = os.open(path, os.O_RDONLY | flags, 0o600)
    try:
        try:
            fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
            taken = True
        except BlockingIOError:
            taken = False
        yield taken
    finally:
        # Closing alone would leave the lock with a child that another thread is just forking.
        fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


def _is_locked(home: Path) -> bool:
    try:
        # Shared, so that two clients that probe at once do not take each other for a server.
        with _try_lock(home / "server.lock", fcntl.LOCK_SH) as taken:
            return not taken
    except FileNotFoundError:
        return False


def _remove_stale_record(home: Path) -> None:
    with _try_lock(home / "server.lock", fcntl.LOCK_SH, os.O_CREAT) as taken:
        if taken:
            (home / "server.json").unlink(missing_ok=True)


def _polling(seconds: float) -> Iterator[None]:
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        yield
        time.sleep(_POLL_SECONDS)


@contextmanager
def _turn_to_start(home: Path) -> Iterator[None]:
    home.mkdir(mode=0o700, parents=True, exist_ok=True)
    for _ in _polling(_START_SECONDS + 2 * _STOP_SECONDS):
        with _try_lock(home / "start.lock", fcntl.LOCK_EX, os.O_CREAT) as taken:
            if taken:
                yield
                return
    raise UnavailableError(
        f"Another moorage command has long held {home / 'start.lock'} to start the server. "
        "If it is suspended, resume or end it.",
        "SERVER_START_FAILED",
    )


def _await_holder(home: Path) -> Server | None:
    """Waits out a server that is starting or stopping."""
    for _ in _polling(_START_SECONDS):
        if not _is_locked(home):
            return None
        if server := _read_record(home):
            return server
    raise UnavailableError(
        f"A server holds {home / 'server.lock'} but has not served for {_START_SECONDS} s. "
        f"See {home / 'server.log'}.",
        "SERVER_START_FAILED",
    )


def _terminate(home: Path, server: Server) -> None:
    # Its state is durable, so a server that will not leave can safely be killed.
    for signal_number in (signal.SIGTERM, signal.SIGKILL):
        with suppress(ProcessLookupError):
            os.kill(server.pid, signal_number)
        for _ in _polling(_STOP_SECONDS):
            if not _is_locked(home) or _read_record(home) not in (None, server):
                return
    raise UnavailableError(f"The server (pid {server.pid}) does not stop.", "SERVER_STOP_FAILED")


def _start(home: Path) -> Server:
    _remove_stale_record(home)
    status = home.stat()
    if status.st_uid == os.getuid() and not status.st_mode & stat.S_ISVTX:  # Never /tmp itself.
        home.chmod(0o700)
    log_path = home / "server.log"
    if log_path.exists() and log_path.stat().st_size > _LOG_ROTATION_BYTES:
        log_path.replace(home / "server.log.1")
    environment = {**os.environ, "MOORAGE_HOME": str(home)}
    environment.pop(GIT_TOKEN_VARIABLE, None)
    with open(log_path, "ab", opener=lambda path, flags: os.open(path, flags, 0o600)) as output:
        log_start = output.tell()
        process = subprocess.Popen(
            SERVER_COMMAND,
            cwd=home,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    threading.Thread(target=process.wait, name="moorage-server-reaper", daemon=True).start()
    for _ in _polling(_START_SECONDS):
        if server := find(home):
            return server
        lost_the_race = process.returncode == _EXIT_LOCK_HELD and _is_locked(home)
        if process.returncode is not None and not lost_the_race:
            break
    else:
        process.kill()
    with log_path.open("rb") as written:
        written.seek(log_start)
        said = "\n".join(written.read().decode(errors="replace").strip().splitlines()[-20:])
    if process.returncode == _EXIT_BAD_SETTINGS:
        raise InvalidInputError(f"The server could not start:\n{said}", "SERVER_START_FAILED")
    # Only the last line, which for a traceback is its cause.
    last_words = said.rpartition("\n")[2] or "it printed nothing"
    raise UnavailableError(
        f"The server could not start: {last_words}\nIts log is {log_path}.", "SERVER_START_FAILED"
    )


@contextmanager
def _explaining_os_errors(home: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UnavailableError(
            f"Cannot use {home} as Moorage's home: {error.strerror}. "
            "Set MOORAGE_HOME to a directory of your own.",
            "HOME_UNUSABLE",
        ) from error
