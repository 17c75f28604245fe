"""Makes the client, and passes on what it has to say."""

import logging

import moorage
from moorage.embedded import StartPolicy
from moorage_cli.display import display


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        display.notice(record.getMessage())


_log = logging.getLogger("moorage")
_log.addHandler(_Notices())
_log.setLevel(logging.INFO)


def connect(project: str | None, start_server: StartPolicy = "always") -> moorage.Client:
    return moorage.Client(project=project, start_server=start_server)
