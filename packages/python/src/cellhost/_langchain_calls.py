"""Makes a script's calls as a LangChain agent makes its model's: through its middleware and a ToolNode."""

import copy
import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, get_type_hints

from langchain.agents.middleware import ToolCallLimitMiddleware
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.tools import BaseTool
from langchain_core.utils.function_calling import convert_to_openai_function
from langgraph.errors import GraphBubbleUp
from langgraph.prebuilt import ToolNode
from langgraph.runtime import get_runtime
from langgraph.types import Command

from ._errors import Declined, ToolError
from ._json import parse_leniently
from ._langchain_news import News
from ._langchain_state import ScriptState
from ._langgraph import Middleware, Unanswered, answering
from ._signature import output_schema
from ._threads import off_the_loop
from ._tools import ApprovalNeeded, Tool, Toolbox, current_call, define

_ATTEMPT: ContextVar["_Attempt"] = ContextVar("cellhost_attempt")
_AFTER_NOTICE = "\n\nTool response:"


class Catalog:
    """The user's tools. A ToolNode is slow to build, so all scripts share one."""

    def __init__(self, tools: Sequence[BaseTool | Callable[..., Any]], interrupt_on: Collection[str]):
        self.node = ToolNode(tools, wrap_tool_call=_wrap, awrap_tool_call=_wrap_async)
        if unknown := set(interrupt_on) - self.node.tools_by_name.keys():
            raise ValueError(f"interrupt_on names {unknown.pop()!r}, which is not one of the tools")
        self.toolbox = Toolbox([])
        for name, tool in self.node.tools_by_name.items():
            schema = convert_to_openai_function(tool)
            definition = define(name, schema.get("description", ""), schema.get("parameters"), _output_schema(tool))
            # As in the middleware, a mapping may turn a tool's interrupt off.
            definition.ask = name in interrupt_on and (not isinstance(interrupt_on, dict) or bool(interrupt_on[name]))
            self.toolbox.definitions.append(definition)


def _output_schema(tool: BaseTool) -> Any:
    try:
        hint = get_type_hints(getattr(tool, "func", None) or getattr(tool, "coroutine", None))["return"]
    except (KeyError, NameError, TypeError):
        return None
    is_plain = tool.response_format == "content" and not any(name in str(hint) for name in ("Command", "ToolMessage"))
    return output_schema(hint) if is_plain else None


def _wrap(request: Any, execute: Any) -> Any:
    attempt = _ATTEMPT.get()

    def watched(request: Any) -> Any:
        return attempt.note(execute(attempt.watch(request)))

    return attempt.middleware.wrap(request, watched) if attempt.middleware.wrap else watched(request)


async def _wrap_async(request: Any, execute: Any) -> Any:
    attempt = _ATTEMPT.get()

    async def watched(request: Any) -> Any:
        return attempt.note(await execute(attempt.watch(request)))

    return await (
        attempt.middleware.wrap_async(request, watched) if attempt.middleware.wrap_async else watched(request)
    )


class Caller:
    """It serves one call of `exec`, across that script's pauses."""

    def __init__(self, catalog: Catalog, middleware: Middleware, runtime: Any, news: News, is_async: bool):
        for each in middleware.after_model:
            if isinstance(each, ToolCallLimitMiddleware) and each.tool_name in catalog.node.tools_by_name:
                raise ValueError(
                    f"{each.name} counts only the model's own calls, so it cannot limit {each.tool_name} in a script; "
                    "give that tool to the agent directly, or count its calls in wrap_tool_call"
                )
        self._node, self._middleware = catalog.node, middleware
        # A ToolNode does the same with a wrapper that has no async form.
        call = self._call_async if is_async and (middleware.wrap_async or not middleware.wrap) else self._call
        self.toolbox = catalog.toolbox._replace(find=lambda name: Tool(name, functools.partial(call, name)))
        self.news, self.state = news, ScriptState(runtime, news)
        self.answers: dict[str, list[Any]] = {}

    def _call(self, name: str, arguments: Any) -> Any:
        try:
            with self._attempt(name, arguments) as attempt:
                for reviewer in self._middleware.reviewers():
                    if not attempt.reply:
                        attempt.take_review(reviewer.after_model(attempt.proposal(), get_runtime()))
                return attempt.end(attempt.reply or self._node.invoke(attempt.request()), self.news)
        finally:
            self.news.save()

    async def _call_async(self, name: str, arguments: Any) -> Any:
        try:
            with self._attempt(name, arguments) as attempt:
                for reviewer in self._middleware.reviewers():
                    if not attempt.reply:
                        attempt.take_review(await reviewer.aafter_model(attempt.proposal(), get_runtime()))
                return attempt.end(attempt.reply or await self._node.ainvoke(attempt.request()), self.news)
        finally:
            if self.news.needs_saving():
                await off_the_loop(self.news.save)

    @contextmanager
    def _attempt(self, name: str, arguments: Any) -> Iterator["_Attempt"]:
        invocation = current_call().invocation_id
        call = {"type": "tool_call", "id": invocation, "name": name, "args": arguments}
        attempt = _Attempt(call, self.state, self.answers.get(invocation, []), self._middleware)
        _ATTEMPT.set(attempt)
        try:
            with answering(attempt.answers):
                yield attempt
        except Unanswered as waiting:
            self.news.add(call=invocation, question=waiting.question)
            raise ApprovalNeeded from None
        except GraphBubbleUp as error:
            message = f"{name} runs a graph that interrupts, which cannot pause a script; the model must call it itself"
            raise ToolError(message) from error


class _Attempt:
    """One try at a call. After an interrupt, the call is tried again from its start."""

    def __init__(self, call: Any, shared: ScriptState, answers: Sequence[Any], middleware: Middleware):
        self._call, self._shared, self.answers, self.middleware = call, shared, answers, middleware
        self._state = shared.values
        self.reply: dict[str, Any] | None = None
        """What a reviewer has answered in place of the tool."""
        self._value: Any = None
        self._content: Any = None
        """What LangChain has made of the tool's value."""

    def proposal(self) -> Any:
        """The state as it would be if the model had made the call."""
        return {**self._state, "messages": [*self._state["messages"], AIMessage("", tool_calls=[self._call])]}

    def take_review(self, update: dict[str, Any] | None) -> None:
        changes = dict(update or {})
        if replies := [each for each in changes.pop("messages", ()) if isinstance(each, ToolMessage)]:
            self.reply = {"messages": replies}
        # An edit travels in the state, where the reviewer's `wrap_tool_call` looks for it.
        self._state = {**self._state, **changes}

    def request(self) -> dict[str, Any]:
        """The form in which a ToolNode takes a call together with the state to inject."""
        return {"__type": "tool_call_with_context", "tool_call": self._call, "state": self._state}

    def watch(self, request: Any) -> Any:
        """LangChain turns a tool's value into text, so a copy of the tool takes note of the value first."""
        if not (tool := request.tool):
            return request

        def keep(value: Any) -> Any:
            is_pair = tool.response_format == "content_and_artifact" and isinstance(value, tuple)
            self._value = value[0] if is_pair else value
            if isinstance(value, Command) and isinstance(value.update, dict) and "messages" not in value.update:
                return replace(
                    value, update={**value.update, "messages": [ToolMessage("", tool_call_id=self._call["id"])]}
                )
            return value

        async def run_async(*args: Any, **kwargs: Any) -> Any:
            return keep(await tool._arun(*args, **kwargs))

        twin = copy.copy(tool)
        vars(twin)["_run"] = functools.wraps(tool._run)(lambda *args, **kwargs: keep(tool._run(*args, **kwargs)))
        vars(twin)["_arun"] = functools.wraps(tool._arun)(run_async)
        return request.override(tool=twin)

    def note(self, response: Any) -> Any:
        if isinstance(response, ToolMessage) and not isinstance(self._value, ToolMessage):
            self._content = copy.deepcopy(response.content)
        return response

    def end(self, update: Any, news: News) -> Any:
        message = self._shared.take(update, self._call, self._state)
        if self._decision() == "edit":
            message = self._without_notice(message, news)
        if message.status == "error":
            raise Declined(message.text) if self._decision() == "reject" else ToolError(message.text)
        if isinstance(message.content, list):
            return list(map(_for_script, message.content))
        if message.content == self._content:
            return self._value
        # A middleware has changed the text of a value that was none.
        is_json = self._content is not None and not isinstance(self._value, str)
        return parse_leniently(message.content) if is_json else message.content

    def _decision(self) -> Any:
        match self.answers:
            case [*_, {"type": decision} | {"decisions": [{"type": decision}]}]:
                return decision

    def _without_notice(self, message: ToolMessage, news: News) -> ToolMessage:
        """A reviewer puts a notice of its edit before the result. That is for the model, and not for the script."""
        notice, _, rest = message.text.partition(_AFTER_NOTICE)
        if not any(each.edit_notice and notice.startswith(each.edit_notice) for each in self.middleware.reviewers()):
            return message
        news.add(notice=notice)
        content = rest.removeprefix("\n") if isinstance(message.content, str) else message.content[1:]
        return message.model_copy(update={"content": content})


def _for_script(block: Any) -> Any:
    """Turns an image into the form that a script can pass to image()."""
    if isinstance(block, dict) and block.get("type") == "image" and "base64" in block:
        return {"type": "image", "data": block["base64"], "mimeType": block.get("mime_type")}
    return block
