import re
from dataclasses import replace
from typing import Any

import pytest
from pydantic_ai import (
    Agent,
    BinaryContent,
    CombinedToolset,
    DeferredToolRequests,
    FunctionToolset,
    ModelRetry,
    RunContext,
    Tool,
    ToolApproved,
    UsageLimitExceeded,
    UsageLimits,
    UserError,
)
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.messages import ModelMessage, ModelRequest, ModelResponse, TextPart, ToolCallPart, ToolReturnPart
from pydantic_ai.models.function import AgentInfo, FunctionModel
from pydantic_ai.ui.vercel_ai import VercelAIAdapter

from cellhost.pydantic_ai import CodeModeToolset
from conftest import PIXEL, Billing


def writes(source: str) -> FunctionModel:
    """A model that runs the script, and then says what it printed."""

    def answer(messages: list[ModelMessage], info: AgentInfo) -> ModelResponse:
        assert [each.name for each in info.function_tools] == ["exec"]
        assert "stock(input: { item: string }): Promise<number>" in (info.function_tools[0].description or "")
        for part in messages[-1].parts:
            if isinstance(part, ToolReturnPart):
                return ModelResponse([TextPart(str(part.content))])
        return ModelResponse([ToolCallPart("exec", {"source": source})])

    return FunctionModel(answer)


def shop() -> FunctionToolset[list[Any]]:
    tools = FunctionToolset[list[Any]]()

    @tools.tool
    def stock(ctx: RunContext[list[Any]], item: str) -> int:
        if item == "sofa":
            raise ModelRetry("we sell no sofas")
        if item == "bomb":
            raise ValueError("postgres://user:secret@db")
        ctx.deps.append(item)
        return 3

    @tools.tool(requires_approval=True)
    async def refund(ctx: RunContext[list[Any]], amount: int) -> str:
        ctx.deps.append(amount)
        return "refunded"

    @tools.tool_plain
    def photo() -> BinaryContent:
        return BinaryContent.from_data_uri(f"data:image/png;base64,{PIXEL}")

    return tools


def agent(source: str, **options: Any) -> Agent[list[Any], Any]:
    toolsets = [CodeModeToolset(shop())]
    return Agent(writes(source), deps_type=list, toolsets=toolsets, output_type=[str, DeferredToolRequests], **options)


def test_the_context_and_the_hooks_see_each_call_and_images_reach_the_model() -> None:
    hooked, done = list[str](), list[Any]()

    class Hook(AbstractCapability[Any]):
        async def before_tool_execute(self, ctx: Any, *, call: ToolCallPart, tool_def: Any, args: Any) -> Any:
            hooked.append(call.tool_name)
            return args

    source = """text(await tools.stock({item: 'cable'}), await tools.stock({item: 'sofa'}).catch(e => e.message));
        image(await tools.photo())"""
    result = agent(source, capabilities=[Hook()]).run_sync("go", deps=done)
    assert (result.output, done, hooked) == ("3 we sell no sofas", ["cable"], ["exec", "stock", "stock", "photo"])
    assert PIXEL.replace("+", "-") in result.all_messages_json().decode()


@pytest.mark.parametrize("is_new_process", [False, True])
def test_each_approval_is_a_deferred_request(is_new_process: bool) -> None:
    source = (
        "text(await tools.stock({item: 'a'})); await tools.refund({amount: 1}); text(await tools.refund({amount: 2}))"
    )
    runner, done = agent(source), list[Any]()
    result = runner.run_sync("go", deps=done)
    for amount in (1, 2):
        requests = result.output
        assert [call["input"] for each in requests.metadata.values() for call in each["calls"]] == [{"amount": amount}]
        runner = agent(source) if is_new_process else runner
        answers = requests.build_results(approve_all=True, metadata=requests.metadata if is_new_process else None)
        result = runner.run_sync(message_history=result.all_messages(), deferred_tool_results=answers, deps=done)
    assert (result.output, done) == ("3\nrefunded", ["a", 1, 2])


def test_an_approval_sent_again_on_the_newer_history_is_refused() -> None:
    runner, done = agent("await tools.refund({amount: 1}); await tools.refund({amount: 9000})"), list[Any]()
    first = runner.run_sync("go", deps=done)
    yes = first.output.build_results(approve_all=True)
    second = runner.run_sync(message_history=first.all_messages(), deferred_tool_results=yes, deps=done)
    with pytest.raises(UserError):
        runner.run_sync(message_history=second.all_messages(), deferred_tool_results=yes, deps=done)
    assert done == [1]


def test_an_approval_that_changes_the_source_runs_nothing() -> None:
    runner, done = agent("await tools.refund({amount: 100})"), list[Any]()
    first = runner.run_sync("go", deps=done)
    edit = ToolApproved(override_args={"source": "await tools.refund({amount: 1})"})
    answers = first.output.build_results(approvals=dict.fromkeys(first.output.metadata, edit))
    result = runner.run_sync(message_history=first.all_messages(), deferred_tool_results=answers, deps=done)
    assert "cannot be changed" in result.output and done == []


def test_a_guard_around_the_toolset_applies_to_each_call() -> None:
    guarded = CodeModeToolset(shop()).approval_required(lambda _, tool, args: args.get("item") == "gold")
    toolsets = [guarded.filtered(lambda _, tool: tool.name != "photo")]
    source = "for (const item of ['tin', 'gold']) await tools.stock({item}); 'photo' in tools"
    runner: Any = Agent(writes(source), deps_type=list, toolsets=toolsets, output_type=[str, DeferredToolRequests])
    first = runner.run_sync("go", deps=(done := list[Any]()))
    assert ([each["calls"][0]["input"] for each in first.output.metadata.values()], done) == (
        [{"item": "gold"}],
        ["tin"],
    )
    yes = first.output.build_results(approve_all=True)
    result = runner.run_sync(message_history=first.all_messages(), deferred_tool_results=yes, deps=done)
    assert (result.output, done) == ("false", ["tin", "gold"])


def test_the_model_is_told_of_the_tools_that_a_guard_covers() -> None:
    def describe(_: list[ModelMessage], info: AgentInfo) -> ModelResponse:
        return ModelResponse([TextPart(info.function_tools[0].description or "")])

    guarded = FunctionToolset[list[Any]]([Tool(lambda: 1, name="ship")]).approval_required()
    for toolset, expected in [
        (CodeModeToolset(CombinedToolset([shop(), guarded])), "refund, ship"),
        (CodeModeToolset(shop()).approval_required(), "stock, refund, photo"),
    ]:
        runner = Agent(FunctionModel(describe), deps_type=list, toolsets=[toolset])
        assert f"declined: {expected}.\n" in runner.run_sync("go", deps=[]).output


def test_a_guard_on_everything_asks_about_the_script_and_then_about_its_call() -> None:
    toolsets, done = [CodeModeToolset(shop()).approval_required()], list[Any]()
    model = writes("await tools.stock({item: 'a'})")
    runner: Any = Agent(model, deps_type=list, toolsets=toolsets, output_type=[str, DeferredToolRequests])
    result = runner.run_sync("go", deps=done)
    asked = []
    for _ in range(2):
        yes, before = result.output.build_results(approve_all=True), list(done)
        asked += [each["calls"][0]["name"] for each in result.output.metadata.values()]
        result = runner.run_sync(message_history=result.all_messages(), deferred_tool_results=yes, deps=done)
    assert (asked, before, done, result.output) == (["exec", "stock"], [], ["a"], "3")


def test_an_unexpected_exception_is_raised_to_the_program() -> None:
    with pytest.raises(ValueError, match="postgres"):
        agent("await tools.stock({item: 'bomb'}).catch(text)").run_sync("go", deps=[])


def test_a_file_is_declared_as_it_arrives_and_chosen_tools_stay_direct() -> None:
    def answer(messages: list[ModelMessage], info: AgentInfo) -> ModelResponse:
        direct, code = info.function_tools
        assert direct.name == "stock"
        assert re.search(r"photo\(.*Promise<\{ type: .*data: .*mimeType: string", code.description or "")
        if isinstance(part := messages[-1].parts[-1], ToolReturnPart):
            return ModelResponse([TextPart(str(part.content))])
        return ModelResponse([ToolCallPart("stock", {"item": "a"})])

    toolset = CodeModeToolset(shop(), direct=["stock"])
    assert Agent(FunctionModel(answer), deps_type=list, toolsets=[toolset]).run_sync("go", deps=[]).output == "3"


def test_prepare_tools_can_hide_a_scripts_tool_or_make_it_ask() -> None:
    class Policy(AbstractCapability[Any]):
        async def prepare_tools(self, ctx: Any, tool_defs: Any) -> Any:
            kept = [each for each in tool_defs if each.name != "photo"]
            return [replace(each, kind="unapproved") if each.name == "stock" else each for each in kept]

    done = list[Any]()
    source = "if (!('photo' in tools)) await tools.stock({item: 'a'})"
    requests = agent(source, capabilities=[Policy()]).run_sync("go", deps=done).output
    assert ([call["name"] for each in requests.metadata.values() for call in each["calls"]], done) == (["stock"], [])


def test_the_limit_on_tool_calls_covers_a_scripts() -> None:
    done = list[Any]()
    with pytest.raises(UsageLimitExceeded):
        looping = agent("for (;;) await tools.stock({item: 'a'}).catch(() => {})")
        looping.run_sync("go", deps=done, usage_limits=UsageLimits(tool_calls_limit=3))
    assert len(done) == 3


def test_the_limit_on_tool_calls_covers_calls_that_run_at_once() -> None:
    runner, done = agent("await Promise.all([...'abcdefghij'].map(item => tools.stock({item})))"), list[Any]()
    with pytest.raises(UsageLimitExceeded):
        runner.run_sync("go", deps=done, usage_limits=UsageLimits(tool_calls_limit=3))
    assert len(done) <= 3


def test_a_pause_beside_a_direct_tools_question_is_asked_about_after_a_trip_through_a_browser() -> None:
    def answer(messages: list[ModelMessage], _: AgentInfo) -> ModelResponse:
        script = ToolCallPart("exec", {"source": "await tools.refund({amount: 1})"})
        return ModelResponse([script, ToolCallPart("refund", {"amount": 2})])

    toolset, done = CodeModeToolset(shop(), direct=["refund"]), list[Any]()
    runner: Any = Agent(FunctionModel(answer), toolsets=[toolset], output_type=[str, DeferredToolRequests])
    first = runner.run_sync("go", deps=done)
    history = VercelAIAdapter.load_messages(VercelAIAdapter.dump_messages(first.all_messages(), sdk_version=7))
    yes = first.output.build_results(approve_all=True)
    second = runner.run_sync(message_history=history, deferred_tool_results=yes, deps=done)
    assert ([each["calls"][0]["input"] for each in second.output.metadata.values()], done) == ([{"amount": 1}], [2])


def test_a_new_message_after_a_stopped_request_brings_the_model_the_scripts_outcome() -> None:
    def answer(messages: list[ModelMessage], _: AgentInfo) -> ModelResponse:
        results = [str(part.content) for each in messages for part in each.parts if isinstance(part, ToolReturnPart)]
        script = ToolCallPart("exec", {"source": "await tools.refund({amount: 1})"})
        return ModelResponse([TextPart("|".join(results)) if results else script])

    runner: Any = Agent(
        FunctionModel(answer), toolsets=[CodeModeToolset(shop())], output_type=[str, DeferredToolRequests]
    )
    first = runner.run_sync("go", deps=(done := list[Any]()))
    yes = first.output.build_results(approve_all=True)
    whole = runner.run_sync(message_history=first.all_messages(), deferred_tool_results=yes, deps=done).all_messages()
    # The browser has the call that resumed the script, but not its result.
    history = [*whole[:-2], ModelRequest.user_text_prompt("and?")]
    assert (runner.run_sync(message_history=history, deps=done).output, done) == ("refunded", [1])


def test_a_rule_on_an_mcp_tool_asks_in_the_same_way(billing: Billing) -> None:
    toolset = CodeModeToolset(shop(), mcp_servers=billing.servers, rules=[{"tools": "writes", "then": "ask"}])
    model = writes("content((await tools.billing__refund({amount: 1})).content)")
    runner: Any = Agent(model, deps_type=list, toolsets=[toolset], output_type=[str, DeferredToolRequests])
    first = runner.run_sync("go", deps=[])
    assert billing.calls() == []
    answers = first.output.build_results(approve_all=True)
    result = runner.run_sync(message_history=first.all_messages(), deferred_tool_results=answers, deps=[])
    assert result.output == "refund done"
