"""Makes a script's calls as a LangChain agent makes its model's: through its middleware and a ToolNode."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from langchain.agents.middleware import HumanInTheLoopMiddleware, ToolCallLimitMiddleware
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.tools import BaseTool
from langgraph.errors import GraphBubbleUp
from langgraph.prebuilt import ToolNode
from langgraph.runtime import get_runtime

from ._errors import Declined, ToolError
from ._langgraph import Middleware, Question, Unanswered, answering
from ._tools import ApprovalNeeded, current_call


class Caller:
    """It serves one call of `exec`, across that script's pauses."""

    def __init__(self, tools: Mapping[str, BaseTool], middleware: Middleware, state: Any):
        for each in middleware.after_model:
            if isinstance(each, ToolCallLimitMiddleware) and each.tool_name in tools:
                raise ValueError(
                    f"{each.name} counts only the model's own calls, so it cannot limit {each.tool_name} in a script; "
                    "give that tool to the agent directly, or count its calls in wrap_tool_call"
                )
        self._node = ToolNode(
            list(tools.values()), wrap_tool_call=middleware.wrap, awrap_tool_call=middleware.wrap_async
        )
        # Other middleware would take each further run of `after_model` for a further response of the model.
        self._reviewers = [each for each in middleware.after_model if isinstance(each, HumanInTheLoopMiddleware)]
        self._state = state
        self.questions: dict[str, Question] = {}
        """By a call's id, the interrupt at which it waits."""
        self.answers: dict[str, list[Any]] = {}

    def call(self, name: str, arguments: Any) -> ToolMessage:
        with self._attempt(name, arguments) as attempt:
            for reviewer in self._reviewers:
                if not attempt.reply:
                    attempt.take_review(reviewer.after_model(attempt.proposal(), get_runtime()))
            return attempt.end(attempt.reply or self._node.invoke(attempt.request()))

    async def call_async(self, name: str, arguments: Any) -> ToolMessage:
        with self._attempt(name, arguments) as attempt:
            for reviewer in self._reviewers:
                if not attempt.reply:
                    attempt.take_review(await reviewer.aafter_model(attempt.proposal(), get_runtime()))
            return attempt.end(attempt.reply or await self._node.ainvoke(attempt.request()))

    @contextmanager
    def _attempt(self, name: str, arguments: Any) -> Iterator["_Attempt"]:
        invocation = current_call().invocation_id
        answers = self.answers.get(invocation, [])
        try:
            with answering(answers):
                call = {"type": "tool_call", "id": invocation, "name": name, "args": arguments}
                yield _Attempt(call, self._state, answers)
        except Unanswered as waiting:
            self.questions[invocation] = waiting.question
            raise ApprovalNeeded from None
        except GraphBubbleUp as error:
            message = f"{name} runs a graph that interrupts, which cannot pause a script; the model must call it itself"
            raise ToolError(message) from error


class _Attempt:
    """One try at a call. After an interrupt, the call is tried again from its start."""

    def __init__(self, call: Any, state: Any, answers: Sequence[Any]):
        self._call, self._state, self._answers = call, state, answers
        self.reply: dict[str, Any] | None = None
        """What a reviewer has answered in place of the tool."""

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

    def end(self, update: Any) -> ToolMessage:
        message = update["messages"][0] if isinstance(update, dict) else None
        if not isinstance(message, ToolMessage):
            name = self._call["name"]
            raise ToolError(f"{name} returned a Command, which was not applied; the model must call such a tool itself")
        if message.status == "error":
            raise Declined(message.text) if self._was_rejected() else ToolError(message.text)
        return message

    def _was_rejected(self) -> bool:
        match self._answers:
            case [*_, {"type": "reject"} | {"decisions": [{"type": "reject"}]}]:
                return True
        return False
