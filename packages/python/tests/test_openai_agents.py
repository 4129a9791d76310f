import asyncio
import json
from typing import Any

import agents
import pytest
from agents import Agent, RunContextWrapper, Runner, RunState, function_tool
from agents.testing import ScriptedModel, assistant_message, function_call
from agents.tool_context import ToolContext

from cellhost import CellhostError
from cellhost.openai_agents import CodeModeTool
from conftest import PIXEL, SHOW_IMAGE, Billing


class Spans(agents.TracingProcessor):
    def __init__(self) -> None:
        self.functions: list[str] = []

    def on_span_end(self, span: Any) -> None:
        if span.span_data.type == "function":
            self.functions.append(span.span_data.name)

    def ignore(self, *_: Any) -> None:
        pass

    on_trace_start = on_trace_end = on_span_start = shutdown = force_flush = ignore  # type: ignore[assignment]


@pytest.fixture(autouse=True)
def spans() -> Spans:
    """It also replaces the processor that would send traces to OpenAI."""
    agents.set_trace_processors([kept := Spans()])
    return kept


@agents.tool_input_guardrail
def no_secrets(data: agents.ToolInputGuardrailData) -> agents.ToolGuardrailFunctionOutput:
    verdict = agents.ToolGuardrailFunctionOutput
    return verdict.raise_exception() if "secret" in data.context.tool_arguments else verdict.allow()


@function_tool(tool_input_guardrails=[no_secrets], failure_error_function=lambda _, error: f"sorry: {error}")
def stock(context: RunContextWrapper[list[Any]], item: str, shelf: int = 1, note: str | None = None) -> int:
    if item == "sofa":
        raise ValueError("no sofas")
    context.context.append(item)
    return 3


@function_tool(needs_approval=True)
async def refund(context: RunContextWrapper[list[Any]], amount: int) -> str:
    context.context.append(amount)
    return "refunded"


def agent(code: CodeModeTool, *sources: str, **options: Any) -> Agent[Any]:
    calls = [[function_call("exec", {"source": source}, call_id=f"call_{hash(source)}")] for source in sources]
    return Agent("shop", tools=[code], model=ScriptedModel([*calls, [assistant_message("done")]]), **options)


def outputs(result: agents.RunResult) -> list[Any]:
    return [item.output for item in result.new_items if isinstance(item, agents.ToolCallOutputItem)]


@pytest.mark.parametrize("tools", [[stock], [stock, refund]])
def test_the_context_hooks_and_traces_see_each_call_and_images_reach_the_model(tools: Any, spans: Spans) -> None:
    hooked, done = list[str](), list[Any]()

    class Hooks(agents.AgentHooks[Any]):
        async def on_tool_end(self, context: Any, agent: Any, tool: Any, result: Any) -> None:
            hooked.append(tool.name)

    first = "store('n', await tools.stock({item: 'cable'})); await tools.stock({item: 'sofa'}).catch(e => e.message)"
    shop = agent(CodeModeTool(tools), first, f"text(load('n')); {SHOW_IMAGE}", hooks=Hooks())
    failure, (text, image) = outputs(Runner.run_sync(shop, "go", context=done))
    assert (failure, text.text, done, hooked) == ("sorry: no sofas", "3", ["cable"], ["stock", "exec", "exec"])
    assert image.image_url.endswith(PIXEL)
    assert spans.functions == ["stock", "stock", "exec", "exec"]


@pytest.mark.parametrize("tools", [[stock], [stock, refund]])
def test_a_guardrails_tripwire_ends_the_run(tools: Any) -> None:
    with pytest.raises(agents.ToolInputGuardrailTripwireTriggered):
        Runner.run_sync(agent(CodeModeTool(tools), "await tools.stock({item: 'secret'}).catch(() => {})"), "go")


class RunnersHooks(agents.RunHooks[Any]):
    def __init__(self) -> None:
        self.started: list[str] = []

    async def on_tool_start(self, context: Any, agent: Any, tool: Any) -> None:
        self.started.append(f"{agent.name}/{tool.name}")


@pytest.mark.parametrize("is_streamed", [False, True])
def test_the_runners_hooks_see_each_call_before_and_after_a_pause(is_streamed: bool, spans: Spans) -> None:
    shop = agent(CodeModeTool([stock, refund]), "await tools.stock({item: 'a'}); await tools.refund({amount: 1})")
    hooks = RunnersHooks()
    # A model in the run's config replaces that of every agent that inherits the config.
    options: Any = {"hooks": hooks, "run_config": agents.RunConfig(model=shop.model), "context": []}

    async def run(request: Any) -> Any:
        if not is_streamed:
            return await Runner.run(shop, request, **options)
        result = Runner.run_streamed(shop, request, **options)
        async for _ in result.stream_events():
            pass
        return result

    async def main() -> Any:
        state = (await run("go")).to_state()
        state.approve(*state.get_interruptions())
        return await run(state)

    result = asyncio.run(main())
    assert (outputs(result), hooks.started) == (["refunded"], ["shop/exec", "shop/stock", "shop/refund"])
    assert spans.functions == ["stock", "exec", "refund", "exec"]


def test_hooks_that_cannot_be_found_are_reported() -> None:
    context = ToolContext[Any]([], tool_name="exec", tool_call_id="1", tool_arguments="")

    async def invoke() -> Any:
        return await CodeModeTool([stock]).on_invoke_tool(context, '{"source": "await tools.stock({item: `a`})"}')

    with pytest.raises(CellhostError, match="pass them as hooks="):
        asyncio.run(invoke())


def test_a_guardrail_on_exec_comes_before_the_script() -> None:
    code, done = CodeModeTool([stock, refund]), list[Any]()
    code.tool_input_guardrails = [no_secrets]
    with pytest.raises(agents.ToolInputGuardrailTripwireTriggered):
        Runner.run_sync(agent(code, "await tools.stock({item: 'a'}) // secret"), "go", context=done)
    assert done == []


def test_each_pause_is_an_interruption_that_outlives_the_process() -> None:
    source = "await tools.stock({item: 'a'}); await tools.refund({amount: 1}); await tools.refund({amount: 2})"
    done = list[Any]()

    async def main() -> agents.RunResult:
        result = await Runner.run(agent(CodeModeTool([stock, refund]), source), "go", context=done)
        for amount in (1, 2):
            shop = agent(CodeModeTool([stock, refund]))
            saved = json.loads(json.dumps(result.to_state().to_json(context_serializer=lambda _: {})))
            state = await RunState.from_json(shop, saved, context_override=RunContextWrapper(done))
            [interruption] = state.get_interruptions()
            assert (interruption.name, interruption.arguments) == ("refund", json.dumps({"amount": amount}))
            state.approve(interruption)
            result = await Runner.run(shop, state)
        return result

    result = asyncio.run(main())
    assert (outputs(result), done, len(result.raw_responses)) == (["refunded"], ["a", 1, 2], 2)


def test_each_waiting_call_is_decided_by_itself_and_the_model_learns_what_was_done() -> None:
    source = """await tools.stock({item: 'a'});
        throw (await Promise.allSettled([1, 2].map(amount => tools.refund({amount}))))[1].reason"""
    shop, done = agent(CodeModeTool([stock, refund]), source), list[Any]()
    state = Runner.run_sync(shop, Runner.run_sync(shop, "go", context=done).to_state()).to_state()
    state.approve(next(each for each in state.get_interruptions() if "1" in str(each.arguments)))
    state = Runner.run_sync(shop, state).to_state()
    assert done == ["a"]
    [undecided] = state.get_interruptions()
    state.reject(undecided, rejection_message="enough")
    [output] = outputs(Runner.run_sync(shop, state))
    assert done == ["a", 1] and "declined: enough" in output and "stock" in output.partition("enough")[2]


def test_always_approve_covers_the_scripts_later_calls_of_that_tool() -> None:
    done = list[Any]()
    shop = agent(CodeModeTool([refund]), "for (const amount of [1, 2, 3]) await tools.refund({amount})")
    state = Runner.run_sync(shop, "go", context=done).to_state()
    state.approve(state.get_interruptions()[0], always_approve=True)
    assert (Runner.run_sync(shop, state).final_output, done) == ("done", [1, 2, 3])


def test_a_rule_on_an_mcp_tool_asks_in_the_same_way(billing: Billing) -> None:
    code = CodeModeTool(mcp_servers=billing.servers, rules=[{"tools": "writes", "then": "ask"}])
    shop = agent(code, "content((await tools.billing__refund({amount: 1})).content)")
    state = Runner.run_sync(shop, "go").to_state()
    [interruption] = state.get_interruptions()
    call = code.pending(interruption)
    assert (call.name, call.input, billing.calls()) == ("billing/refund", {"amount": 1}, [])
    state.approve(interruption)
    assert outputs(Runner.run_sync(shop, state)) == ["refund done"]


def test_an_approval_inside_another_agent_is_an_error_in_the_script() -> None:
    model = ScriptedModel([[function_call("refund", {"amount": 1}, call_id="inner")]])
    helper, done = Agent[Any]("helper", tools=[refund], model=model).as_tool("helper", ""), list[Any]()
    result = Runner.run_sync(agent(CodeModeTool([helper]), "await tools.helper({input: 'go'})"), "go", context=done)
    assert "helper stopped for an approval" in outputs(result)[0] and done == []


@pytest.mark.parametrize("is_streamed", [False, True])
def test_a_store_lasts_across_the_messages_of_a_session(is_streamed: bool) -> None:
    session, code = agents.SQLiteSession("chat"), CodeModeTool()

    async def say(source: str) -> list[Any]:
        if not is_streamed:
            return outputs(await Runner.run(agent(code, source), "go", session=session))
        result: Any = Runner.run_streamed(agent(code, source), "go", session=session)
        async for _ in result.stream_events():
            pass
        return outputs(result)

    asyncio.run(say("store('n', 7)"))
    assert asyncio.run(say("load('n')")) == ["7"]


def test_what_the_sdk_would_raise_is_raised() -> None:
    @function_tool(failure_error_function=None)
    def crash() -> None:
        raise ValueError("postgres://user:secret@db")

    with pytest.raises(agents.UserError, match="postgres"):
        Runner.run_sync(agent(CodeModeTool([crash]), "await tools.crash({}).catch(text)"), "go")
