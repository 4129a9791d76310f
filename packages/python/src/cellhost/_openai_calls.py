"""Makes a script's calls as the OpenAI Agents SDK makes a model's: with guardrails, hooks and a span."""

import copy
import inspect
from collections.abc import Mapping
from functools import partial
from typing import Any

import agents
from agents.agent_tool_state import consume_agent_tool_run_result, get_agent_tool_state_scope
from agents.tool import (
    invoke_function_tool,
    resolve_function_tool_failure_error_function,
    set_function_tool_failure_error_function,
)
from agents.tool_context import ToolContext
from agents.util._approvals import evaluate_function_tool_approval
from openai.types.responses import ResponseFunctionToolCall

from ._errors import CellhostError, ToolError
from ._json import convert
from ._tools import ApprovalNeeded, Tool, current_call

convert.register(agents.ToolOutputImage, lambda image: image.image_url)
convert.register(agents.ToolOutputText, lambda output: output.text)


def hooks_of_the_runner() -> agents.RunHooks[Any]:
    """The SDK gives a tool no way to the Runner's hooks, so they are taken from the object that is invoking it."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_globals.get("__name__", "").startswith("agents."):
            hooks = getattr(frame.f_locals.get("self"), "hooks", None)
            if isinstance(hooks, agents.lifecycle.RunHooksBase):
                return hooks
    raise CellhostError("CodeModeTool cannot find the Runner's hooks, so the script was not run; pass them as hooks=")


class Caller:
    def __init__(self, tools: Mapping[str, agents.FunctionTool], outer: ToolContext[Any], run_hooks: Any):
        self._tools, self._outer = tools, outer
        self._agent: Any = outer.agent
        self._hooks = [each for each in (run_hooks, getattr(outer.agent, "hooks", None)) if each]

    def find(self, name: str) -> Tool | None:
        return Tool(name, partial(self._call, self._tools[name]), parse=str) if name in self._tools else None

    async def _call(self, tool: agents.FunctionTool, arguments: str) -> Any:
        invocation, outer = current_call(), self._outer
        enabled = tool.is_enabled(outer, self._agent) if callable(tool.is_enabled) else tool.is_enabled
        if not (await enabled if inspect.isawaitable(enabled) else enabled):
            raise ToolError(f"{tool.name} is not enabled now")
        if not invocation.approved:
            verdict = await evaluate_function_tool_approval(tool, outer, arguments, invocation.invocation_id)
            if verdict.outcome != "invoke":
                raise ApprovalNeeded
        call = ResponseFunctionToolCall(
            type="function_call", call_id=invocation.invocation_id, name=tool.name, arguments=arguments
        )
        context = ToolContext.from_agent_context(outer, call.call_id, tool_call=call, agent=self._agent)
        with agents.function_span(tool.name) as span:
            output = await self._invoke(tool, context, call)
            if context.run_config and context.run_config.trace_include_sensitive_data:
                span.span_data.input, span.span_data.output = arguments, output
        return output

    async def _invoke(
        self, tool: agents.FunctionTool, context: ToolContext[Any], call: ResponseFunctionToolCall
    ) -> Any:
        agent = self._agent
        for before in tool.tool_input_guardrails or ():
            verdict = await before.run(agents.ToolInputGuardrailData(context, agent))
            _obey(verdict, agents.ToolInputGuardrailTripwireTriggered(before, verdict))
        for hook in self._hooks:
            await hook.on_tool_start(context, agent, tool)
        try:
            output = await invoke_function_tool(function_tool=_raising(tool), context=context, arguments=call.arguments)
        except agents.ToolTimeoutError as error:
            if tool.timeout_behavior == "raise_exception":
                raise
            raise ToolError(str(error)) from error
        if consume_agent_tool_run_result(call, scope_id=get_agent_tool_state_scope(context)):
            raise ToolError(f"the agent {tool.name} stopped for an approval, so the model must call it itself")
        for after in tool.tool_output_guardrails or ():
            verdict = await after.run(agents.ToolOutputGuardrailData(context, agent, output))
            _obey(verdict, agents.ToolOutputGuardrailTripwireTriggered(after, verdict))
        for hook in self._hooks:
            await hook.on_tool_end(context, agent, tool, output)
        return output


def _obey(verdict: agents.ToolGuardrailFunctionOutput, tripwire: Exception) -> None:
    if verdict.behavior["type"] == "raise_exception":
        raise tripwire
    if verdict.behavior["type"] == "reject_content":
        raise ToolError(verdict.behavior["message"])


def _raising(tool: agents.FunctionTool) -> agents.FunctionTool:
    """A copy that throws the message of a failure. The SDK returns it, and a script would take it for the result."""
    worded = resolve_function_tool_failure_error_function(tool)

    async def throw(context: agents.RunContextWrapper[Any], error: Exception) -> str:
        if worded is None:
            raise error
        message = worded(context, error)
        raise ToolError(await message if inspect.isawaitable(message) else message) from error

    twin = copy.copy(tool)
    twin.timeout_behavior = "raise_exception"
    set_function_tool_failure_error_function(twin, throw)
    return twin
