"""Code mode: a model writes JavaScript that calls your functions, and cellhost runs it in a confined process."""

from ._agent import AgentClient, AsyncAgentClient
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
from ._turn import AsyncTurn, Turn
from ._turn_types import Approval, Event, TurnResult, TurnSettings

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
