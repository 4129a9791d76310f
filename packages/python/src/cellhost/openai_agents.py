"""Code mode for the OpenAI Agents SDK: `Agent(name=..., tools=[CodeModeTool(tools)])`."""

import asyncio
import contextvars
import json
import logging
import uuid
import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any, cast

import agents
from agents.tool_context import ToolContext
from typing_extensions import Unpack

from ._bridge import Bridge, Pause, pause_of
from ._openai_approvals import Approvals, Decided, call_of
from ._openai_calls import Caller, hooks_of_the_runner
from ._options import Options
from ._result import Call, Result
from ._tools import Tool, Toolbox

__all__ = ["CodeModeTool"]

_log = logging.getLogger("cellhost")


class CodeModeTool(agents.FunctionTool):
    """The tool `exec`, whose scripts call your function tools.

    A call that needs an approval is an interruption of the run, and the paused script is part of the RunState.
    `hooks` see the scripts' calls in place of the Runner's hooks.
    """

    def __init__(
        self,
        tools: Sequence[agents.FunctionTool] = (),
        *,
        hooks: agents.RunHooks[Any] | None = None,
        **options: Unpack[Options],
    ):
        self._scripts = scripts = _Scripts(tools, Bridge(options), hooks)
        description, schema = scripts.bridge.describe(scripts.toolbox(None))
        super().__init__(
            name="exec",
            description=description,
            params_json_schema=schema,
            on_invoke_tool=scripts.invoke,
            # RunState.from_json needs the agent to restore a paused script.
            _is_agent_tool=True,
            _agent_instance=scripts.approvals.agent,
        )

    def pending(self, interruption: agents.ToolApprovalItem) -> Call:
        """The call that approving this interruption would allow. An MCP tool's call has that tool's name."""
        return call_of(interruption)

    def close(self) -> None:
        """Stops the private host now. It also stops when the program ends."""
        self._scripts.bridge.close()


class _Scripts:
    def __init__(self, tools: Sequence[agents.FunctionTool], bridge: Bridge, hooks: agents.RunHooks[Any] | None):
        for tool in tools:
            if not isinstance(tool, agents.FunctionTool):
                raise TypeError(f"{tool!r} is not a FunctionTool; wrap a function with function_tool()")
        self._tools, self.bridge, self._hooks = list(tools), bridge, hooks
        self.approvals = Approvals({tool.name for tool in tools})
        self._runs: dict[int, str] = {}

    async def invoke(self, context: ToolContext[Any], arguments: str) -> Any:
        try:
            source = json.loads(arguments)["source"]
        except (KeyError, TypeError, ValueError):
            source = None
        if not isinstance(source, str):
            return 'The input must be a JSON object whose "source" is the script.'
        hooks = self._hooks or hooks_of_the_runner()
        if hooks is None:
            _log.warning("the Runner's hooks were not found, so they miss this script's calls; pass them as hooks=")
        run, toolbox = self._name_of_run(context), self.toolbox(Caller(context, hooks))
        # The script's calls belong to the user's run and its trace, not to the agent that asks for approvals.
        users_context = contextvars.copy_context()
        result = Result()

        async def advance(decided: Decided | None) -> Pause | None:
            nonlocal result
            if decided:
                runner, order = self.bridge.resume(run, toolbox, decided.pause, decided.approve, decided.reason)
            else:
                runner, order = self.bridge.start(run, toolbox, source)
            result = await users_context.run(asyncio.create_task, runner.run_async(order))
            return pause_of(result, runner)

        await self.approvals.drive(context, advance)
        return _output(result)

    def _name_of_run(self, context: ToolContext[Any]) -> str:
        """The SDK has no name for a conversation, so each run has its own store."""
        # Every context of a run has the same Usage object.
        key = id(context.usage)
        if key not in self._runs:
            self._runs[key] = str(uuid.uuid4())
            weakref.finalize(context.usage, self._runs.pop, key)
        return self._runs[key]

    def toolbox(self, caller: Caller | None) -> Toolbox:
        toolbox = Toolbox(
            Tool(
                tool.name,
                partial(Caller.call, cast(Caller, caller), tool),
                tool.description,
                _relaxed(tool.params_json_schema),
                tool.output_json_schema,
                parse=str,
            )
            for tool in self._tools
        )
        toolbox.may_ask = any(tool.needs_approval for tool in self._tools)
        return toolbox


def _relaxed(schema: Any) -> Any:
    """The SDK's strict schemas require even the fields that have a default, which a script should be free to omit."""
    if isinstance(schema, list):
        return [_relaxed(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    relaxed = {key: _relaxed(value) for key, value in schema.items()}
    if isinstance(schema.get("required"), list) and isinstance(fields := schema.get("properties"), dict):
        relaxed["required"] = [name for name in schema["required"] if not _is_optional(fields.get(name))]
    return relaxed


def _is_optional(field: Any) -> bool:
    # A default of None is removed from a strict schema, so a field that may be null is left to the tool's own check.
    return isinstance(field, dict) and ("default" in field or {"type": "null"} in field.get("anyOf", ()))


def _output(result: Result) -> Any:
    images = [agents.ToolOutputImage(image_url=image.url) for image in result.images]
    return [agents.ToolOutputText(text=str(result)), *images] if images else str(result)
