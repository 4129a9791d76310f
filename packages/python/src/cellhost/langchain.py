"""Code mode for LangChain: `create_agent(model, [code_mode(tools)])`."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

from langchain_core.messages import ToolMessage
from langchain_core.tools import BaseTool, StructuredTool
from langgraph.func import task
from langgraph.prebuilt import ToolRuntime
from pydantic import PrivateAttr
from typing_extensions import Unpack

from ._adapter import Adapter, AdapterOptions, pause_of
from ._langchain_calls import Caller, Catalog
from ._langchain_news import News
from ._langchain_questions import Polls
from ._langchain_state import ScriptState
from ._langgraph import Middleware, ask, middleware_of, reviewed_tools, serializer_of
from ._result import Media, Result
from ._script import Order, resuming, starting
from ._threads import off_the_loop

__all__ = ["code_mode"]

_MARK = "cellhost"
_RAISED = "_cellhost_raised"
Step = dict[str, Any]
"""How far a script has come, for a checkpoint: its `news`, and its `pause` or the `content` for the model."""


def code_mode(
    tools: Sequence[BaseTool | Callable[..., Any]] = (),
    *,
    interrupt_on: Collection[str] = (),
    use_middleware: bool = True,
    **options: Unpack[AdapterOptions],
) -> BaseTool:
    """Returns the tool `exec`, whose scripts call `tools`.

    Each call goes through the agent's `wrap_tool_call` hooks and its HumanInTheLoopMiddleware, unless `use_middleware`
    is false. `interrupt_on` names tools to ask about without that middleware. An interrupt pauses the script, which
    the graph's checkpointer keeps.
    """
    catalog, adapter = Catalog(tools, interrupt_on), Adapter(options)

    def script_for(source: str, runtime: Any, is_async: bool) -> _Script:
        # A middleware that retries has retried the tool already, and must not have the script's other calls repeated.
        if raised := getattr(runtime, _RAISED, None):
            raise raised
        middleware = middleware_of(runtime.config) if use_middleware else Middleware()
        caller = Caller(catalog, middleware, runtime, News(adapter.connection), is_async)
        return _Script(adapter, caller, runtime, source)

    def run(source: str, runtime: ToolRuntime[Any, Any]) -> Any:
        script = script_for(source, runtime, is_async=False)
        while (questions := script.take(_advance(script).result())) is not None:
            script.polls.take([_ask(*each).result() for each in questions])
        return script.reply()

    async def run_async(source: str, runtime: ToolRuntime[Any, Any]) -> Any:
        script = script_for(source, runtime, is_async=True)
        while (questions := script.take(await _advance_async(script))) is not None:
            script.polls.take([await _ask(*each) for each in questions])
        return script.reply()

    def describe() -> str:
        reviewed = reviewed_tools() if use_middleware else []
        return adapter.describe(catalog.toolbox._replace(asking=reviewed)).description

    made = _Exec.from_function(run, run_async, name="exec", description=describe())
    made._describe = describe
    return made


class _Exec(StructuredTool):
    _describe: Callable[[], str] | None = PrivateAttr(None)

    def __getattribute__(self, name: str) -> Any:
        """Which tools ask depends on the middleware of the agent that reads the description."""
        return self._describe() if name == "description" and self._describe else super().__getattribute__(name)


class _Script:
    """One call of `exec`. After an interrupt, LangGraph makes the call again, and replays its steps and answers."""

    def __init__(self, adapter: Adapter, caller: Caller, runtime: Any, source: str):
        self._adapter, self._caller, self._runtime, self._source = adapter, caller, runtime, source
        self._step: Step = {}
        self.polls = Polls(caller.answers)
        messages = runtime.state.get("messages", ()) if isinstance(runtime.state, dict) else ()
        results = [each for each in messages if isinstance(each, ToolMessage)]
        notes = [each.artifact.get(_MARK) if isinstance(each.artifact, dict) else None for each in results]
        # A checkpoint's id is random, and the same for the calls of one response.
        self._conversation = next(
            (each["conversation"] for each in reversed(notes) if each), runtime.execution_info.checkpoint_id
        )
        self._has_asked = False
        self._may_have_asked = any(not each or each["has_asked"] for each in notes)

    def _order(self) -> Order:
        pause = self._step.get("pause") or {}
        request = resuming(pause["token"], self.polls.verdict) if pause else starting(self._source)
        toolbox = self._caller.toolbox
        return self._adapter.order(request, toolbox, self._runtime, self._conversation, self._show, pause.get("store"))

    def _show(self, item: str | Media) -> None:
        if isinstance(item, str):
            self._runtime.stream_writer({"script_output": item, "tool_call_id": self._runtime.tool_call_id})

    def advance(self) -> Step:
        return self._step_of(self._adapter.run(self._order()))

    async def advance_async(self) -> Step:
        result = await self._adapter.finish(self._order())
        return await off_the_loop(lambda: self._step_of(result))

    def _step_of(self, result: Result) -> Step:
        # The step is checkpointed before a tool's exception is raised. A graph that goes on then tells the model what
        # the script had done, and does not run it again.
        setattr(self._runtime, _RAISED, result._raised)
        news = self._caller.news.all()
        text = "\n".join([str(result), *(each["notice"] for each in news if "notice" in each)])
        media = [
            {"type": each.kind, "base64": each.url.partition(",")[2], "mime_type": each.media_type}
            for each in (*result.images, *result.audio)
        ]
        content = [{"type": "text", "text": text}, *media] if media else text
        pause = pause_of(result, self._conversation)
        return {"pause": pause, "content": content, "has_failed": bool(result.error), "news": news}

    def take(self, step: Step) -> list[Any] | None:
        """If the script has paused, returns its interrupts, each with whether its answer must name it."""
        if raised := getattr(self._runtime, _RAISED, None):
            raise raised
        self._step, pause, news = step, step["pause"], step.get("news", [])
        commands = [each["command"] for each in news if "command" in each]
        self._caller.state = ScriptState(self._runtime, self._caller.news, commands)
        if not pause:
            return None
        self._conversation = pause.get("conversation", self._conversation)
        self._caller.news.share(pause["token"], news, serializer_of(self._runtime.config))
        # A step of an earlier release has `questions`.
        asked = step.get("questions") or {each["call"]: each["question"] for each in news if "question" in each}
        questions = self.polls.begin(pause["calls"], asked)
        is_first = not (self._has_asked or self._may_have_asked)
        self._has_asked = True
        return [(each, index > 0 or not is_first) for index, each in enumerate(questions)]

    def reply(self) -> Any:
        message = ToolMessage(
            self._step["content"],
            name="exec",
            tool_call_id=self._runtime.tool_call_id,
            status="error" if self._step.get("has_failed") else "success",
            artifact={_MARK: {"conversation": self._conversation, "has_asked": self._has_asked}},
        )
        commands = self._caller.state.for_the_graph()
        return [message, *commands] if commands else message


# LangGraph takes a task's result from the checkpoint when it runs a tool again.
# The two have one name, which is part of the result's key, so that `ainvoke` can resume what `invoke` has paused.
_task: Any = task(name="exec_step")
_advance, _advance_async = _task(_Script.advance), _task(_Script.advance_async)
# Each interrupt has a task of its own, because LangGraph lets the id of a task's first one answer its later ones.
_question_task: Any = task(name="exec_question")
_ask = _question_task(ask)
