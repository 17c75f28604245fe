"""Tests wait on conditions. The limits here only turn a hang into a failure."""

import asyncio
import inspect
import itertools
import os
import socket
import time

LIMIT_S = 60
_POLL_S = 0.02


def until(condition, what=""):
    """Returns the condition's first true value."""
    give_up_at = time.monotonic() + LIMIT_S
    while not (value := condition()):
        assert time.monotonic() < give_up_at, f"never came true: {what or condition}"
        time.sleep(_POLL_S)
    return value


async def eventually(read, accept=bool):
    """Calls `read`, which may be async, until `accept` likes the value, and returns that value."""
    give_up_at = time.monotonic() + LIMIT_S
    while True:
        value = read()
        if inspect.isawaitable(value):
            value = await value
        if accept(value):
            return value
        assert time.monotonic() < give_up_at, f"never came true; the last value was:\n{value}"
        await asyncio.sleep(_POLL_S)


# Below the kernel's range for outgoing connections, and apart for each test process, so that a
# port stays free while its server is being restarted.
_ports = itertools.cycle(range(10_000 + os.getpid() % 200 * 100, 10_100 + os.getpid() % 200 * 100))


def free_ports(count):
    """The first of this many free ports in a row."""
    row = []
    for port in itertools.islice(_ports, 200):
        with socket.socket() as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            try:
                probe.bind(("127.0.0.1", port))
            except OSError:
                continue
        row = [*row, port] if row and row[-1] == port - 1 else [port]
        if len(row) == count:
            return row[0]
    raise AssertionError("no free port")


def free_port():
    return free_ports(1)
