"""Follows one `run_script` request: it carries out the script's calls, and passes its output on."""

import asyncio
import inspect
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from ._errors import LimitExceeded
from ._result import Call, Media, call_of, item_of
from ._stream import Stream
from ._tools import Toolbox
from ._wire import cells
from ._workers import Ending, Workers, rejection

DECLINED = "the call was not approved"
OnOutput = Callable[[str | Media], Any] | None
OnCall = Callable[[Call], Any] | None
Credentials = Mapping[str, str | None] | None
"""None stands for a credential that the user lacks."""


def starting(source: str) -> "cells.RunScriptRequest":
    if not isinstance(source, str):
        raise TypeError("the script must be a string")
    # A model's JSON may hold a lone surrogate, which protobuf refuses.
    return cells.RunScriptRequest(source=source.encode(errors="backslashreplace").decode())


def resuming(token: str, answers: Collection["cells.ToolResult"], reason: str = DECLINED) -> "cells.RunScriptRequest":
    """The calls without an answer are declined."""
    continuation = token.strip("\ufeff \t\r\n").encode()
    return cells.RunScriptRequest(continuation=continuation, results=answers, decline_others=reason)


def answer(call_id: str, is_approved: bool, reason: str = "", rest_of_script: bool = False) -> "cells.ToolResult":
    if is_approved:
        return cells.ToolResult(invocation_id=call_id, approve={"rest_of_cell": rest_of_script})
    return cells.ToolResult(invocation_id=call_id, error=reason or DECLINED, decline_rest_of_cell=rest_of_script)


@dataclass(frozen=True)
class Order:
    """What the caller asked for."""

    request: "cells.RunScriptRequest"
    toolbox: Toolbox
    session: str | None = None
    credentials: Credentials = None
    on_output: OnOutput = None
    on_call: OnCall = None
    is_strict: bool = False
    store: Mapping[str, str] | None = None
    """JSON for the keys that the session lacks."""


class Script:
    def __init__(self, order: Order, loop: asyncio.AbstractEventLoop | None = None):
        self.order, self._loop = order, loop
        self.cell_id = ""
        """Empty until the script has begun."""
        self.raised: Exception | None = None
        """The exception of a tool for which a strict script was stopped."""
        self._workers = Workers(loop, order.is_strict)
        self._stream: Stream | None = None
        self._announced: set[str] = set()
        self._failure: BaseException | None = None

    def run(self, stream: Stream) -> "cells.ScriptResult":
        self._stream = stream
        try:
            return self._follow(stream)
        except BaseException:
            stream.close()
            if not self._failure:
                raise
        finally:
            self._stream = None
            self._workers.cancel_all()
        raise self._failure

    def stop(self, failure: BaseException) -> None:
        """Makes `run` raise. Any thread may call it."""
        self._failure = self._failure or failure
        if stream := self._stream:
            stream.close()

    def _follow(self, stream: Stream) -> "cells.ScriptResult":
        if not self._failure:
            stream.send(cells.SessionRequest(run_script=self.order.request))
        while not self._failure:
            response = stream.receive()
            match response.WhichOneof("response"):
                case "tool_call" if not self.raised:
                    self._take_call(response.tool_call)
                case "started":
                    self.cell_id = response.started.cell_id
                case "tool_call_cancelled":
                    self._workers.cancel(response.tool_call_cancelled.invocation_id)
                case "output" if self.order.on_output:
                    self._tell(self.order.on_output, item_of(response.output.content))
                case "refused":
                    message = f"the host refused the answer to this call: {response.refused.message}"
                    stream.send(cells.SessionRequest(tool_result=rejection(response.request_id, message)))
                case "script_result":
                    result = response.script_result
                case "cell_closed":
                    return result
        raise self._failure

    def _take_call(self, call: "cells.ToolCall") -> None:
        if self.order.on_call and call.invocation_id not in self._announced:
            self._announced.add(call.invocation_id)
            self._tell(self.order.on_call, call_of(call))
        if call.needs_approval or call.answered_by_host:
            return
        if tool := self.order.toolbox.find(call.name):
            self._workers.start(tool, call, self._end_call)
        else:
            message = f"the program that resumed the script has no tool {call.name}"
            self._end_call(rejection(call.invocation_id, message, cells.CALL_STATUS_NOT_SENT))

    def _end_call(self, ending: Ending) -> None:
        if isinstance(ending, Exception) and (stream := self._stream):
            self.raised = self.raised or ending
            self._workers.cancel_all()
            stream.send(cells.SessionRequest(terminate={"cell_id": self.cell_id}))
        elif isinstance(ending, BaseException):
            self.stop(ending)
        elif stream := self._stream:
            try:
                stream.send(cells.SessionRequest(request_id=ending.invocation_id, tool_result=ending))
            except LimitExceeded as error:
                self._end_call(rejection(ending.invocation_id, f"the tool ran, but its result is too large: {error}"))

    def _tell(self, callback: Callable[[Any], Any], news: Any) -> None:
        """The stream is not read meanwhile, so a slow callback slows its script, and nothing piles up."""

        async def on_the_loop() -> None:
            if inspect.isawaitable(work := callback(news)):
                await work

        if self._loop:
            asyncio.run_coroutine_threadsafe(on_the_loop(), self._loop).result()
        else:
            callback(news)
