"""`${{ namespace.name }}` references: finding, checking and replacing them."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from moorage.config.source import Fault, Location
from moorage.config.values import either, show

_NAME = r"[A-Za-z_][A-Za-z0-9_-]*"
_INDEX = r"\[([0-9]{1,9})\]"
_KNOWN = re.compile(r"\$\{\{\s*(run|env|secrets|dstack|groups)[.\[]")

# Each kind of reference, as the user would be told to write it.
RUN_ARGS = "run.args"
ENV = "env.NAME"
SECRET = "secrets.NAME"
NODE_RANK = "dstack.node_rank"
JOB_NUMBER = "dstack.job_num"
NODE_ADDRESS = "groups[i].nodes[j].IP_ADDRESS"
REPLICA_ADDRESS = "groups[i].replicas[j].IP_ADDRESS"
PROJECT_NAME = "run.project_name"

_PATTERNS = {
    ENV: rf"env\.{_NAME}",
    SECRET: r"secrets\.[A-Za-z0-9_-]+",
    NODE_ADDRESS: rf"groups{_INDEX}\.nodes{_INDEX}\.IP_ADDRESS",
    REPLICA_ADDRESS: rf"groups{_INDEX}\.replicas{_INDEX}\.IP_ADDRESS",
}


@dataclass(frozen=True)
class Placeholder:
    name: str

    def is_a(self, kind: str) -> bool:
        return bool(re.fullmatch(_PATTERNS.get(kind) or re.escape(kind), self.name))

    @property
    def indexes(self) -> list[int]:
        return [int(index) for index in re.findall(_INDEX, self.name)]


class Escape:
    """A `$$`, which stands for one `$`."""


def split(text: str) -> list[str | Placeholder | Escape]:
    parts: list[str | Placeholder | Escape] = []
    done = 0
    while (dollar := text.find("$", done)) >= 0:
        # As in dstack, only the first `$` since the last reference or escape can start an escape.
        if text.startswith("$$", dollar):
            parts += [text[done:dollar], Escape()]
            done = dollar + 2
        elif (opening := text.find("${{", dollar)) < 0:
            break
        elif opening > dollar and text[opening - 1] == "$" and not _KNOWN.match(text, opening):
            # Here dstack would miss the escape and then fail, so the plain meaning is free.
            parts += [text[done : opening - 1], Escape()]
            done = opening + 1
        elif (closing := text.find("}}", opening)) < 0:
            raise ValueError("a `${{` is not closed; add `}}`, or write `$${{` for the text itself")
        else:
            parts += [text[done:opening], Placeholder(text[opening + 3 : closing].strip())]
            done = closing + 2
    return [*parts, text[done:]]


class Template(NamedTuple):
    """A value in which references of the given kinds are replaced."""

    location: Location
    text: str
    kinds: tuple[str, ...]
    confidential: bool = False

    def placeholders(self) -> list[Placeholder]:
        return [part for part in split(self.text) if isinstance(part, Placeholder)]

    def faults(self) -> Iterator[Fault]:
        try:
            placeholders = self.placeholders()
        except ValueError as error:
            yield Fault(self.location, str(error))
            return
        for placeholder in placeholders:
            if not any(map(placeholder.is_a, self.kinds)):
                yield Fault(self.location, self._advice(placeholder))
                return

    def _advice(self, placeholder: Placeholder) -> str:
        if placeholder.is_a(ENV) and (self.location[0] == "env" or RUN_ARGS in self.kinds):
            return "`${{ env.NAME }}` does not work here; write `$NAME`"
        what = "a reference" if self.confidential else f"the reference {show(placeholder.name)}"
        kinds = [kind for kind in self.kinds if kind != SECRET or RUN_ARGS not in self.kinds]
        return f"{what} is not known here; use {either(kinds)}, or `$${{{{` for the text itself"


def substitute(text: str, values: Mapping[str, str], room: int) -> str:
    """Replaces escapes and the references in `values`, and stops once past `room` characters.

    Other references stay, for the caller to refuse.
    """
    pieces = []
    for part in split(text):
        if room < 0:
            break
        if isinstance(part, Placeholder):
            pieces.append(values.get(part.name, f"${{{{ {part.name} }}}}"))
        else:
            pieces.append(part if isinstance(part, str) else "$")
        room -= len(pieces[-1])
    return "".join(pieces)
