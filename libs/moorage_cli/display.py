"""Shows what a command waits for, without disturbing a job's output."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import TYPE_CHECKING

from moorage_cli.terminal import harmless, say

if TYPE_CHECKING:
    from rich.status import Status

# A state that passes sooner than this is not worth a line, nor a flicker.
_NOTICEABLE_SECONDS = 0.4


class Display:
    """A spinner on a terminal until the job's output begins; otherwise a line for each change."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._state: str | None = None
        self._timer: threading.Timer | None = None
        self._spinner: Status | None = None
        self._job_has_printed = False
        self._job_is_mid_line = False
        self._unpaused = threading.Event()
        self._unpaused.set()

    def waiting(self, state: str | None) -> None:
        with self._lock:
            if state == self._state:
                return
            self._state = state
            if state is None:
                self._hide()
            elif self._spinner:
                self._draw()
            else:
                self._draw_soon()

    @contextmanager
    def during(self, state: str | None = None) -> Iterator[None]:
        try:
            self.waiting(state)
            yield
        finally:
            self.waiting(None)

    def spinning(self, step: str) -> AbstractContextManager[None]:
        """For a step that is of no interest in a log."""
        return self.during(step if sys.stderr.isatty() else None)

    def notice(self, message: str, *, label: str = "", color: str | None = None) -> None:
        with self._lock:
            was_spinning = self._spinner is not None
            if was_spinning:
                self._hide()
            self._start_a_line()
            say(message, label=label, color=color)
            if was_spinning:
                self._draw_soon()

    def write_job_output(self, data: bytes) -> None:
        self._unpaused.wait()
        with self._lock:
            self._job_has_printed = True
            self._job_is_mid_line = not data.endswith(b"\n")
            if self._spinner:
                self._hide()
        left = memoryview(data)
        while left:  # Not under the lock: a full pipe must not hold up Ctrl-C.
            left = left[os.write(sys.stdout.fileno(), left) :]

    def pause(self) -> None:
        """Holds back the job's output and our progress, as after a Ctrl-C."""
        with self._lock:
            self._unpaused.clear()
            self._hide()
            if sys.stderr.isatty():
                self._job_is_mid_line = False
                say()  # The terminal has echoed ^C.

    def resume(self) -> None:
        with self._lock:
            self._unpaused.set()
            self._draw_soon()

    def _draw_soon(self) -> None:
        self._hide()
        self._timer = threading.Timer(_NOTICEABLE_SECONDS, self._draw)
        self._timer.daemon = True
        self._timer.start()

    def _draw(self) -> None:
        with self._lock, suppress(OSError):
            if self._state is None or not self._unpaused.is_set():
                return
            if self._job_has_printed or not sys.stderr.isatty() or os.getenv("TERM") == "dumb":
                self.notice(self._state)
                return

            from rich.console import Console
            from rich.text import Text

            text = Text(harmless(self._state))
            if self._spinner is None:
                self._spinner = Console(file=sys.stderr).status(text)
                self._spinner.start()
            self._spinner.update(text)

    def _hide(self) -> None:
        if self._timer:
            self._timer.cancel()
        if self._spinner:
            self._spinner.stop()
        self._timer = self._spinner = None

    def _start_a_line(self) -> None:
        if self._job_is_mid_line and os.path.sameopenfile(1, 2):
            say()
        self._job_is_mid_line = False


display = Display()
