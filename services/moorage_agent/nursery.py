"""A fork server that keeps one spare supervisor waiting, so that a start imports nothing."""

import contextlib
import ctypes
import gc
import importlib
import logging
import os
import select
import signal
import socket
from collections.abc import Callable

from moorage.v1 import agent_pb2 as pb
from moorage_agent import processes
from moorage_agent.layout import Layout
from moorage_agent.supervisor import Supervisor

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_prctl = ctypes.CDLL(None).prctl
_prctl.argtypes = [ctypes.c_int, *[ctypes.c_ulong] * 4]

# What a spare tells the nursery as it stops being one.
_AGENT_GONE = b"x"
_TOOK_CONTAINER = b"c"


class Nursery:
    """Must be made while the process has one thread. `private` descriptors stay out of it."""

    def __init__(self, layout: Layout, marks: range, agent_id: str, private: list[int]) -> None:
        self._layout = layout
        self._marks = marks
        self._agent_id = agent_id
        self._channel, self._far_end = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        gc.freeze()  # A collection in a child would copy every page.
        _fork(self._keep_a_spare, closing=[*private, self._channel.fileno()])
        self._far_end.close()
        self._channel.setblocking(False)

    def hand_over(self, descriptors: list[int]) -> None:
        """Gives a supervisor its request, and its pipes for orders and news."""
        socket.send_fds(self._channel, [b"."], descriptors)

    def alive(self) -> bool:
        return not select.select([self._channel], [], [], 0)[0]

    def _keep_a_spare(self) -> None:
        os.setsid()
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel reaps.
        while True:
            hear, tell = os.pipe()
            _fork(lambda tell=tell: self._be_spare(tell), closing=[hear])  # type: ignore[misc]
            os.close(tell)
            word = os.read(hear, 1)
            os.close(hear)
            if word == _AGENT_GONE:
                return
            if word == _TOOK_CONTAINER:
                # More containers are likely, and the SDK is slow to import.
                with contextlib.suppress(ImportError):
                    importlib.import_module("moorage_agent.docker_runtime")

    def _be_spare(self, tell: int) -> None:
        os.setsid()
        _prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
        # Whatever the server ignored or blocked, jobs must not.
        for number in signal.valid_signals() - {signal.SIGPIPE, signal.SIGXFSZ}:
            if number == signal.SIGINT or signal.getsignal(number) == signal.SIG_IGN:
                signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, [])

        _, descriptors, _, _ = socket.recv_fds(self._far_end, 1, 3)
        if not descriptors:
            os.write(tell, _AGENT_GONE)
            return
        _prctl(_PR_SET_PDEATHSIG, 0, 0, 0, 0)
        self._far_end.close()
        request, orders, news = descriptors
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        with open(request, "rb") as file:
            start = pb.AgentStart.FromString(file.read())
        processes.wear(processes.job_mark(self._marks, start.job_id))
        if start.workload.image:
            os.write(tell, _TOOK_CONTAINER)
        os.close(tell)
        Supervisor(self._layout, self._agent_id, start, orders, news).run()


def _fork(work: Callable[[], None], closing: list[int]) -> None:
    if os.fork():
        return
    try:
        for descriptor in closing:
            os.close(descriptor)
        work()
    except BaseException:
        logging.exception("a child of the agent failed")
    finally:
        os._exit(0)
