"""Answers what a turn asks: it runs the caller's tools, and puts approvals to the caller's function."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

from ._errors import CellhostError, HostError, LimitExceeded
from ._json import parse_leniently
from ._result import call_of
from ._threads import on_own_thread
from ._tools import Tool, Toolbox
from ._turn_stream import TurnStream
from ._turn_types import Approval, Decision
from ._wire import agents, cells
from ._workers import Ending, Workers, rejection

_log = logging.getLogger("cellhost")


class Answers:
    def __init__(
        self, stream: TurnStream, toolbox: Toolbox, workers: Workers, on_approval: Callable[[Approval], Any] | None
    ):
        self._stream, self._toolbox, self.workers, self._on_approval = stream, toolbox, workers, on_approval

    def take_call(self, call: "cells.ToolCall") -> None:
        tool = self._toolbox.find(call.name)
        # A call of a tool that is not here is left to whoever else follows the turn.
        if tool and not call.closed and not call.answered_by_host:
            self._start(tool, call, partial(self._end_call, call))

    def take_approval(self, approval: Approval) -> None:
        if self._on_approval:
            self._ask(self._on_approval, approval, partial(self.resolve, approval.id))

    def resolve(self, approval_id: str, decision: Decision) -> None:
        request = agents.ResolveApprovalRequest(
            turn_id=self._stream.turn_id,
            approval_id=approval_id,
            approve=decision in (True, "always"),
            rest_of_conversation=decision == "always",
        )
        self._stream.send("ResolveApproval", request)

    def _start(self, tool: Tool, call: "cells.ToolCall", then: Callable[["cells.ToolResult"], None]) -> None:
        def deliver(ending: Ending) -> None:
            try:
                then(rejection(call.invocation_id, repr(ending)) if isinstance(ending, BaseException) else ending)
            except CellhostError as error:
                _log.log(
                    logging.DEBUG if self._stream.closed.is_set() else logging.WARNING, "an answer was lost: %s", error
                )

        def end(ending: Ending) -> None:
            # This may be the event loop's thread, which must not wait for the host.
            on_own_thread(partial(deliver, ending))

        if not self._stream.closed.is_set():
            self.workers.start(tool, call, end)

    def _ask(self, on_approval: Callable[[Approval], Any], approval: Approval, then: Callable[[Any], None]) -> None:
        def decide(result: "cells.ToolResult") -> None:
            if result.error:
                _log.warning("on_approval failed, so the request is declined: %s", result.error)
            then(result.output_json in ("true", '"always"') and parse_leniently(result.output_json))

        asker = Tool("on_approval", on_approval, parse=lambda _: approval)
        self._start(asker, cells.ToolCall(invocation_id=approval.id), decide)

    def _end_call(self, call: "cells.ToolCall", result: "cells.ToolResult") -> None:
        def carry_on(decision: Decision) -> None:
            call.approved = bool(decision)
            if decision:
                self.take_call(call)
            else:
                self._complete(rejection(call.invocation_id, "the call was not approved"))

        if not result.HasField("ask"):
            self._complete(result)
        elif self._on_approval:
            approval = Approval(call.invocation_id, "tool_call", call.name, call_of(call).input)
            self._ask(self._on_approval, approval, carry_on)
        else:
            self._complete(rejection(call.invocation_id, "the call needs an approval, and there is nobody to ask"))

    def _complete(self, result: "cells.ToolResult") -> None:
        request = agents.CompleteToolCallRequest(turn_id=self._stream.turn_id, result=result)
        try:
            self._stream.send("CompleteToolCall", request)
        except HostError as error:
            if result.HasField("error"):
                raise
            problem = "is too large" if isinstance(error, LimitExceeded) else "could not be delivered"
            self._complete(rejection(result.invocation_id, f"the tool ran, but its result {problem}: {error}"))
