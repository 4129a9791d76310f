"""Turns a script's pauses into interruptions of the OpenAI Agents SDK.

The SDK lets only one kind of tool stop for an approval once it has begun: an agent that is used as a tool. So `exec`
is such an agent, and the script plays its model. When the script pauses, that model calls a stand-in for each waiting
tool, and the SDK asks about those calls. The paused script is a message in that agent's history, so RunState has it.
"""

import copy
import json
import sys
from collections.abc import Awaitable, Callable, Collection
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import agents
from agents.tool_context import ToolContext
from openai.types.responses import ResponseFunctionToolCall, ResponseOutputMessage, ResponseOutputText

from ._bridge import Pause
from ._result import Call

# The SDK must know every tool of a saved run by name, and the names of MCP tools are known only to the host.
_MCP_STAND_IN = "mcp_tool"


@dataclass(frozen=True)
class Decided:
    pause: Pause
    approve: list[str]
    reason: str


Advance = Callable[[Decided | None], Awaitable[Pause | None]]
"""Starts the script or goes on with it. It returns None once the script has ended."""

_ADVANCE: ContextVar[Advance] = ContextVar("cellhost_advance")


class Approvals:
    def __init__(self, names: Collection[str]):
        stand_ins: list[agents.Tool] = [_stand_in(name) for name in sorted({*names, _MCP_STAND_IN})]
        self.agent = agents.Agent[Any]("exec", model=_ScriptAsModel(names), tools=stand_ins)
        # With a config of its own, the run's model and guardrails are not applied to this agent.
        config = agents.RunConfig(tracing_disabled=True)
        self._tool = self.agent.as_tool(
            "exec", "", run_config=config, max_turns=sys.maxsize, failure_error_function=None
        )

    async def drive(self, outer: ToolContext[Any], advance: Advance) -> None:
        """Returns when the script has ended, or when the SDK has interruptions for it."""
        # Without the user's context, this agent's part of a RunState needs no serializer.
        context = copy.copy(outer)
        context.context = None
        token = _ADVANCE.set(advance)
        try:
            await self._tool.on_invoke_tool(context, '{"input": "run"}')
        finally:
            _ADVANCE.reset(token)


def call_of(interruption: agents.ToolApprovalItem) -> Call:
    key, name = interruption.call_id or "", interruption.name or ""
    arguments = json.loads(interruption.arguments or "null")
    return Call(key, arguments["name"], arguments["input"]) if name == _MCP_STAND_IN else Call(key, name, arguments)


def _approved(call_id: str) -> str:
    return f"approved {call_id}"


def _stand_in(name: str) -> agents.FunctionTool:
    async def confirm(context: ToolContext[Any], _: str) -> str:
        return _approved(context.tool_call_id)

    return agents.FunctionTool(name, "", {"type": "object"}, confirm, strict_json_schema=False, needs_approval=True)


class _ScriptAsModel(agents.Model):
    def __init__(self, names: Collection[str]):
        self._names = names

    async def get_response(self, system_instructions: Any, input: Any, *_: Any, **__: Any) -> agents.ModelResponse:
        pause = await _ADVANCE.get()(_decided(input))
        text = ResponseOutputText(type="output_text", text=json.dumps(pause), annotations=[])
        message = ResponseOutputMessage(
            type="message", id=f"step_{len(input)}", role="assistant", status="completed", content=[text]
        )
        calls = map(self._question, pause["calls"] if pause else ())
        return agents.ModelResponse([message, *calls], agents.Usage(), None)

    def _question(self, call: dict[str, Any]) -> ResponseFunctionToolCall:
        name, arguments = call["name"], call["input"] or {}
        if name not in self._names:
            name, arguments = _MCP_STAND_IN, {"name": name, "input": arguments}
        return ResponseFunctionToolCall(
            type="function_call", call_id=call["id"], name=name, arguments=json.dumps(arguments)
        )

    def stream_response(self, *_: Any, **__: Any) -> Any:
        raise NotImplementedError("this agent is never streamed")


def _decided(history: list[Any]) -> Decided | None:
    said = [item for item in history if item.get("role") == "assistant"]
    if not said:
        return None
    pause: Pause = json.loads(said[-1]["content"][0]["text"])
    outputs = {item["call_id"]: item["output"] for item in history if item.get("type") == "function_call_output"}
    keys = [call["id"] for call in pause["calls"]]
    approve = [key for key in keys if outputs[key] == _approved(key)]
    reasons = dict.fromkeys(outputs[key] for key in keys if key not in approve)
    return Decided(pause, approve, "\n".join(reasons))
