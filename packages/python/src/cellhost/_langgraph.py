"""What the LangChain adapter needs and LangGraph has no public way to do.

Each raises an error if LangGraph has changed, because going on without them would skip the user's approvals.
"""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypedDict

from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.runnables.config import var_child_runnable_config
from langgraph.config import get_config
from langgraph.errors import GraphInterrupt
from langgraph.prebuilt import ToolNode
from langgraph.types import interrupt

from ._errors import CellhostError


@dataclasses.dataclass(frozen=True)
class Middleware:
    """What an agent puts between its model's calls and their tools."""

    wrap: Any = None
    """Every `wrap_tool_call` as one function, or None."""
    wrap_async: Any = None
    after_model: Sequence[Any] = ()
    """The instances that have that hook, in the order in which they run."""

    def reviewers(self) -> list[Any]:
        """Other middleware would take each further run of `after_model` for a further response of the model."""
        return [each for each in self.after_model if isinstance(each, HumanInTheLoopMiddleware)]


def _loop(config: Any) -> Any:
    return config["configurable"]["__pregel_call"].keywords["schedule_task"].__self__


def channel_of(config: Any, key: str) -> Any:
    """A copy of the channel that holds a key of the graph's state, if the state has that key."""
    channel = _loop(config).channels.get(key)
    return channel and channel.copy()


def serializer_of(config: Any) -> Any:
    """That of the graph's checkpoints, if it has any."""
    return getattr(_loop(config).checkpointer, "serde", None)


def reviewed_tools() -> list[str]:
    """The tools that the running agent's middleware asks about. There are none outside a graph."""
    config: Any = var_child_runnable_config.get() or {}
    reviewers = middleware_of(config).reviewers() if "__pregel_call" in config.get("configurable", {}) else []
    return [name for each in reviewers for name in each.interrupt_on]


def middleware_of(config: Any) -> Middleware:
    """Finds the middleware of the graph whose node has this config."""
    try:
        nodes = _loop(config).nodes
        steps = [node.bound for name, node in nodes.items() if name.endswith(".after_model")]
        hooks = [getattr(step.func or step.afunc, "__self__", None) for step in reversed(steps)]
        own = getattr(nodes.get(config["metadata"]["langgraph_node"]), "bound", None)
        wrappers = (own._wrap_tool_call, own._awrap_tool_call) if isinstance(own, ToolNode) else (None, None)
    except (AttributeError, KeyError) as error:
        raise CellhostError(
            "code_mode cannot find the agent's middleware in this version of LangGraph, so the script was not run; "
            "pass use_middleware=False to run scripts without it"
        ) from error
    return Middleware(*wrappers, hooks)


class Question(TypedDict):
    """The arguments of a call of `interrupt()`."""

    value: Any
    response_schema: Any


def ask(question: Question, needs_id: bool) -> Any:
    """`interrupt()`. LangGraph gives an answer without an id to whichever interrupt is next, even if it is a repeat."""
    configurable = get_config()["configurable"]
    scratchpad = configurable["__pregel_scratchpad"]
    has_answer_without_id = needs_id and scratchpad.get_null_resume(True) is not None
    # If this request has named an interrupt, that answer is one that was refused before, and the checkpoint has kept.
    if has_answer_without_id and not scratchpad.resume and "__pregel_resume_map" not in configurable:
        raise CellhostError(
            "this answer could be meant for an earlier interrupt, so nothing was run; "
            "send it as Command(resume={interrupt.id: answer})"
        )
    return interrupt(**question)


class Unanswered(Exception):
    def __init__(self, question: Question):
        self.question = question


@contextmanager
def answering(answers: Sequence[Any]) -> Iterator[None]:
    """In the block, `interrupt()` returns these answers one after another, and then raises Unanswered.

    LangGraph matches answers to interrupts by their order in a task. A script's calls run in parallel in one task, so
    each needs an order of its own.
    """
    config: Any = get_config()
    asked = itertools.count()
    scratchpad = dataclasses.replace(
        config["configurable"]["__pregel_scratchpad"],
        resume=list(answers),
        interrupt_counter=asked.__next__,
        get_null_resume=lambda _: None,
    )

    def send(writes: Sequence[tuple[str, Any]]) -> None:
        # The checkpoint has the answers already, as those of the tool `exec`.
        config["configurable"]["__pregel_send"]([write for write in writes if write[0] != "__resume__"])

    own: Any = {"configurable": {**config["configurable"], "__pregel_scratchpad": scratchpad, "__pregel_send": send}}
    token = var_child_runnable_config.set(config | own)
    try:
        yield
    except GraphInterrupt as error:
        if next(asked) <= len(answers):
            raise  # It comes from a graph that the tool runs, which counts its interrupts itself.
        [raised] = error.args[0]
        raise Unanswered({"value": raised.value, "response_schema": raised.response_schema}) from None
    finally:
        var_child_runnable_config.reset(token)
