"""Answers what a turn asks: it runs the caller's tools, and puts approvals to the caller's function."""

import logging
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

from google.protobuf.message import Message

from . import _threads
from ._errors import CellhostError, HostError, LimitExceeded
from ._result import call_of
from ._tools import ApprovalNeeded, Tool, Toolbox
from ._turn_stream import TurnStream
from ._turn_types import Approval
from ._wire import agents, cells
from ._workers import Ending, Job, Workers, rejection

_log = logging.getLogger("cellhost")


class Answers:
    def __init__(
        self, stream: TurnStream, toolbox: Toolbox, workers: Workers, on_approval: Callable[[Approval], Any] | None
    ):
        self._stream, self._toolbox, self._workers, self._on_approval = stream, toolbox, workers, on_approval
        self._lock = threading.Lock()
        self._jobs: dict[str, Job] = {}
        self._is_closed = False

    def take_call(self, call: "cells.ToolCall", approved: bool = False) -> None:
        tool = self._toolbox.by_name.get(call.name)
        # A call of a tool that is not here is left to whoever else follows the turn.
        if tool and not call.closed and not call.answered_by_host:
            self._start(tool, call, approved, partial(self._end_call, call))

    def take_approval(self, approval: Approval) -> None:
        def resolve(decision: str) -> None:
            request = agents.ResolveApprovalRequest(
                turn_id=self._stream.turn_id,
                approval_id=approval.id,
                approve=decision != "no",
                rest_of_conversation=decision == "always",
            )
            self._send("ResolveApproval", request)

        if self._on_approval:
            self._ask(self._on_approval, approval, resolve)

    def cancel(self, key: str) -> None:
        with self._lock:
            job = self._jobs.pop(key, None)
        if job:
            job.cancel()

    def close(self) -> None:
        with self._lock:
            self._is_closed, keys = True, list(self._jobs)
        for key in keys:
            self.cancel(key)

    def _start(self, tool: Tool, call: "cells.ToolCall", approved: bool, then: Callable[[Ending], None]) -> None:
        def end(ending: Ending) -> None:
            with self._lock:
                is_wanted = self._jobs.pop(call.invocation_id, None) is not None
            if is_wanted:
                # This may be the event loop's thread, which must not wait for the host.
                _threads.start(partial(then, ending))

        with self._lock:
            if not self._is_closed:
                self._jobs[call.invocation_id] = self._workers.start(tool, call, approved, end)

    def _ask(self, on_approval: Callable[[Approval], Any], approval: Approval, then: Callable[[str], None]) -> None:
        def decide(ending: Ending) -> None:
            result = _result_of(ending, approval.id)
            if result.error:
                _log.warning("on_approval failed, so the request is declined: %s", result.error)
            then({"true": "yes", '"always"': "always"}.get(result.output_json, "no"))

        asker = Tool("on_approval", on_approval, parse=lambda _: approval)
        self._start(asker, cells.ToolCall(invocation_id=approval.id), False, decide)

    def _end_call(self, call: "cells.ToolCall", ending: Ending) -> None:
        def carry_on(decision: str) -> None:
            if decision == "no":
                self._complete(rejection(call.invocation_id, "the call was not approved"))
            else:
                self.take_call(call, approved=True)

        if not isinstance(ending, ApprovalNeeded):
            self._complete(_result_of(ending, call.invocation_id))
        elif self._on_approval:
            approval = Approval(call.invocation_id, "tool_call", call.name, call_of(call).input)
            self._ask(self._on_approval, approval, carry_on)
        else:
            self._complete(rejection(call.invocation_id, "the call needs an approval, and there is nobody to ask"))

    def _complete(self, result: "cells.ToolResult") -> None:
        error = self._send(
            "CompleteToolCall", agents.CompleteToolCallRequest(turn_id=self._stream.turn_id, result=result)
        )
        if isinstance(error, HostError) and not result.HasField("error"):
            problem = "is too large" if isinstance(error, LimitExceeded) else "could not be delivered"
            self._complete(rejection(result.invocation_id, f"the tool ran, but its result {problem}: {error}"))

    def _send(self, name: str, request: Message) -> CellhostError | None:
        try:
            self._stream.send(name, request)
        except CellhostError as error:
            _log.log(logging.DEBUG if self._is_closed else logging.WARNING, "%s failed: %s", name, error)
            return error
        return None


def _result_of(ending: Ending, key: str) -> "cells.ToolResult":
    return rejection(key, repr(ending)) if isinstance(ending, BaseException) else ending
