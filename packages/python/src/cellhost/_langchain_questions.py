"""Puts what a paused script waits for to the user, as interrupts of the graph."""

from collections.abc import Mapping, Sequence
from typing import Any

from ._langgraph import Question
from ._script import answer
from ._wire import cells

_REVIEW_PARTS = ("action_requests", "review_configs")


class Polls:
    """A call without a question of its own waits because of `interrupt_on` or a rule."""

    def __init__(self, answers: dict[str, list[Any]]):
        self._answers = answers
        """By a call's id, the answers for whoever interrupted it."""
        self._lasting: dict[str, Any] = {}
        """By a tool's name, a decision that holds for the rest of the script."""
        self.verdict: list[cells.ToolResult] = []

    def begin(self, calls: Sequence[dict[str, Any]], questions: Mapping[str, Question]) -> list[Question]:
        """The reviews share one interrupt, as do those of HumanInTheLoopMiddleware for the calls of one response."""
        self._questions, self.verdict = questions, []
        self._reviews, self._others = list[tuple[Any, Any]](), list[Any]()
        for call in calls:
            if call["name"] in self._lasting and call["id"] not in self._answers:
                self._decide(call, self._lasting[call["name"]])
            elif review := _review(call, questions.get(call["id"])):
                self._reviews.append((call, review))
            else:
                self._others.append(call)
        request = {part: [review[part][0] for _, review in self._reviews] for part in _REVIEW_PARTS}
        shared = [Question(value=request, response_schema=None)] if self._reviews else []
        return [*(questions[call["id"]] for call in self._others), *shared]

    def take(self, answers: Sequence[Any]) -> None:
        decisions = answers[-1]["decisions"] if self._reviews else []
        allowed = [review["review_configs"][0]["allowed_decisions"] for _, review in self._reviews]
        if len(decisions) != len(allowed) or any(
            decision["type"] not in types for decision, types in zip(decisions, allowed, strict=True)
        ):
            raise ValueError(f"the script needs {len(allowed)} decisions, whose types are among {allowed}")
        for call, decision in zip(self._others, answers, strict=False):
            self._decide(call, decision)
        for (call, _), decision in zip(self._reviews, decisions, strict=True):
            self._decide(call, decision)

    def _decide(self, call: dict[str, Any], decision: Any) -> None:
        is_lasting = isinstance(decision, dict) and bool(decision.get("rest_of_script"))
        if is_lasting:
            self._lasting[call["name"]] = decision
        if question := self._questions.get(call["id"]):
            # The call is tried again. Whoever interrupted it then gets the answer, and decides.
            given = {"decisions": [decision]} if _review(call, question) else decision
            self._answers.setdefault(call["id"], []).append(given)
            self.verdict.append(answer(call["id"], True))
        else:
            self.verdict.append(answer(call["id"], decision["type"] == "approve", decision.get("message"), is_lasting))


def _review(call: dict[str, Any], question: Question | None) -> Any:
    """The call's request in the form of HumanInTheLoopMiddleware, unless its question is of another kind."""
    match question:
        case {"value": {"action_requests": [_], "review_configs": [_]} as review}:
            return review
        case None:
            request = {"name": call["name"], "args": call["input"]}
            if keys := call.get("undeclared_keys"):
                request["description"] = f"The tool does not declare these keys, and may ignore them: {', '.join(keys)}"
            return {
                "action_requests": [request],
                "review_configs": [{"action_name": call["name"], "allowed_decisions": ["approve", "reject"]}],
            }
    return None
