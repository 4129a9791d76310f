"""Code mode for LangChain: `create_agent(model, [code_mode(tools)])`."""

import base64
import json
import uuid
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, get_type_hints

from langchain_core.messages import ToolMessage
from langchain_core.tools import BaseTool, StructuredTool
from langchain_core.utils.function_calling import convert_to_openai_function
from langgraph.func import task
from langgraph.prebuilt import ToolNode, ToolRuntime
from langgraph.types import interrupt
from typing_extensions import Unpack

from ._bridge import Bridge, pause_of
from ._cell import Order
from ._langchain_calls import Caller
from ._langchain_questions import Poll, Verdict
from ._langgraph import Middleware, Question, middleware_of
from ._options import Options
from ._result import Result
from ._runner import Runner
from ._signature import output_schema
from ._tools import Tool, Toolbox

__all__ = ["code_mode"]

Step = dict[str, Any]
"""How far a script has come, as JSON for a checkpoint: its `pause` and `questions`, or the `content` for the model."""
Begin = Callable[[], tuple[Runner, Order]]


def code_mode(
    tools: Sequence[BaseTool | Callable[..., Any]] = (),
    *,
    interrupt_on: Collection[str] = (),
    use_middleware: bool = True,
    **options: Unpack[Options],
) -> BaseTool:
    """Returns the tool `exec`, whose scripts call `tools`.

    Each call goes through the agent's `wrap_tool_call` hooks and its HumanInTheLoopMiddleware, unless `use_middleware`
    is false. `interrupt_on` names tools to ask about without that middleware. An interrupt pauses the script, which
    the graph's checkpointer keeps.
    """
    catalog, bridge = _Catalog(tools, interrupt_on), Bridge(options)

    def script_for(runtime: Any, is_async: bool) -> _Script:
        middleware = middleware_of(runtime.config) if use_middleware else Middleware()
        caller = Caller(catalog.tools, middleware, runtime.state)
        return _Script(bridge, _conversation(runtime), catalog.toolbox(caller, is_async), caller)

    def run(source: str, runtime: ToolRuntime[Any, Any]) -> Any:
        script = script_for(runtime, is_async=False)
        step = _advance(script, script.start(source)).result()
        while step["pause"]:
            poll = Poll(step["pause"]["calls"], step["questions"])
            verdict = poll.verdict([_ask(each).result() for each in poll.interrupts()])
            step = _advance(script, script.resume(step, verdict)).result()
        return step["content"]

    async def run_async(source: str, runtime: ToolRuntime[Any, Any]) -> Any:
        script = script_for(runtime, is_async=True)
        step = await _advance_async(script, script.start(source))
        while step["pause"]:
            poll = Poll(step["pause"]["calls"], step["questions"])
            verdict = poll.verdict([await _ask(each) for each in poll.interrupts()])
            step = await _advance_async(script, script.resume(step, verdict))
        return step["content"]

    description, _ = bridge.describe(catalog.toolbox(None, is_async=False))
    return StructuredTool.from_function(run, run_async, name="exec", description=description)


class _Catalog:
    """The user's tools, and how scripts see them."""

    def __init__(self, tools: Sequence[BaseTool | Callable[..., Any]], interrupt_on: Collection[str]):
        self.tools = ToolNode(tools).tools_by_name
        if unknown := set(interrupt_on) - self.tools.keys():
            raise ValueError(f"interrupt_on names {unknown.pop()!r}, which is not one of the tools")
        self._schemas = {name: convert_to_openai_function(tool) for name, tool in self.tools.items()}
        self._returns = {name: _return_type(tool) for name, tool in self.tools.items()}
        self._outputs = {name: output_schema(hint) for name, hint in self._returns.items()}
        # As in the middleware, a mapping may turn a tool's interrupt off.
        self._asks = {name for name in interrupt_on if not isinstance(interrupt_on, dict) or interrupt_on[name]}

    def toolbox(self, caller: Any, is_async: bool) -> Toolbox:
        def call(name: str, arguments: Any) -> Any:
            return self._value(name, caller.call(name, arguments))

        async def call_async(name: str, arguments: Any) -> Any:
            return self._value(name, await caller.call_async(name, arguments))

        toolbox = Toolbox(
            Tool(
                name,
                partial(call_async if is_async else call, name),
                schema.get("description", ""),
                schema.get("parameters"),
                self._outputs[name],
                ask=name in self._asks,
            )
            for name, schema in self._schemas.items()
        )
        # Any tool or middleware may call interrupt().
        toolbox.may_ask = True
        return toolbox

    def _value(self, name: str, message: ToolMessage) -> Any:
        if isinstance(message.content, list):
            return [_for_script(block) for block in message.content]
        # LangChain has turned the result into text, and only the type hint tells the string "1" from the number.
        try:
            return message.content if self._returns[name] is str else json.loads(message.content)
        except ValueError:
            return message.content


class _Script:
    """One call of `exec`."""

    def __init__(self, bridge: Bridge, conversation: str, toolbox: Toolbox, caller: Caller):
        self._bridge, self._conversation, self._toolbox, self._caller = bridge, conversation, toolbox, caller

    def start(self, source: str) -> Begin:
        return partial(self._bridge.start, self._conversation, self._toolbox, source)

    def resume(self, step: Step, verdict: Verdict) -> Begin:
        for call, answer in verdict.answers.items():
            self._caller.answers.setdefault(call, []).append(answer)
        reason = "\n".join(verdict.reasons)
        return partial(self._bridge.resume, self._conversation, self._toolbox, step["pause"], verdict.approve, reason)

    def run(self, begin: Begin) -> Step:
        runner, order = begin()
        return self._step(runner.run(order), runner)

    async def run_async(self, begin: Begin) -> Step:
        runner, order = begin()
        return self._step(await runner.run_async(order), runner)

    def _step(self, result: Result, runner: Runner) -> Step:
        media = [
            {"type": each.kind, "base64": base64.b64encode(each.data).decode(), "mime_type": each.media_type}
            for each in (*result.images, *result.audio)
        ]
        content = [{"type": "text", "text": str(result)}, *media] if media else str(result)
        questions, self._caller.questions = self._caller.questions, {}
        return {"pause": pause_of(result, runner), "questions": questions, "content": content}


# LangGraph runs a tool again from its start after an interrupt, but takes a task's result from the checkpoint.
# The two have one name, which is part of the result's key, so that `ainvoke` can resume what `invoke` has paused.
_task: Any = task(name="exec_step")
_advance, _advance_async = _task(_Script.run), _task(_Script.run_async)


def _interrupt(question: Question) -> Any:
    """Each has a task of its own, because LangGraph lets the id of a task's first interrupt answer its later ones."""
    return interrupt(**question)


_question_task: Any = task(name="exec_question")
_ask = _question_task(_interrupt)


def _conversation(runtime: Any) -> str:
    thread = runtime.config.get("configurable", {}).get("thread_id")
    messages = runtime.state.get("messages") if isinstance(runtime.state, dict) else None
    return str(thread or (messages and messages[0].id) or uuid.uuid4())


def _return_type(tool: BaseTool) -> Any:
    function = getattr(tool, "func", None) or getattr(tool, "coroutine", None)
    try:
        return get_type_hints(function).get("return", Any) if tool.response_format == "content" else Any
    except (NameError, TypeError):
        return Any


def _for_script(block: Any) -> Any:
    """Turns an image into the form that a script can pass to image()."""
    if isinstance(block, dict) and block.get("type") == "image" and "base64" in block:
        return {"type": "image", "data": block["base64"], "mimeType": block.get("mime_type")}
    return block
