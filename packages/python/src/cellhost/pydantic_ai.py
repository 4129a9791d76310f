"""Code mode for pydantic-ai: `Agent(model, toolsets=[CodeModeToolset(toolset)])`."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

from pydantic import TypeAdapter
from pydantic_ai import exceptions
from pydantic_ai.messages import BinaryContent, CustomEvent, ToolReturn
from pydantic_ai.tools import AgentDepsT, RunContext, ToolDefinition
from pydantic_ai.toolsets import AbstractToolset, FunctionToolset, ToolsetTool, WrapperToolset
from typing_extensions import Unpack

from ._adapter import Adapter, AdapterOptions, conversation_of, pause_of
from ._pydantic_calls import MARK, Caller, toolbox_in
from ._pydantic_steps import ADAPTERS, APPROVED, REST_OF_SCRIPT, Input, install_steps, written_input
from ._result import Media
from ._script import answer, resuming, starting

__all__ = ["REST_OF_SCRIPT", "CodeModeToolset", "ScriptOutput"]

_VALIDATOR: Any = TypeAdapter(Input).validator
_LOST = "The paused script was not sent back with its approval, so nothing was run now. Its earlier calls were made."


@dataclass(kw_only=True)
class ScriptOutput(CustomEvent, name="script_output"):
    """An event of the run: a script has printed this."""

    text: str


@dataclass(init=False)
class CodeModeToolset(WrapperToolset[AgentDepsT]):
    """Offers the model one tool, `exec`, whose scripts call the tools of a toolset or a list of functions.

    The model can also call the tools in `direct` itself. When calls need an approval, the run ends with
    `DeferredToolRequests`, which has one request for each.
    """

    direct: Collection[str]
    _adapter: Adapter

    def __init__(
        self,
        wrapped: AbstractToolset[AgentDepsT] | Sequence[Callable[..., Any]] = (),
        *,
        direct: Collection[str] = (),
        _adapter: Adapter | None = None,
        **options: Unpack[AdapterOptions],
    ):
        self.wrapped = wrapped if isinstance(wrapped, AbstractToolset) else FunctionToolset(wrapped)
        # pydantic-ai copies a toolset for each run and step, and the copies share the host.
        self.direct, self._adapter = {direct} if isinstance(direct, str) else direct, _adapter or Adapter(options)
        ADAPTERS[id(self._adapter)] = self._adapter

    async def for_run(self, ctx: RunContext[AgentDepsT]) -> AbstractToolset[AgentDepsT]:
        install_steps(ctx)
        return await super().for_run(ctx)

    async def get_tools(self, ctx: RunContext[AgentDepsT]) -> dict[str, ToolsetTool[AgentDepsT]]:
        """The scripts' tools are listed too, so that every guard of the agent applies. The model is not shown them."""
        tools = await super().get_tools(ctx)
        listed = {name: replace(tool, tool_def=self._mark(tool.tool_def)) for name, tool in tools.items()}
        schema = {"type": "object", "properties": {"source": {"type": "string"}}, "required": ["source"]}
        definition = ToolDefinition(name="exec", parameters_json_schema=schema, metadata=self._role("exec"))
        run = ToolsetTool(toolset=self, tool_def=definition, max_retries=ctx.max_retries, args_validator=_VALIDATOR)
        return {**listed, "exec": run}

    def _role(self, role: str) -> dict[str, Any]:
        return {MARK: (id(self._adapter), role)}

    def _mark(self, definition: ToolDefinition) -> ToolDefinition:
        # A script cannot wait for a tool that is carried out outside the run, so the model goes on calling those.
        if definition.kind not in ("function", "unapproved"):
            return definition
        role = self._role("direct" if definition.name in self.direct else "hidden")
        return replace(definition, metadata={**(definition.metadata or {}), **role})

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[AgentDepsT], tool: ToolsetTool[AgentDepsT]
    ) -> Any:
        if name != "exec":
            return await super().call_tool(name, tool_args, ctx, tool)
        carried = ctx.tool_call_metadata if isinstance(ctx.tool_call_metadata, dict) else {}
        # An approval may have brought other arguments than the call in the messages has.
        written = written_input(ctx)
        if "call" in written:
            return _decide(written, tool_args, ctx, carried)
        tool_args = {**written, **tool_args}
        if "answers" in tool_args:
            request = resuming(tool_args["token"], [answer(*each) for each in tool_args["answers"]])
        elif MARK in tool_args:
            request = starting(tool_args["source"])
        elif "token" in carried and carried["source"] == tool_args["source"]:
            # An earlier release kept the pause in the request's metadata, and took one answer for all its calls.
            request = resuming(carried["token"], [answer(call["id"], True) for call in carried["calls"]])
        else:
            raise exceptions.ToolFailed(_LOST)

        async def on_output(item: str | Media) -> None:
            if isinstance(item, str):
                await ctx.emit(ScriptOutput(text=item))

        caller = Caller(ctx)
        toolbox = toolbox_in(ctx, id(self._adapter))._replace(find=caller.find)
        conversation = tool_args.get(MARK) or conversation_of(carried)
        order = self._adapter.order(request, toolbox, ctx, conversation, on_output, carried.get("store"))
        result = await self._adapter.carry_out(order)
        if result.error:
            raise exceptions.ToolFailed(str(result))
        if pause := pause_of(result, conversation):
            # A browser sends a result back, but not its metadata.
            return ToolReturn({"text": str(result), MARK: pause}, content=caller.content or None)
        media = [BinaryContent(each.data, media_type=each.media_type) for each in (*result.images, *result.audio)]
        return ToolReturn(str(result), content=content) if (content := [*caller.content, *media]) else str(result)

    def close(self) -> None:
        """Stops the private host now. It also stops when the toolset is collected, or the program ends."""
        self._adapter.connection.close()


def _decide(question: dict[str, Any], given: dict[str, Any], ctx: RunContext[Any], carried: dict[str, Any]) -> str:
    if not ctx.tool_call_approved:
        raise exceptions.ApprovalRequired
    if given != question:
        raise exceptions.ToolFailed("the approval had other arguments, and a script's call cannot be changed")
    is_lasting = carried.get("rest_of_script") or question.get("rest_of_script")
    return f"{APPROVED} {REST_OF_SCRIPT}" if is_lasting else APPROVED
