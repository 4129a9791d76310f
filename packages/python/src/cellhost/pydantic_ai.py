"""Code mode for pydantic-ai: `Agent(model, toolsets=[CodeModeToolset(toolset)])`."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

from pydantic import TypeAdapter
from pydantic_ai import exceptions
from pydantic_ai.messages import BinaryContent, ModelResponse, ToolCallPart, ToolReturn, ToolReturnPart
from pydantic_ai.tool_manager import ToolManager
from pydantic_ai.tools import AgentDepsT, RunContext, ToolDefinition, ToolDenied
from pydantic_ai.toolsets import AbstractToolset, FunctionToolset, PreparedToolset, ToolsetTool, WrapperToolset
from typing_extensions import TypedDict, Unpack

from ._bridge import Bridge, pause_of
from ._errors import ToolError
from ._options import Options
from ._pauses import CHANGED, DENIED, DENIED_AND_LOST, LOST, RecentPauses, Record, record_of
from ._tools import Abort, ApprovalNeeded, Tool, Toolbox, current_call

__all__ = ["CodeModeToolset"]


class _Input(TypedDict):
    source: str


_VALIDATOR: Any = TypeAdapter(_Input).validator
_PAUSES = "cellhost_pauses"


@dataclass(kw_only=True)
class _Exec(ToolsetTool[AgentDepsT]):
    inner: dict[str, ToolsetTool[AgentDepsT]]


@dataclass(init=False)
class CodeModeToolset(WrapperToolset[AgentDepsT]):
    """Offers the model one tool, `exec`, whose scripts call the tools of a toolset or a list of functions.

    When a call needs an approval, the run ends with `DeferredToolRequests`. Its `metadata` has the `calls` to show.
    Another process can go on from there if it passes that `metadata` back in `DeferredToolResults`.
    """

    _bridge: Bridge
    _pauses: RecentPauses

    def __init__(
        self,
        wrapped: AbstractToolset[AgentDepsT] | Sequence[Callable[..., Any]] = (),
        *,
        _bridge: Bridge | None = None,
        _pauses: RecentPauses | None = None,
        **options: Unpack[Options],
    ):
        self.wrapped = wrapped if isinstance(wrapped, AbstractToolset) else FunctionToolset(wrapped)
        # pydantic-ai copies a toolset for each run and step, and the copies share the host.
        self._bridge, self._pauses = _bridge or Bridge(options), _pauses or RecentPauses()

    async def get_tools(self, ctx: RunContext[AgentDepsT]) -> dict[str, ToolsetTool[AgentDepsT]]:
        self._explain_denials(ctx)
        tools = await PreparedToolset(self.wrapped, _prepare).get_tools(ctx)
        inner = {name: tool for name, tool in tools.items() if _suits_scripts(tool.tool_def)}
        direct = {name: tool for name, tool in tools.items() if name not in inner}
        description, schema = await asyncio.to_thread(self._bridge.describe, _toolbox(inner, None))
        definition = ToolDefinition(name="exec", description=description, parameters_json_schema=schema)
        run = _Exec(
            toolset=self, tool_def=definition, max_retries=ctx.max_retries, args_validator=_VALIDATOR, inner=inner
        )
        return {**direct, "exec": run}

    def _explain_denials(self, ctx: RunContext[AgentDepsT]) -> None:
        """pydantic-ai answers a denied call itself, as if nothing had run. This adds what had run."""
        for part in ctx.messages[-1].parts if ctx.messages else ():
            if not isinstance(part, ToolReturnPart) or (part.tool_name, part.outcome) != ("exec", "denied"):
                continue
            if DENIED not in str(part.content):
                record = self._pauses.take(_key(ctx, part.tool_call_id))
                part.content = f"{part.content}\n{record['denial'] if record else DENIED_AND_LOST}"

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[AgentDepsT], tool: ToolsetTool[AgentDepsT]
    ) -> Any:
        if not isinstance(tool, _Exec):
            return await super().call_tool(name, tool_args, ctx, tool)
        manager = ToolManager(self.wrapped, root_capability=ctx.root_capability, ctx=ctx, tools=tool.inner)
        caller = _Caller(manager)
        toolbox = _toolbox(tool.inner, caller)
        conversation = _conversation(ctx)
        call_id, record = ctx.tool_call_id or "", None
        if ctx.tool_call_approved:
            carried = ctx.tool_call_metadata
            if isinstance(carried, dict) and "token" in carried:
                record = cast(Record, carried)
                if record["number"] < _pause_numbers(ctx).get(call_id, 0):
                    return LOST
                self._pauses.take(_key(ctx, call_id, record["number"]))
            elif (record := self._pauses.take(_key(ctx, call_id))) is None:
                return LOST
            if record["source"] != tool_args["source"]:
                return f"{CHANGED}\n{record['denial']}"
            runner, order = self._bridge.resume(conversation, toolbox, record)
        else:
            runner, order = self._bridge.start(conversation, toolbox, tool_args["source"])
        # Any of pydantic-ai's tools or hooks may ask for an approval.
        result = await runner.run_async(replace(order, may_pause=True))
        if pause := pause_of(result, runner):
            record = record_of(tool_args["source"], pause, result, record)
            if record["number"] and (response := _last_response(ctx)):
                numbers = {**_pause_numbers(ctx), call_id: record["number"]}
                response.metadata = {**(response.metadata or {}), _PAUSES: numbers}
            self._pauses.keep(_key(ctx, call_id, record["number"]), record)
            raise exceptions.ApprovalRequired(metadata=dict(record))
        media = [BinaryContent(each.data, media_type=each.media_type) for each in (*result.images, *result.audio)]
        content = [*caller.content, *media]
        return ToolReturn(str(result), content=content) if content else str(result)

    def close(self) -> None:
        """Stops the private host now. It also stops when the toolset is collected, or the program ends."""
        self._bridge.close()


def _suits_scripts(definition: ToolDefinition) -> bool:
    """A script cannot wait for a tool that is carried out outside the run, so the model goes on calling those."""
    return definition.kind in ("function", "unapproved")


async def _prepare(ctx: RunContext[Any], definitions: list[ToolDefinition]) -> list[ToolDefinition]:
    """The agent applies its `prepare_tools` hooks only to the tools that the model sees. This covers the others."""
    hidden = list(filter(_suits_scripts, definitions))
    prepared = await ctx.root_capability.prepare_tools(ctx, hidden) if ctx.root_capability else hidden
    return [*prepared, *(each for each in definitions if not _suits_scripts(each))]


def _conversation(ctx: RunContext[Any]) -> str:
    return ctx.conversation_id or ctx.run_id or ""


def _last_response(ctx: RunContext[Any]) -> ModelResponse | None:
    """In a run that was given approvals, this is a copy of the one in the caller's history."""
    return next((each for each in reversed(ctx.messages) if isinstance(each, ModelResponse)), None)


def _pause_numbers(ctx: RunContext[Any]) -> dict[str, int]:
    """All the pauses of a script have one call's id, so the history notes which of them an answer is for."""
    response = _last_response(ctx)
    return dict(response.metadata.get(_PAUSES, {})) if response and response.metadata else {}


def _key(ctx: RunContext[Any], call_id: str, number: int | None = None) -> str:
    return f"{_conversation(ctx)}/{call_id}/{_pause_numbers(ctx).get(call_id, 0) if number is None else number}"


class _Caller:
    """Makes a script's calls through pydantic-ai, so that they are validated, hooked and traced like the model's."""

    def __init__(self, manager: ToolManager[Any]):
        self._manager = manager
        self._in_turn = asyncio.Lock()
        self.content: list[Any] = []
        """What the tools have for the model's eyes, such as images."""

    async def call(self, name: str, arguments: Any) -> Any:
        invocation = current_call()
        part = ToolCallPart(name, arguments, tool_call_id=invocation.invocation_id)
        try:
            self._check_usage()
            async with self._in_turn if self._is_sequential(part) else asyncio.Lock():
                output = await self._manager.handle_call(
                    part, approved=invocation.approved, wrap_validation_errors=False
                )
        except exceptions.ApprovalRequired:
            raise ApprovalNeeded from None
        except exceptions.CallDeferred:
            raise ToolError(f"{name} defers its result, which a script cannot wait for") from None
        except (exceptions.ModelRetry, exceptions.ToolFailed) as error:
            raise ToolError(error.message) from error
        except (exceptions.AgentRunError, exceptions.UserError) as error:
            raise Abort from error
        if isinstance(output, ToolDenied):
            raise ToolError(output.message)
        if isinstance(output, ToolReturn):
            self.content += [output.content] if isinstance(output.content, str) else output.content or []
            output = output.return_value
        return _for_script(output)

    def _is_sequential(self, part: ToolCallPart) -> bool:
        return self._manager.is_sequential(part) or self._manager.get_parallel_execution_mode() == "sequential"

    def _check_usage(self) -> None:
        ctx = self._manager.ctx
        if ctx and ctx.usage_limits:
            ctx.usage_limits.check_before_tool_call(replace(ctx.usage, tool_calls=ctx.usage.tool_calls + 1))


def _for_script(output: Any) -> Any:
    """Turns a file into the form that a script can pass to image()."""
    if isinstance(output, BinaryContent):
        kind = "audio" if output.is_audio else "image" if output.is_image else "file"
        return {"type": kind, "data": output.base64, "mimeType": output.media_type}
    return [_for_script(each) for each in output] if isinstance(output, list) else output


def _toolbox(tools: dict[str, ToolsetTool[Any]], caller: _Caller | None) -> Toolbox:
    def convert(name: str, definition: ToolDefinition) -> Tool:
        marks = definition.annotations
        return Tool(
            name,
            partial(_Caller.call, cast(_Caller, caller), name),
            definition.description or "",
            definition.parameters_json_schema,
            definition.return_schema,
            read_only=bool(marks and marks.read_only),
            destructive=bool(marks and marks.destructive),
            # pydantic reads dates and tuples from JSON text even in strict mode.
            parse=str,
        )

    return Toolbox(convert(name, tool.tool_def) for name, tool in tools.items())
