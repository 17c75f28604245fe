"""Lays out a table: fitted to a terminal, and at full width for a pipe."""

import sys
from dataclasses import dataclass, field
from typing import TextIO

from moorage_cli.terminal import harmless

_GAP = 2
_UNLIMITED_WIDTH = 100_000
_STATUS_COLORS = {
    "running": "green",
    "busy": "green",
    "idle": "cyan",
    "failed": "red",
    **dict.fromkeys(("submitted", "pending", "provisioning", "pulling", "terminating"), "yellow"),
}


@dataclass
class Table:
    """Nothing is ever cut short. A narrow terminal loses the `optional` columns, in that order,
    and then wraps the rest. `notes` are sentences, which go underneath."""

    headers: list[str]
    rows: list[list[str]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    optional: tuple[str, ...] = ()

    def render(self, stream: TextIO | None = None) -> str:
        from rich.console import Console
        from rich.table import Table as RichTable
        from rich.text import Text

        stream = stream or sys.stdout
        console = Console(file=stream, width=None if stream.isatty() else _UNLIMITED_WIDTH)
        rows = [[harmless(cell) or "-" for cell in row] for row in self.rows]
        columns = dict(zip(self.headers, zip(self.headers, *rows, strict=True), strict=True))
        widths = {header: max(map(len, cells)) for header, cells in columns.items()}
        for header in self.optional:
            if sum(widths.values()) + _GAP * (len(widths) - 1) > console.width:
                del widths[header]

        table = RichTable(box=None, pad_edge=False, header_style="bold")
        for header in widths:
            table.add_column(header, no_wrap=header == "NAME", overflow="fold")
        for number in range(1, len(rows) + 1):
            cells = {header: Text(columns[header][number]) for header in widths}
            if status := cells.get("STATUS"):
                status.stylize(_STATUS_COLORS.get(status.plain.split()[0], ""))
            table.add_row(*cells.values())
        with console.capture() as capture:
            console.print(table)
        lines = [line.rstrip() for line in capture.get().splitlines()]
        return "\n".join([*lines, "", *map(harmless, self.notes)] if self.notes else lines)
