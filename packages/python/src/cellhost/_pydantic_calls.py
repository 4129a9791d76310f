"""Makes a script's calls through pydantic-ai, so that they are guarded, validated and traced like the model's."""

import asyncio
from dataclasses import replace
from functools import partial
from typing import Any

from pydantic import ValidationError
from pydantic_ai import exceptions
from pydantic_ai.messages import BinaryContent, ToolCallPart, ToolReturn
from pydantic_ai.tools import RunContext, ToolDefinition, ToolDenied
from pydantic_ai.toolsets import ApprovalRequiredToolset, WrapperToolset

from ._errors import Declined, ToolError
from ._json import convert
from ._tools import ApprovalNeeded, Tool, Toolbox, current_call, define

MARK = "cellhost"
"""In the metadata of a tool: the id of its adapter, and its role, which is "exec", "hidden" or "direct"."""

_FILE_FIELDS = {
    "type": {"enum": ["image", "audio", "file"]},
    "data": {"type": "string", "format": "base64"},
    "mimeType": {"type": "string"},
}


@convert.register
def _as_file(content: BinaryContent) -> dict[str, str]:
    """The form that a script can pass to image()."""
    kind = "audio" if content.is_audio else "image" if content.is_image else "file"
    return {"type": kind, "data": content.base64, "mimeType": content.media_type}


def _declare_files(schema: Any) -> Any:
    if isinstance(schema, list):
        return list(map(_declare_files, schema))
    if not isinstance(schema, dict):
        return schema
    if schema.get("title") in ("BinaryContent", "BinaryImage", "BinaryAudio"):
        return {"type": "object", "properties": _FILE_FIELDS, "required": list(_FILE_FIELDS)}
    return {key: _declare_files(value) for key, value in schema.items()}


def mark_of(definition: ToolDefinition | None) -> tuple[int, str]:
    adapter, role = ((definition and definition.metadata) or {}).get(MARK, (0, ""))
    return adapter, role


def toolbox_in(ctx: RunContext[Any], adapter: int) -> Toolbox:
    """The tools of an adapter's scripts, as the agent's toolsets and hooks have left them."""
    assert ctx.tool_manager
    roles = ((adapter, "hidden"), (adapter, "direct"))
    own = [each for each in (ctx.tool_manager.tools or {}).values() if mark_of(each.tool_def) in roles]
    asking = [each.tool_def.name for each in own if each.tool_def.kind == "unapproved" or _is_guarded(each)]
    return Toolbox([_define(each.tool_def) for each in own], asking)


def _is_guarded(tool: Any) -> bool:
    """Whether `approval_required` is on the way to a tool. A combined toolset notes where each of its tools is from."""
    toolset = getattr(tool, "source_toolset", None)
    while isinstance(toolset, WrapperToolset):
        if isinstance(toolset, ApprovalRequiredToolset):
            return True
        toolset = toolset.wrapped
    return toolset is not None and _is_guarded(tool.source_tool)


def _define(tool: ToolDefinition) -> Any:
    marks, gives = tool.annotations, _declare_files(tool.return_schema)
    read_only, destructive = bool(marks and marks.read_only), bool(marks and marks.destructive)
    return define(tool.name, tool.description or "", tool.parameters_json_schema, gives, read_only, destructive)


class Caller:
    def __init__(self, ctx: RunContext[Any]):
        assert ctx.tool_manager
        self._ctx, self._manager = ctx, ctx.tool_manager
        self._in_turn = asyncio.Lock()
        self._running = 0
        self.content: list[Any] = []
        """What the tools have for the model's eyes, such as images."""

    def find(self, name: str) -> Tool:
        # pydantic reads dates and tuples from JSON text even in strict mode.
        return Tool(name, partial(self._call, name), parse=str)

    async def _call(self, name: str, arguments: str) -> Any:
        invocation, manager, usage = current_call(), self._manager, self._ctx.usage
        part = ToolCallPart(name, arguments, tool_call_id=invocation.invocation_id)
        if limits := self._ctx.usage_limits:
            # pydantic-ai counts a call when it has ended.
            limits.check_before_tool_call(replace(usage, tool_calls=usage.tool_calls + self._running + 1))
        is_sequential = manager.is_sequential(part) or manager.get_parallel_execution_mode() == "sequential"
        self._running += 1
        try:
            async with self._in_turn if is_sequential else asyncio.Lock():
                output = await manager.handle_call(part, approved=invocation.approved, wrap_validation_errors=False)
        except exceptions.ApprovalRequired:
            raise ApprovalNeeded from None
        except exceptions.CallDeferred:
            raise ToolError(f"{name} defers its result, which a script cannot wait for") from None
        except (exceptions.ModelRetry, exceptions.ToolFailed, exceptions.ToolRetryError, ValidationError) as error:
            raise ToolError(str(error)) from error
        finally:
            self._running -= 1
        if isinstance(output, ToolDenied):
            raise Declined(output.message)
        if isinstance(output, ToolReturn):
            self.content += [output.content] if isinstance(output.content, str) else output.content or []
            return output.return_value
        return output
