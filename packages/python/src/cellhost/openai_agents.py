"""Code mode for the OpenAI Agents SDK: `Agent(name=..., tools=[CodeModeTool(tools)])`."""

import asyncio
import contextvars
import json
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import agents
from agents.tool_context import ToolContext
from typing_extensions import Unpack

from ._adapter import Adapter, AdapterOptions, Pause, conversation_of, new_conversation, pause_of
from ._json import parse_leniently
from ._openai_approvals import Approvals, Decided, call_of
from ._openai_calls import Caller, hooks_of_the_runner
from ._result import Call, Media, Result
from ._script import resuming, starting
from ._tools import Toolbox, define

__all__ = ["CodeModeTool"]

_CONVERSATION = "cellhost_conversation"
OnOutput = Callable[[ToolContext[Any], str | Media], Any]


class CodeModeTool(agents.FunctionTool):
    """The tool `exec`, whose scripts call your function tools.

    A call that needs an approval is an interruption of the run, and the paused script is part of the RunState.
    `hooks` see the scripts' calls in place of the Runner's hooks. `on_output` gets each item that a script prints.
    """

    def __init__(
        self,
        tools: Sequence[agents.FunctionTool] = (),
        *,
        hooks: agents.RunHooks[Any] | None = None,
        on_output: OnOutput | None = None,
        **options: Unpack[AdapterOptions],
    ):
        for tool in tools:
            if not isinstance(tool, agents.FunctionTool):
                raise TypeError(f"{tool!r} is not a FunctionTool; wrap a function with function_tool()")
        self._tools, self._hooks, self._on_output = {tool.name: tool for tool in tools}, hooks, on_output
        self._adapter = Adapter(options)
        definitions = [
            define(each.name, each.description, _relaxed(each.params_json_schema), each.output_json_schema)
            for each in tools
        ]
        self._toolbox = Toolbox(definitions, [each.name for each in tools if each.needs_approval])
        described = self._adapter.describe(self._toolbox)
        self._approvals = Approvals(self._tools)
        super().__init__(
            name="exec",
            description=described.description,
            params_json_schema=json.loads(described.input_schema_json),
            on_invoke_tool=self._invoke,
            # RunState.from_json needs the agent to restore a paused script.
            _is_agent_tool=True,
            _agent_instance=self._approvals.agent,
        )

    def pending(self, interruption: agents.ToolApprovalItem) -> Call:
        """The call that approving this interruption would allow. An MCP tool's call has that tool's name."""
        return call_of(interruption)

    def close(self) -> None:
        """Stops the private host now. It also stops when the program ends."""
        self._adapter.connection.close()

    async def _invoke(self, context: ToolContext[Any], arguments: str) -> Any:
        given = parse_leniently(arguments)
        if not isinstance(given, dict) or not isinstance(given.get("source"), str):
            return 'The input must be a JSON object whose "source" is the script.'
        caller = Caller(self._tools, context, self._hooks or hooks_of_the_runner())
        toolbox = self._toolbox._replace(find=caller.find)
        on_output = self._on_output and partial(self._on_output, context)
        # The script's calls belong to the user's run and its trace, not to the agent that asks for approvals.
        users_context, span, result = contextvars.copy_context(), agents.get_current_span(), Result()

        async def advance(decided: Decided | None) -> Pause | None:
            nonlocal result
            request = resuming(decided.pause["token"], decided.answers) if decided else starting(given["source"])
            earlier: Any = decided.pause if decided else {}
            conversation = _conversation(context, conversation_of(earlier) if earlier else None)
            order = self._adapter.order(request, toolbox, context, conversation, on_output, earlier.get("store"))
            result = await users_context.run(asyncio.create_task, self._adapter.carry_out(order))
            return pause_of(result, conversation)

        await self._approvals.drive(context, advance)
        if result.error and span:
            span.set_error(agents.SpanError(message="The script failed", data={"kind": result.error.kind}))
        images = [agents.ToolOutputImage(image_url=image.url) for image in result.images]
        return [agents.ToolOutputText(text=str(result)), *images] if images else str(result)


def _conversation(context: ToolContext[Any], known: str | None) -> str:
    """Finds the conversation's id, and notes it on this call. The SDK saves `provider_data`, and shows no model."""
    call: Any = context.tool_call
    own = getattr(call, "provider_data", None) or {}
    notes: list[Any] = [own, *(dict(item).get("provider_data") or {} for item in reversed(context.turn_input))]
    found = next((each[_CONVERSATION] for each in notes if _CONVERSATION in each), None)
    # The calls of this run are not in its input, but every context of a run has the same Usage object.
    conversation: str = known or found or getattr(context.usage, _CONVERSATION, None) or new_conversation()
    setattr(context.usage, _CONVERSATION, conversation)
    if call:
        call.provider_data = {**own, _CONVERSATION: conversation}
    return conversation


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
