"""One worker of a web server, for test_scenarios.py. node/test/worker.mjs is the same for TypeScript.

Usage: worker.py KIND OPTIONS. Each line of input is a request, with the `state` that an earlier reply gave, and either
a `source` for the model to run or the `answers` to what was `waiting`. The model gives every call the id `call_0`.
"""

import asyncio
import json
import sys
import uuid
from typing import Any

import cellhost

KIND, OPTIONS = sys.argv[1], json.loads(sys.argv[2])
FOLDER = OPTIONS.pop("folder")
REST = "for the rest of the script"
Json = dict[str, Any]
request: Json = {}
reply: Json = {}
serving: Any = None


def note(what: str) -> str:
    """Changes something, and needs no approval."""
    with open(f"{FOLDER}/effects", "a") as effects:
        print(what, file=effects)
    return what


async def pay(amount: int) -> str:
    """Pays."""
    if request.get("hangs_up"):
        serving.cancel()
        # A cancellation that reaches this tool does so within a few turns of the loop.
        await asyncio.sleep(0.1)
    return note(f"paid {amount}")


def blob() -> bytes:
    """Gives bytes."""
    return b"\xfb\xff\xfe"


def digits() -> str:
    """Gives text."""
    return "123"


def per_user() -> Any:
    if not OPTIONS.pop("has_users", False):
        return {}
    return {"session": lambda _: request["user"], "user_credentials": lambda _: {"key": f"{request['user']}'s key"}}


def plain() -> Any:
    has_users = bool(per_user())
    code = cellhost.AsyncCodeMode([note, cellhost.tool(pay, ask=True), blob, digits], **OPTIONS)

    async def serve(state: Json) -> None:
        session = request["user"] if has_users else state.get("session", uuid.uuid4().hex)
        options: Any = {"session": session, "credentials": {"key": f"{session}'s key"}}
        options["on_output"] = reply["streamed"].append
        if "source" in request:
            result = await code.run(request["source"], **options)
        else:
            answers = list(zip(state["ids"], request["answers"], strict=True))
            lasting = [key for key, said in answers if REST in said]
            approve = [key for key, said in answers if said.startswith("yes")]
            result = await code.resume(state["token"], approve, rest_of_script=lasting, **options)
        calls = result.paused.calls if result.paused else []
        reply["state"] = {
            "session": session,
            "token": result.paused and result.paused.token,
            "ids": [c.id for c in calls],
        }
        reply.update(waiting=[[call.name, call.input] for call in calls], description=code.description)
        reply.update(text=str(result), failed=bool(result.error))

    return serve


def with_pydantic_ai() -> Any:
    import pydantic_ai as ai
    from pydantic_ai.models.function import DeltaToolCall, FunctionModel

    from cellhost.pydantic_ai import CodeModeToolset

    async def model(messages: Any, info: Any) -> Any:
        [tool] = info.function_tools
        last, reply["description"] = messages[-1].parts[-1], tool.description
        reply["model_saw"] = ai.ModelMessagesTypeAdapter.dump_json(messages).decode()
        if isinstance(last, ai.ToolReturnPart):
            reply["failed"] = last.outcome == "failed"
            yield str(last.content)
        else:
            yield {0: DeltaToolCall("exec", json.dumps({"source": last.content}), tool_call_id="call_0")}

    tools = ai.FunctionToolset[Any]([note, ai.Tool(pay, requires_approval=True), blob, digits])
    agent = ai.Agent(
        FunctionModel(stream_function=model),
        toolsets=[CodeModeToolset(tools, **per_user(), **OPTIONS)],
        output_type=[str, ai.DeferredToolRequests],
    )

    async def listen(_: Any, events: Any) -> None:
        reply["streamed"] += [event.text async for event in events if getattr(event, "name", "") == "script_output"]

    async def serve(state: Json) -> None:
        results = None
        if "answers" in request:
            answers = dict(zip(state["metadata"], request["answers"], strict=True))
            results = ai.DeferredToolResults(
                approvals={key: said.startswith("yes") or ai.ToolDenied(said) for key, said in answers.items()},
                metadata={key: {**state["metadata"][key], "rest_of_script": REST in answers[key]} for key in answers},
            )
        history = ai.ModelMessagesTypeAdapter.validate_python(state.get("messages", []))
        result = await agent.run(
            request.get("source"),
            message_history=history,
            deferred_tool_results=results,
            conversation_id="the same for all",
            event_stream_handler=listen,
        )
        metadata = getattr(result.output, "metadata", {})
        reply["state"] = {"messages": json.loads(result.all_messages_json()), "metadata": metadata}
        reply["waiting"] = [[call["name"], call["input"]] for each in metadata.values() for call in each["calls"]]
        reply["text"] = str(result.output)

    return serve


def with_openai_agents() -> Any:
    import agents
    from agents.testing import assistant_message, function_call

    from cellhost.openai_agents import CodeModeTool

    class Spans(agents.TracingProcessor):
        def on_span_end(self, span: Any) -> None:
            if getattr(span.span_data, "name", "") == "exec":
                reply["failed"] = bool(span.error)

        def ignore(self, *_: Any) -> None:
            pass

        on_trace_start = on_trace_end = on_span_start = shutdown = force_flush = ignore  # type: ignore[assignment]

    class Model(agents.Model):
        async def get_response(self, system_instructions: Any, input: Any, *_: Any, **__: Any) -> Any:
            last, reply["description"] = input[-1], code.description
            # The SDK itself refuses an id that is used twice in a conversation.
            call_id = f"call_{sum('output' in item for item in input)}"
            said = "output" in last and assistant_message(last["output"])
            call = said or function_call("exec", {"source": last["content"]}, call_id=call_id)
            return agents.ModelResponse([call], agents.Usage(), None)

        def stream_response(self, *_: Any, **__: Any) -> Any:
            raise NotImplementedError

    agents.set_trace_processors([Spans()])
    tools = [agents.function_tool(each, needs_approval=each is pay) for each in (note, pay, blob, digits)]
    code = CodeModeTool(tools, on_output=lambda _, item: reply["streamed"].append(item), **per_user(), **OPTIONS)
    agent = agents.Agent[Any]("shop", model=Model(), tools=[code])

    async def serve(state: Json) -> None:
        name, given = state.get("session", uuid.uuid4().hex), request.get("source")
        if given is None:
            given = await agents.RunState.from_json(agent, state["run"])
            for interruption, said in zip(given.get_interruptions(), request["answers"], strict=True):
                if said.startswith("yes"):
                    given.approve(interruption, always_approve=REST in said)
                elif said:
                    given.reject(interruption, always_reject=REST in said)
        result = await agents.Runner.run(agent, given, session=agents.SQLiteSession(name, f"{FOLDER}/sessions.db"))
        reply["state"] = {"session": name, "run": result.interruptions and result.to_state().to_json()}
        reply["waiting"] = [[call.name, call.input] for call in map(code.pending, result.interruptions)]
        reply["text"] = str(result.final_output)

    return serve


def with_langchain() -> Any:
    from langchain.agents import create_agent
    from langchain.agents.middleware import HumanInTheLoopMiddleware
    from langchain_core.language_models import BaseChatModel
    from langchain_core.messages import AIMessage, ToolMessage
    from langchain_core.outputs import ChatGeneration, ChatResult
    from langchain_core.utils.function_calling import convert_to_openai_function
    from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
    from langgraph.types import Command

    from cellhost.langchain import code_mode

    class Model(BaseChatModel):
        @property
        def _llm_type(self) -> str:
            return "mock"

        def bind_tools(self, tools: Any, **_: Any) -> Any:
            reply["description"] = convert_to_openai_function(tools[0])["description"]
            return self

        def _generate(self, messages: Any, *_: Any, **__: Any) -> ChatResult:
            last = messages[-1]
            call = {"name": "exec", "args": {"source": last.text}, "id": "call_0"}
            said = AIMessage(last.text) if isinstance(last, ToolMessage) else AIMessage("", tool_calls=[call])
            return ChatResult(generations=[ChatGeneration(message=said)])

    code = code_mode([note, pay, blob, digits], **per_user(), **OPTIONS)

    async def serve(state: Json) -> None:
        thread = state.get("thread", uuid.uuid4().hex)
        config: Any = {"configurable": {"thread_id": thread}}
        given: Any = {"messages": request.get("source")}
        if "answers" in request:
            decisions = [
                {"type": "approve" if said.startswith("yes") else "reject", "rest_of_script": REST in said}
                for said in request["answers"]
            ]
            given = Command(resume={state["interrupt"]: {"decisions": decisions}})
        async with AsyncSqliteSaver.from_conn_string(f"{FOLDER}/checkpoints.db") as saver:
            human: Any = HumanInTheLoopMiddleware({"pay": True})
            agent: Any = create_agent(Model(), [code], middleware=[human], checkpointer=saver)
            async for mode, chunk in agent.astream(given, config, stream_mode=["custom", "values"]):
                if mode == "custom":
                    reply["streamed"].append(chunk["script_output"])
                else:
                    values = chunk
        reply.update(state={"thread": thread}, waiting=[])
        for interrupt in values.get("__interrupt__", ()):
            reply["state"]["interrupt"] = interrupt.id
            reply["waiting"] = [[each["name"], each["args"]] for each in interrupt.value["action_requests"]]
        if not reply["waiting"]:
            reply.update(text=values["messages"][-1].text, failed=values["messages"][-2].status == "error")

    return serve


async def main() -> None:
    global request, reply, serving
    makers = {
        "python": plain,
        "pydantic-ai": with_pydantic_ai,
        "openai": with_openai_agents,
        "langchain": with_langchain,
    }
    serve = makers[KIND]()
    print("{}", flush=True)
    while line := await asyncio.to_thread(sys.stdin.readline):
        request, reply = json.loads(line), {"streamed": []}
        serving = asyncio.create_task(serve(request.get("state") or {}))
        try:
            await serving
        except (asyncio.CancelledError, Exception) as error:  # noqa: BLE001
            reply["text"] = reply["raised"] = repr(error)
        print(json.dumps(reply), flush=True)


asyncio.run(main())
