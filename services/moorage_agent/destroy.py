"""Ends everything that runs in an agent's directory, and deletes the agent's files."""

import fcntl
import os
import time

from moorage_agent import processes
from moorage_agent.layout import Layout, remove

TIMEOUT_S = 20.0


def destroy(layout: Layout) -> None:
    """Raises OSError if anything is left."""
    try:
        layout.condemn()
        marks = processes.agent_marks(layout.directory)
        lock = os.open(layout.directory, os.O_RDONLY)
    except FileNotFoundError:
        return
    deadline = time.monotonic() + TIMEOUT_S
    while True:
        processes.kill_marked(marks, TIMEOUT_S)
        try:
            # An agent that is just starting may hold the lock before it wears its mark.
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            break
        except BlockingIOError:
            if time.monotonic() > deadline:
                raise TimeoutError(f"another process still holds {layout.directory}") from None
            time.sleep(0.005)

    if containers := list(layout.jobs.glob("*/container")):
        from moorage_agent.docker_engine import remove_containers

        for container in containers:
            remove_containers(container)
    for path in layout.contents():
        remove(path)
