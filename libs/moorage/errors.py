"""What a client raises."""

from collections.abc import Mapping


class MoorageError(Exception):
    """A call failed. Programs match `reason`; `message` is a sentence for people."""

    def __init__(
        self, message: str, reason: str = "UNKNOWN", metadata: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(message)
        self.message = message
        self.reason = reason
        self.metadata = dict(metadata or {})


class InvalidInputError(MoorageError):
    """A configuration, an argument or the code to upload cannot be used as it is."""


class NotFoundError(MoorageError):
    """There is no such run, job, fleet or project."""


class ConflictError(MoorageError):
    """The present state forbids the call, as when a run of that name is still active."""


class UnavailableError(MoorageError):
    """The server could not be reached or started, and retrying did not help."""


class WaitTimeoutError(MoorageError, TimeoutError):
    """The `timeout` of a wait ran out. What was waited for goes on."""
