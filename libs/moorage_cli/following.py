"""Follows a run to its end: its output, what it waits for, and Ctrl-C."""

import threading
from collections.abc import Callable
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from typing import Any, NoReturn, TypeVar

from moorage import Run, UnavailableError
from moorage_cli.display import display
from moorage_cli.terminal import EXIT_FAILED, EXIT_INTERRUPTED, ask, can_ask

T = TypeVar("T")


def in_background(work: Callable[[], T]) -> Future[T]:
    """Not on an executor, whose threads would keep the program from leaving."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


class Follower:
    """The streams run in threads, so that Ctrl-C, which strikes the main one, loses no byte."""

    def __init__(self, run: Run, *, output: bool = True, job: int = 0, replica: int = 0) -> None:
        self._run = run
        self._shown = False
        self._end = in_background(self._watch)
        self._output = in_background(lambda: self._copy_output(job, replica) if output else None)

    def wait(self) -> Run:
        """The finished run, once all of its output is out. It can be called again after Ctrl-C."""
        self._shown = True
        try:
            with display.during(_describe(self._run)):
                try:
                    streams: list[Future[Any]] = [self._end, self._output]
                    for stream in wait(streams, return_when=FIRST_EXCEPTION).done:
                        stream.result()
                finally:
                    self._shown = False
        except UnavailableError as error:
            name = self._run.name
            advice = f"Run {name} goes on; `moorage logs -f {name}` follows it again."
            raise UnavailableError(f"{error.message}\n{advice}", error.reason) from error
        return self._end.result()

    def _watch(self) -> Run:
        for run in self._run.watch():
            self._run = run
            if self._shown:
                display.waiting(_describe(run))
        return self._run

    def _copy_output(self, job: int, replica: int) -> None:
        for data in self._run.logs(follow=True, job=job, replica=replica):
            display.write_job_output(data)


def _describe(run: Run) -> str | None:
    if run.waiting_for:
        return f"{run.name} is {run.status}: {run.waiting_for}"
    return None if run.finished or run.status == "running" else f"{run.name} is {run.status}"


def attach(run: Run) -> int:
    """Follows a run as `apply` does, and returns the exit code."""
    try:
        follower = Follower(run)
        try:
            ended = follower.wait()
        except KeyboardInterrupt:
            display.pause()
            if not (can_ask() and ask(f"Stop run {run.name}? If not, it goes on without you.")):
                raise
            display.resume()
            ended = _stop(run, follower, abort=False)
    except KeyboardInterrupt:
        display.notice(
            f"Detached. Run {run.name} goes on.\n"
            f"`moorage logs -f {run.name}` follows it, and `moorage stop {run.name}` stops it."
        )
        return EXIT_INTERRUPTED
    report(ended)
    return 0 if ended.status == "done" else ended.exit_code or EXIT_FAILED


def stop_and_wait(run: Run, abort: bool = False) -> Run:
    return _stop(run, Follower(run, output=False), abort)


def _stop(run: Run, follower: Follower, abort: bool) -> Run:
    if not abort:
        try:
            run.stop()
            hint = " Ctrl-C kills it at once." if can_ask() else ""
            display.notice(f"Stopping {run.name}.{hint}")
            return follower.wait()
        except KeyboardInterrupt:
            if not can_ask():
                _leave_while_ending(run)
            display.pause()
            display.resume()
    run.stop(abort=True)
    try:
        display.notice(f"Aborting {run.name}.")
        return follower.wait()
    except KeyboardInterrupt:
        _leave_while_ending(run)


def _leave_while_ending(run: Run) -> NoReturn:
    display.pause()
    display.notice(f"No longer waiting for {run.name} to end; `moorage ps` shows how it stands.")
    raise SystemExit(EXIT_INTERRUPTED)


def report(run: Run) -> None:
    verb, color = {"done": ("is done", "green"), "failed": ("failed", "red")}.get(
        run.status, ("was stopped", "yellow")
    )
    display.notice(run.message or "", label=f"Run {run.name} {verb} ({run.reason}):", color=color)
