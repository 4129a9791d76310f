"""Puts a paused script's calls to the user, in steps of the run that do not use the model.

When `exec` returns a pause, the next response has one question for each waiting call: a call of `exec` that needs an
approval. The response after the answers has a call that resumes the script. So all state is in the messages, and each
question has an id of its own. The model is shown none of this, but only its own call with the script's last result.
"""

import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakValueDictionary

from pydantic_ai import DeferredToolRequests, DeferredToolResults
from pydantic_ai.capabilities import AbstractCapability, CombinedCapability
from pydantic_ai.messages import ModelMessage, ModelResponse, ToolCallPart, ToolReturnPart
from pydantic_ai.models import ModelRequestContext
from pydantic_ai.tools import RunContext, ToolDefinition
from typing_extensions import NotRequired, TypedDict

from ._adapter import Adapter, new_conversation
from ._errors import CellhostError
from ._pydantic_calls import MARK, mark_of, toolbox_in
from ._script import DECLINED
from ._threads import off_the_loop

APPROVED = "Approved"
REST_OF_SCRIPT = "for the rest of the script"
"""As the end of a denial's message, it also declines the script's later calls to the same tool."""

ADAPTERS: WeakValueDictionary[int, Adapter] = WeakValueDictionary()


class Input(TypedDict):
    """The arguments of `exec`. The model writes only `source`."""

    source: str
    cellhost: NotRequired[str]
    """The id of the conversation."""
    script: NotRequired[str]
    """In a step of the adapter, the id of the model's call that began the script."""
    token: NotRequired[str]
    call: NotRequired[dict[str, Any]]
    rest_of_script: NotRequired[bool]
    """A browser may add it to a question, since pydantic-ai drops the reason of a yes."""
    answers: NotRequired[list[tuple[str, bool, str, bool]]]
    """For each call: its id, whether it is approved, the reason, and whether that holds for the rest of the script."""


def install_steps(ctx: RunContext[Any]) -> None:
    """pydantic-ai gives a toolset no public way to add a capability."""
    root = ctx.root_capability
    if not isinstance(root, CombinedCapability) or not hasattr(root, "_dispatch"):
        raise CellhostError("CodeModeToolset cannot add its capability in this version of pydantic-ai")
    if not any(isinstance(each, _Steps) for each in root._dispatch):
        # It has no state, so runs that share this root can share it.
        root._dispatch = [*root._dispatch, _Steps()]


@dataclass
class _Steps(AbstractCapability[Any]):
    async def wrap_model_request(
        self, ctx: RunContext[Any], *, request_context: ModelRequestContext, handler: Any
    ) -> ModelResponse:
        if calls := list(_next_calls(ctx, request_context.messages)):
            return ModelResponse(calls, model_name="cellhost")
        response: ModelResponse = await handler(request_context)
        earlier = (_input_of(part) for message in reversed(ctx.messages) for part in message.parts)
        conversation = next(filter(None, (each.get(MARK) for each in earlier)), None) or new_conversation()
        for call in response.tool_calls:
            if _is_exec(ctx, call.tool_name) and "source" in (arguments := call.args_as_dict()):
                call.args = {"source": arguments["source"], MARK: conversation}
        return response

    async def prepare_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        parameters = request_context.model_request_parameters
        shown = [await _described(ctx, each) for each in parameters.function_tools if mark_of(each)[1] != "hidden"]
        parameters = replace(parameters, function_tools=shown)
        return replace(request_context, messages=_fold(request_context.messages), model_request_parameters=parameters)

    async def handle_deferred_tool_calls(
        self, ctx: RunContext[Any], *, requests: DeferredToolRequests
    ) -> DeferredToolResults | None:
        for call in requests.approvals:
            if given := _input_of(call):
                itself = {"id": call.tool_call_id, "name": call.tool_name, "input": {"source": given["source"]}}
                shown = {"calls": [given.get("call", itself)], "denial": DECLINED}
                requests.metadata[call.tool_call_id] = {**requests.metadata.get(call.tool_call_id, {}), **shown}
        # If `exec` itself needs an approval, a script that has begun does not need another to go on.
        resumptions = [call.tool_call_id for call in requests.approvals if "answers" in _input_of(call)]
        return DeferredToolResults(approvals=dict.fromkeys(resumptions, True)) if resumptions else None


async def _described(ctx: RunContext[Any], tool: ToolDefinition) -> ToolDefinition:
    adapter, role = mark_of(tool)
    if role != "exec":
        return tool
    description = await off_the_loop(lambda: ADAPTERS[adapter].describe_for(toolbox_in(ctx, adapter), ctx))
    return replace(tool, description=description + (tool.description or ""))


def _is_exec(ctx: RunContext[Any], name: str) -> bool:
    return ctx.tool_manager is not None and mark_of(ctx.tool_manager.get_tool_def(name))[1] == "exec"


def _pause_in(result: ToolReturnPart) -> Any:
    return isinstance(result.content, dict) and result.content.keys() == {"text", MARK} and result.content[MARK]


def _input_of(part: object) -> dict[str, Any]:
    """The arguments of a call of `exec`, whatever name a toolset has given that. Nothing for any other part."""
    arguments = part.args_as_dict() if isinstance(part, ToolCallPart) else {}
    return arguments if MARK in arguments and "source" in arguments else {}


def written_input(ctx: RunContext[Any]) -> dict[str, Any]:
    calls = (part for message in reversed(ctx.messages) for part in message.parts if isinstance(part, ToolCallPart))
    return _input_of(next((call for call in calls if call.tool_call_id == ctx.tool_call_id), None))


def _next_calls(ctx: RunContext[Any], messages: Sequence[ModelMessage]) -> Iterator[ToolCallPart]:
    """What the results of the latest response call for."""
    last = max((index for index, each in enumerate(messages) if isinstance(each, ModelResponse)), default=0)
    parts = [part for message in messages[last:] for part in message.parts]
    inputs = {part.tool_call_id: _input_of(part) for part in parts if isinstance(part, ToolCallPart)}
    resumptions: dict[tuple[str, str], dict[str, Any]] = {}
    # A user who writes in place of an answer is not asked again.
    has_moved_on = ctx.prompt is not None and ctx.run_step == 1
    for result in (part for part in parts if isinstance(part, ToolReturnPart) and _is_exec(ctx, part.tool_name)):
        given, said = dict(inputs.get(result.tool_call_id, {})), str(result.content)
        if call := given.pop("call", None):
            is_approved = result.outcome == "success" and said.startswith(APPROVED)
            resumption = resumptions.setdefault((result.tool_name, given["token"]), {**given, "answers": []})
            resumption["answers"].append([call["id"], is_approved, said, said.endswith(REST_OF_SCRIPT)])
        elif (pause := _pause_in(result)) and not has_moved_on:
            script = given.get("script", result.tool_call_id)
            about = {"source": "", MARK: pause["conversation"], "script": script, "token": pause["token"]}
            yield from (_new_call(result.tool_name, {**about, "call": call}) for call in pause["calls"])
    # A resumed script goes on without its request, and a repeat gets its outcome.
    ended = {part.tool_call_id for part in parts if isinstance(part, ToolReturnPart) and part.outcome != "interrupted"}
    for step in (part for part in parts if isinstance(part, ToolCallPart) and part.tool_call_id not in ended):
        if "answers" in (given := inputs[step.tool_call_id]):
            resumptions[step.tool_name, given["token"]] = given
    yield from (_new_call(name, arguments) for (name, _), arguments in resumptions.items())


def _new_call(name: str, arguments: dict[str, Any]) -> ToolCallPart:
    return ToolCallPart(name, arguments, f"call_{uuid.uuid4().hex}")


def _fold(messages: Sequence[ModelMessage]) -> list[ModelMessage]:
    """The messages without the adapter's steps, and with each script's last result as that of the model's call."""
    results: dict[str, ToolReturnPart] = {}
    steps: dict[str, dict[str, Any]] = {}

    def kept(parts: Sequence[Any]) -> Iterator[Any]:
        for part in parts:
            if (given := _input_of(part)).get("script") in results:
                steps[part.tool_call_id] = given
            elif not isinstance(part, ToolReturnPart):
                yield replace(part, args={"source": given["source"]}) if given else part
            elif not (step := steps.get(part.tool_call_id)):
                results[part.tool_call_id] = copy = replace(part, content=_for_model(part))
                yield copy
            elif "answers" in step:
                first = results[step["script"]]
                first.content, first.outcome = _for_model(part), part.outcome

    folded: list[tuple[Any, list[Any]]] = [(message, list(kept(message.parts))) for message in messages]
    return [replace(message, parts=parts) for message, parts in folded if parts or not message.parts]


def _for_model(result: ToolReturnPart) -> Any:
    content: Any = result.content
    return content["text"] if _pause_in(result) else content
