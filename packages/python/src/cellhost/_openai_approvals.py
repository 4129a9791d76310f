"""Turns a script's pauses into interruptions of the OpenAI Agents SDK.

The SDK lets only one kind of tool stop for an approval once it has begun: an agent that is used as a tool. So `exec`
is such an agent, and the script plays its model. When the script pauses, that model calls a stand-in for each waiting
tool, and the SDK asks about those calls. The paused script is a message in that agent's history, so RunState has it.
"""

import copy
import json
import sys
from collections.abc import Awaitable, Callable, Collection, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import agents
from agents.tool_context import ToolContext
from openai.types.responses import ResponseFunctionToolCall, ResponseOutputMessage, ResponseOutputText

from ._adapter import Pause
from ._errors import CellhostError
from ._result import Call
from ._script import answer
from ._wire import cells

# The SDK must know every tool of a saved run by name, and the names of MCP tools are known only to the host. A script
# uses one of these for each MCP tool that it asks about, so that `always_approve` on one covers no other.
_MCP_STAND_INS = ["mcp_tool", *(f"mcp_tool_{number}" for number in range(2, 65))]


@dataclass(frozen=True)
class Decided:
    pause: Pause
    answers: "list[cells.ToolResult]"


Advance = Callable[[Decided | None], Awaitable[Pause | None]]
"""Starts the script or goes on with it. It returns None once the script has ended."""

_ADVANCE: ContextVar[Advance] = ContextVar("cellhost_advance")


class Approvals:
    def __init__(self, names: Collection[str]):
        stand_ins: list[agents.Tool] = [_stand_in(name) for name in sorted({*names, *_MCP_STAND_INS})]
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
    if name not in _MCP_STAND_INS:
        return Call(key, name, arguments)
    return Call(key, arguments["name"], arguments["input"], arguments.get("undeclared_keys", []))


def _stand_in(name: str) -> agents.FunctionTool:
    async def confirm(context: ToolContext[Any], _: str) -> str:
        return f"approved {context.tool_call_id}"

    return agents.FunctionTool(name, "", {"type": "object"}, confirm, strict_json_schema=False, needs_approval=True)


class _ScriptAsModel(agents.Model):
    def __init__(self, names: Collection[str]):
        self._names = names

    async def get_response(self, system_instructions: Any, input: Any, *_: Any, **__: Any) -> agents.ModelResponse:
        earlier = [json.loads(item["content"][0]["text"]) for item in input if item.get("role") == "assistant"]
        pause = await _ADVANCE.get()(_decided(earlier[-1], input) if earlier else None)
        text = ResponseOutputText(type="output_text", text=json.dumps(pause), annotations=[])
        message = ResponseOutputMessage(
            type="message", id=f"step_{len(input)}", role="assistant", status="completed", content=[text]
        )
        return agents.ModelResponse(
            [message, *self._questions([*earlier, pause] if pause else [])], agents.Usage(), None
        )

    def _questions(self, pauses: list[Pause]) -> Iterator[ResponseFunctionToolCall]:
        asked = (call["name"] for pause in pauses for call in pause["calls"] if call["name"] not in self._names)
        stand_ins = dict(zip(dict.fromkeys(asked), _MCP_STAND_INS, strict=False))
        for call in pauses[-1]["calls"] if pauses else ():
            name, arguments = call["name"], call["input"] or {}
            if name in stand_ins:
                marks = {"undeclared_keys": call["undeclared_keys"]} if "undeclared_keys" in call else {}
                name, arguments = stand_ins[name], {"name": name, "input": arguments, **marks}
            elif name not in self._names:
                raise CellhostError(f"a script can ask about at most {len(_MCP_STAND_INS)} different MCP tools")
            yield ResponseFunctionToolCall(
                type="function_call", call_id=call["id"], name=name, arguments=json.dumps(arguments)
            )

    def stream_response(self, *_: Any, **__: Any) -> Any:
        raise NotImplementedError("this agent is never streamed")


def _decided(pause: Pause, history: list[Any]) -> Decided:
    outputs = {item["call_id"]: item["output"] for item in history if item.get("type") == "function_call_output"}
    keys = [call["id"] for call in pause["calls"]]
    return Decided(pause, [answer(key, outputs[key] == f"approved {key}", outputs[key]) for key in keys])
