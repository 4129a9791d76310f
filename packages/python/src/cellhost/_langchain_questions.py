"""Puts what a paused script waits for to the user, as interrupts of the graph."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ._langgraph import Question


@dataclass
class Verdict:
    approve: list[str] = field(default_factory=list)
    """The ids of the calls to try again. Whoever interrupted one of them gets its answer, and decides."""
    reasons: list[str] = field(default_factory=list)
    answers: dict[str, Any] = field(default_factory=dict)


class Poll:
    """A call without a question of its own waits because of `interrupt_on` or a rule."""

    def __init__(self, calls: Sequence[dict[str, Any]], questions: Mapping[str, Question]):
        self._questions, self._reviews, self._others = questions, dict[str, Any](), dict[str, Question]()
        for call in calls:
            match questions.get(call["id"]):
                case None:
                    self._reviews[call["id"]] = _review(call)
                case {"value": {"action_requests": [_], "review_configs": [_]} as review}:
                    self._reviews[call["id"]] = review
                case question:
                    self._others[call["id"]] = question

    def interrupts(self) -> list[Question]:
        """The reviews share one, as do those of HumanInTheLoopMiddleware for the calls of one response."""
        reviews, parts = self._reviews.values(), ("action_requests", "review_configs")
        request = {part: [review[part][0] for review in reviews] for part in parts}
        return [*self._others.values(), *([Question(value=request, response_schema=None)] if reviews else [])]

    def verdict(self, answers: Sequence[Any]) -> Verdict:
        verdict = Verdict(answers=dict(zip(self._others, answers, strict=False)))
        decisions = _checked(answers[-1]["decisions"], list(self._reviews.values())) if self._reviews else []
        for key, decision in zip(self._reviews, decisions, strict=True):
            if key in self._questions:
                verdict.answers[key] = {"decisions": [decision]}
            elif decision["type"] == "approve":
                verdict.approve.append(key)
            elif decision.get("message"):
                verdict.reasons.append(decision["message"])
        verdict.approve += verdict.answers
        return verdict


def _review(call: dict[str, Any]) -> dict[str, Any]:
    return {
        "action_requests": [{"name": call["name"], "args": call["input"]}],
        "review_configs": [{"action_name": call["name"], "allowed_decisions": ["approve", "reject"]}],
    }


def _checked(decisions: list[Any], reviews: Sequence[Any]) -> list[Any]:
    allowed = [review["review_configs"][0]["allowed_decisions"] for review in reviews]
    if len(decisions) != len(allowed) or any(
        decision["type"] not in types for decision, types in zip(decisions, allowed, strict=True)
    ):
        raise ValueError(f"the script needs {len(allowed)} decisions, whose types are among {allowed}")
    return decisions
