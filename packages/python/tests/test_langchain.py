import asyncio
import copy
import dataclasses
import operator
from typing import Annotated, Any

import pytest
from langchain.agents import AgentState, create_agent
from langchain.agents.middleware import (
    AgentMiddleware,
    HumanInTheLoopMiddleware,
    ToolCallLimitMiddleware,
    ToolRetryMiddleware,
)
from langchain.tools import ToolRuntime, tool
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.tools import ToolException
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command, interrupt

from cellhost import CellhostError
from cellhost._langgraph import middleware_of
from cellhost.langchain import code_mode
from conftest import PIXEL, SHOW_IMAGE


class Model(GenericFakeChatModel):
    def bind_tools(self, tools: Any, **_: Any) -> Any:
        [exec_tool] = tools
        assert "stock(input: { item: string }): Promise<number>" in exec_tool.description
        assert list(exec_tool.tool_call_schema.model_fields) == ["source"]
        return self


@tool
def stock(item: str, runtime: ToolRuntime[Any, Any]) -> int:
    """How many there are."""
    if item == "sofa":
        raise ToolException("no sofas")
    if item == "bomb":
        raise ValueError("postgres://user:secret@db")
    runtime.context["done"].append((item, runtime.state["messages"][0].text))
    return 3


stock.handle_tool_error = True


@tool
def refund(amount: int, runtime: ToolRuntime[Any, Any]) -> str:
    """Pays money back."""
    runtime.context["done"].append(amount)
    return "1"


def run(is_async: bool, source: str | None, request: Any, done: list[Any], saver: Any = None, **config: Any) -> Any:
    """Each run has a new agent and a new host, as another process would."""
    calls = [AIMessage("", tool_calls=[{"name": "exec", "args": {"source": source}, "id": "1"}])] if source else []
    tools = [code_mode([stock, refund], interrupt_on=["refund"])]
    agent: Any = create_agent(Model(messages=iter([*calls, AIMessage("done")])), tools, checkpointer=saver)
    options = {"config": config, "context": {"done": done}}
    return asyncio.run(agent.ainvoke(request, **options)) if is_async else agent.invoke(request, **options)


@pytest.mark.parametrize("is_async", [False, True])
def test_the_runtime_and_the_callbacks_see_each_call_and_images_reach_the_model(is_async: bool) -> None:
    started, done = list[str](), list[Any]()

    class Callbacks(BaseCallbackHandler):
        def on_tool_start(self, serialized: dict[str, Any], *_: Any, **__: Any) -> None:
            started.append(serialized["name"])

    source = "text(1 + await tools.stock({item: 'a'}), await tools.stock({item: 'sofa'}).catch(e => e.message));"
    source += SHOW_IMAGE
    text, image = run(is_async, source, {"messages": "go"}, done, callbacks=[Callbacks()])["messages"][-2].content
    assert (text["text"], image["base64"]) == ("4 no sofas", PIXEL)
    assert (done, started) == ([("a", "go")], ["exec", "stock", "stock"])


@pytest.mark.parametrize("is_async", [False, True])
def test_approvals_are_interrupts_that_the_checkpointer_keeps(is_async: bool) -> None:
    source = """await tools.stock({item: 'a'});
        text([await tools.refund({amount: 1}), await tools.refund({amount: 2}).catch(e => e.message)])"""
    saver, done, thread = InMemorySaver(), list[Any](), {"thread_id": "7"}
    state = run(is_async, source, {"messages": "go"}, done, saver, configurable=thread)
    for amount, decision in [(1, {"type": "approve"}), (2, {"type": "reject", "message": "enough"})]:
        assert state["__interrupt__"][0].value["action_requests"] == [{"name": "refund", "args": {"amount": amount}}]
        answer: Any = {"decisions": [decision]}
        if amount == 2:
            # Only a thread's first interrupt cannot be taken for an earlier one.
            with pytest.raises(CellhostError, match="could be meant for an earlier interrupt"):
                run(
                    is_async,
                    None,
                    Command(resume={"decisions": [{"type": "approve"}]}),
                    done,
                    saver,
                    configurable=thread,
                )
            answer = {state["__interrupt__"][0].id: answer}
        state = run(amount == 1, None, Command(resume=answer), done, saver, configurable=thread)
    declined = "the tool was not called, because the approval was declined: enough"
    assert (state["messages"][-2].content, done) == (f'["1","{declined}"]', [("a", "go"), 1])


@pytest.mark.parametrize("is_async", [False, True])
def test_an_approval_sent_again_does_not_answer_the_next_interrupt(is_async: bool) -> None:
    source = "await tools.refund({amount: 1}); await tools.refund({amount: 2})"
    saver, done, thread = InMemorySaver(), list[Any](), {"thread_id": "7"}
    state = run(is_async, source, {"messages": "go"}, done, saver, configurable=thread)
    for expected in ([1], [1, 2]):
        answer: Any = Command(resume={state["__interrupt__"][0].id: {"decisions": [{"type": "approve"}]}})
        for _ in range(2):
            state = run(is_async, None, answer, done, saver, configurable=thread)
            assert done == expected


class State(AgentState[Any]):
    cart: Annotated[list[str], operator.add]
    count: int


class Shop:
    """An agent with middleware, whose model runs one script."""

    def __init__(self, is_async: bool, source: str, *middleware: Any, tools: Any = (), **options: Any):
        calls = [{"name": "exec", "args": {"source": source}, "id": "1"}]
        model = Model(messages=iter([AIMessage("", tool_calls=calls), AIMessage("done")]))
        code = code_mode([stock, refund, *tools], **options)
        saver = InMemorySaver()
        self._agent: Any = create_agent(model, [code], middleware=middleware, checkpointer=saver, state_schema=State)
        self._is_async, self.done = is_async, list[Any]()
        self._send({"messages": "go"})

    def _send(self, request: Any) -> None:
        options = {"config": {"configurable": {"thread_id": "1"}}, "context": {"done": self.done}}
        invoke = self._agent.ainvoke if self._is_async else self._agent.invoke
        self._state = asyncio.run(invoke(request, **options)) if self._is_async else invoke(request, **options)

    @property
    def question(self) -> Any:
        [only] = self._state["__interrupt__"]
        return only

    def answer(self, value: Any) -> None:
        self._send(Command(resume={self.question.id: value}))

    @property
    def output(self) -> Any:
        assert "__interrupt__" not in self._state
        return self._state["messages"][-2].content


class NoLargeRefunds(AgentMiddleware):
    def _refusal(self, request: Any) -> ToolMessage | None:
        is_large = request.tool_call["args"].get("amount", 0) > 50
        return ToolMessage("too much", tool_call_id=request.tool_call["id"], status="error") if is_large else None

    def wrap_tool_call(self, request: Any, handler: Any) -> Any:
        return self._refusal(request) or handler(request)

    async def awrap_tool_call(self, request: Any, handler: Any) -> Any:
        return self._refusal(request) or await handler(request)


@pytest.mark.parametrize("is_async", [False, True])
def test_the_agents_middleware_wraps_each_call_unless_it_is_turned_off(is_async: bool) -> None:
    source = "await tools.refund({amount: 5}); await tools.refund({amount: 99}).catch(e => e.message)"
    shop = Shop(is_async, source, NoLargeRefunds())
    assert (shop.output, shop.done) == ("too much", [5])
    assert Shop(is_async, source, NoLargeRefunds(), use_middleware=False).done == [5, 99]


def decide(amount: int) -> dict[str, Any]:
    decisions: dict[int, dict[str, Any]] = {
        2: {"type": "approve"},
        3: {"type": "edit", "edited_action": {"name": "refund", "args": {"amount": 30}}},
        4: {"type": "reject", "message": "enough"},
        5: {"type": "respond", "message": "by hand"},
    }
    return decisions[amount]


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("mode", ["batched", "per_call"])
def test_the_human_in_the_loop_decides_about_each_call(is_async: bool, mode: Any) -> None:
    review: Any = {
        "allowed_decisions": ["approve", "edit", "reject", "respond"],
        "when": lambda request: request.tool_call["args"]["amount"] > 1,
    }
    human: Any = HumanInTheLoopMiddleware({"refund": review}, interrupt_mode=mode, edit_notice=None)
    source = """await tools.refund({amount: 1});
        (await Promise.all([2, 3, 4, 5].map(amount => tools.refund({amount}).catch(e => e.message)))).join('|')"""
    shop = Shop(is_async, source, human)
    if mode == "batched":
        assert shop.done == [1]
        shop.answer({"decisions": [decide(each["args"]["amount"]) for each in shop.question.value["action_requests"]]})
    else:
        for _ in range(4):
            assert shop.done == [1] and "EditDecision" in str(shop.question.response_schema)
            shop.answer(decide(shop.question.value["args"]["amount"]))
    approved, edited, rejected, responded = shop.output.split("|")
    assert (approved, edited, responded, sorted(shop.done)) == ("1", "1", "by hand", [1, 2, 30])
    assert rejected.startswith("the tool was not called") and rejected.endswith("enough")


def test_a_decision_that_the_review_does_not_allow_runs_nothing() -> None:
    human: Any = HumanInTheLoopMiddleware({"refund": {"allowed_decisions": ["reject"]}})
    shop = Shop(False, "await tools.refund({amount: 1})", human)
    with pytest.raises(ValueError, match="whose types are among"):
        shop.answer({"decisions": [{"type": "approve"}]})
    assert shop.done == []


@pytest.mark.parametrize("is_async", [False, True])
def test_each_interrupt_of_a_tool_gets_its_own_answer(is_async: bool) -> None:
    @tool
    def survey(who: str) -> str:
        """Asks two questions."""
        return f"{interrupt(f'{who} 1')} {interrupt(f'{who} 2')}"

    source = "await tools.refund({amount: 1}); await Promise.all(['a', 'b'].map(who => tools.survey({who})))"
    shop = Shop(is_async, source, tools=[survey])
    for _ in range(4):
        shop.answer(shop.question.value.upper())
    assert (shop.output, shop.done) == ('["A 1 A 2","B 1 B 2"]', [1])


def test_an_interrupt_in_a_tools_own_graph_is_an_error_in_the_script() -> None:
    calls = [{"name": "refund", "args": {"amount": 1}, "id": "2"}]

    class Unchecked(GenericFakeChatModel):
        def bind_tools(self, tools: Any, **_: Any) -> Any:
            return self

    @tool
    def delegate() -> str:
        """Hands the work to another agent."""
        human: Any = HumanInTheLoopMiddleware({"refund": True})
        helper = create_agent(Unchecked(messages=iter([AIMessage("", tool_calls=calls)])), [refund], middleware=[human])
        return str(helper.invoke({"messages": [AIMessage("go")]}))

    shop = Shop(False, "await tools.delegate({})", tools=[delegate])
    assert "delegate runs a graph that interrupts" in shop.output and shop.done == []


def test_middleware_that_cannot_be_applied_is_reported() -> None:
    with pytest.raises(ValueError, match="cannot limit refund in a script"):
        Shop(False, "await tools.refund({amount: 1})", ToolCallLimitMiddleware(tool_name="refund", run_limit=1))
    with pytest.raises(CellhostError, match="cannot find the agent's middleware"):
        middleware_of({"configurable": {}})


@dataclasses.dataclass
class Point:
    x: int


@pytest.mark.parametrize("is_async", [False, True])
def test_a_script_gets_a_tools_value_unless_a_middleware_changes_it(is_async: bool) -> None:
    values = [Point(1), "123", 123, None, [Point(2)], {"a": (1,)}, [], "a secret", {"key": "secret"}]

    def give(index: int) -> Any:
        """Gives a value."""
        return values[index]

    class Redacting(AgentMiddleware):
        def wrap_tool_call(self, request: Any, handler: Any) -> Any:
            message = handler(request)
            if isinstance(message.content, str):
                message.content = message.content.replace("secret", "***")
            return message

        async def awrap_tool_call(self, request: Any, handler: Any) -> Any:
            message = await handler(request)
            return self.wrap_tool_call(request, lambda _: message)

    source = "await Promise.all([...Array(9).keys()].map(index => tools.give({index})))"
    output = Shop(is_async, source, Redacting(), tools=[give]).output
    assert output == '[{"x":1},"123",123,null,[{"x":2}],{"a":[1]},[],"a ***",{"key":"***"}]'


@tool
def add(item: str, runtime: ToolRuntime[Any, Any]) -> Command[Any]:
    """Puts an item in the cart."""
    update = {"cart": [item], "count": runtime.state.get("count", 0) + 1}
    said = ToolMessage(f"after {runtime.state['cart']}", tool_call_id=runtime.tool_call_id)
    return Command(update=update if item == "a" else {**update, "messages": [said]})


@pytest.mark.parametrize("is_async", [False, True])
def test_a_commands_update_reaches_later_calls_and_the_graph_once(is_async: bool) -> None:
    source = "await tools.add({item: 'a'}); await tools.refund({amount: 1}); await tools.add({item: 'b'})"
    shop = Shop(is_async, source, tools=[add], interrupt_on=["refund"])
    shop.answer({"decisions": [{"type": "approve"}]})
    assert (shop.output, shop._state["cart"], shop._state["count"]) == ("after ['a']", ["a", "b"], 2)


@pytest.mark.parametrize("is_async", [False, True])
def test_an_unexpected_exception_is_raised_to_the_program(is_async: bool) -> None:
    with pytest.raises(ValueError, match="postgres"):
        Shop(is_async, "await tools.stock({item: 'bomb'}).catch(text)")


@pytest.mark.parametrize("is_async", [False, True])
def test_a_repeated_answer_gets_the_updates_and_questions_of_the_first(is_async: bool) -> None:
    @tool
    def confirm() -> Any:
        """Asks."""
        return interrupt("sure?")

    source = "await tools.refund({amount: 1}); await tools.add({item: 'b'}); await tools.confirm({})"
    shop = Shop(is_async, source, tools=[add, confirm], interrupt_on=["refund"])
    asked, saver = shop.question, shop._agent.checkpointer
    before = copy.deepcopy((saver.storage, saver.writes, saver.blobs))
    for _ in range(2):
        # The second request begins with the checkpoint as the first found it, as on another worker.
        saver.storage, saver.writes, saver.blobs = copy.deepcopy(before)
        shop._send(Command(resume={asked.id: {"decisions": [{"type": "approve"}]}}))
        assert shop.question.value == "sure?"
    shop.answer("yes")
    assert (shop.output, shop._state["cart"], shop.done) == ("yes", ["b"], [1])


@pytest.mark.parametrize("is_async", [False, True])
def test_a_retry_after_an_exception_repeats_none_of_the_scripts_calls(is_async: bool) -> None:
    retry = ToolRetryMiddleware(on_failure="error", initial_delay=0)
    source = "await tools.stock({item: 'gate'}); await tools.refund({amount: 1}); await tools.stock({item: 'bomb'})"
    shop = Shop(is_async, source, retry, interrupt_on=["stock"])
    with pytest.raises(ValueError, match="postgres"):
        shop.answer({"decisions": [{"type": "approve", "rest_of_script": True}]})
    shop._send(None)
    assert shop.done == [("gate", "go"), 1]
    assert 'tools.refund({"amount":1}): succeeded' in shop.output and "postgres" not in shop.output


@pytest.mark.parametrize("mode", ["batched", "per_call"])
def test_the_notice_of_an_edit_goes_to_the_model_and_the_value_to_the_script(mode: Any) -> None:
    shop = Shop(
        False, "await tools.stock({item: 'a'}) + 1", HumanInTheLoopMiddleware({"stock": True}, interrupt_mode=mode)
    )
    edit = {"type": "edit", "edited_action": {"name": "stock", "args": {"item": "b"}}}
    shop.answer({"decisions": [edit]} if mode == "batched" else edit)
    assert shop.output.startswith("4\nNote: a human reviewer") and '{"item": "b"}' in shop.output


def test_a_refused_answer_without_an_id_does_not_answer_a_later_interrupt() -> None:
    shop = Shop(False, "for (const amount of [1, 2, 3]) await tools.refund({amount})", interrupt_on=["refund"])
    yes = {"decisions": [{"type": "approve"}]}
    shop._send(Command(resume=yes))
    with pytest.raises(CellhostError):
        shop._send(Command(resume=yes))
    shop.answer(yes)
    assert (shop.done, shop.question.value["action_requests"][0]["args"]) == ([1, 2], {"amount": 3})
