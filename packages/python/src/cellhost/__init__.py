"""Code mode: a model writes JavaScript that calls your functions, and cellhost runs it in a confined process."""

from typing import TYPE_CHECKING

from ._code_mode import AsyncCodeMode, CodeMode
from ._errors import (
    CellhostError,
    ConnectionLost,
    HostError,
    InvalidRequest,
    LimitExceeded,
    NotAllowed,
    NotFound,
    ScriptError,
    StartError,
    ToolError,
    TurnError,
    Unavailable,
)
from ._options import Limits, Rule, Tls
from ._result import Call, Media, Paused, Result
from ._tools import Invocation, Tool, current_call, tool

if TYPE_CHECKING:
    from ._agent import AgentClient, AsyncAgentClient
    from ._turn import AsyncTurn, Turn
    from ._turn_types import Approval, Event, TurnResult, TurnSettings
else:

    def __getattr__(name: str) -> object:
        """Loads the client for turns on first use, so that programs without it start sooner."""
        if name not in __all__:
            raise AttributeError(f"module 'cellhost' has no attribute {name!r}")
        from . import _agent, _turn, _turn_types

        return next(getattr(module, name) for module in (_turn_types, _turn, _agent) if hasattr(module, name))


__all__ = [
    "AgentClient",
    "Approval",
    "AsyncAgentClient",
    "AsyncCodeMode",
    "AsyncTurn",
    "Call",
    "CellhostError",
    "CodeMode",
    "ConnectionLost",
    "Event",
    "HostError",
    "InvalidRequest",
    "Invocation",
    "LimitExceeded",
    "Limits",
    "Media",
    "NotAllowed",
    "NotFound",
    "Paused",
    "Result",
    "Rule",
    "ScriptError",
    "StartError",
    "Tls",
    "Tool",
    "ToolError",
    "Turn",
    "TurnError",
    "TurnResult",
    "TurnSettings",
    "Unavailable",
    "current_call",
    "tool",
]
