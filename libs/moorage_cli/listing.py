"""Prints a list once, or keeps it up to date."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple

from moorage import Client
from moorage_cli.connection import connect
from moorage_cli.terminal import say

_REFRESH_SECONDS = 1


class Listing(NamedTuple):
    text: str
    if_empty: str = ""


Describe = Callable[[Client], Listing]


def show(describe: Describe, project: str | None, watch: bool, as_json: bool) -> None:
    with connect(project) as client:
        first = describe(client)
    if not watch:
        _print(first)
        return
    with suppress(KeyboardInterrupt):
        changes = _changes(describe, project, first)
        if as_json or not sys.stdout.isatty():
            for listing in changes:
                _print(listing)
        else:
            _redraw(changes)


def _print(listing: Listing) -> None:
    if listing.text:
        print(listing.text, flush=True)
    else:
        say(listing.if_empty)


def _changes(describe: Describe, project: str | None, shown: Listing) -> Iterator[Listing]:
    yield shown
    # A list left open in some terminal must not undo `moorage server stop`.
    with connect(project, start_server="after_crash") as client:
        while True:
            time.sleep(_REFRESH_SECONDS)
            if (listing := describe(client)) != shown:
                shown = listing
                yield shown


def _redraw(changes: Iterator[Listing]) -> None:
    from rich.live import Live
    from rich.text import Text

    with Live(auto_refresh=False) as live:
        for listing in changes:
            live.update(Text.from_ansi(listing.text or listing.if_empty), refresh=True)
