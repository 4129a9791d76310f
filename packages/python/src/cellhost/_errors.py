"""What the package raises, and what a tool may raise."""

from collections.abc import Mapping
from typing import Any


class CellhostError(Exception):
    """The base of the package's errors."""


class StartError(CellhostError):
    """The private host could not be started."""


class HostError(CellhostError):
    """A request failed. `code` names the gRPC status, and `reason` is the host's stable name for the cause."""

    def __init__(self, message: str, code: str = "", reason: str = "", metadata: Mapping[str, str] | None = None):
        super().__init__(message)
        self.code, self.reason, self.metadata = code, reason, dict(metadata or {})


class InvalidRequest(HostError):
    """The request is wrong, and would fail again."""


class NotAllowed(HostError):
    """The token or certificate is missing or wrong, or does not allow this."""


class NotFound(HostError):
    """The host has no such pause, call, turn or conversation."""


class LimitExceeded(HostError):
    """A limit was reached. `metadata["limit"]` names it."""


class Unavailable(HostError):
    """The host, or something that it needs, cannot take the request now."""


class ConnectionLost(Unavailable):
    """The host could not be reached, or the connection broke. The request may have been carried out in part."""


class ScriptError(CellhostError):
    """Why a script failed. It is returned in `Result.error`, and not raised."""

    def __init__(self, message: str, kind: str = "exception"):
        super().__init__(message)
        self.message = message
        self.kind = kind
        """Such as "syntax", "exception", "memory_limit", "cpu_limit" or "wall_time_limit"."""


class TurnError(CellhostError):
    """A turn failed or was interrupted. `kind` is the cause, such as "rate_limit", "invalid_output" or "canceled"."""

    def __init__(
        self, message: str, kind: str = "", code: str = "", retryable: bool = False, outcome_unknown: bool = False
    ):
        super().__init__(message)
        self.kind, self.code, self.retryable, self.outcome_unknown = kind, code, retryable, outcome_unknown


class ToolError(Exception):
    """Raise it in a tool to give the script's Error further properties: `ToolError("slow down", retryAfter=30)`."""

    def __init__(self, message: str, /, **properties: Any):
        super().__init__(message)
        self.properties = properties


class Declined(ToolError):
    """An adapter did not run the tool, because a person said no."""

    def __init__(self, reason: str):
        super().__init__(f"the tool was not called, because the approval was declined: {reason}")


_BY_CODE: dict[str, type[HostError]] = {
    "ALREADY_EXISTS": InvalidRequest,
    "FAILED_PRECONDITION": InvalidRequest,
    "INVALID_ARGUMENT": InvalidRequest,
    "PERMISSION_DENIED": NotAllowed,
    "UNAUTHENTICATED": NotAllowed,
    "NOT_FOUND": NotFound,
    "OUT_OF_RANGE": LimitExceeded,
    "RESOURCE_EXHAUSTED": LimitExceeded,
    "ABORTED": Unavailable,
    "UNAVAILABLE": Unavailable,
}


def host_error(message: str, code: str, reason: str = "", metadata: Mapping[str, str] | None = None) -> HostError:
    kind = _BY_CODE.get(code, HostError)
    if reason == "LIMIT_EXCEEDED":
        kind = LimitExceeded
    elif not reason and code in ("UNAVAILABLE", "CANCELLED", "INTERNAL", "UNKNOWN"):
        # The host gives a reason with every status of its own, so this one comes from the transport.
        kind = ConnectionLost
    return kind(message, code, reason, metadata)
