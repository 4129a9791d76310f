"""One script from its start to its end or pause: its calls, its approvals and its output."""

import threading
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from typing import Any

from ._connection import refusal
from ._errors import NOT_CALLED, HostError, LimitExceeded, ScriptError
from ._output import Output
from ._result import Call, Media, Paused, Result, call_of
from ._session import Session
from ._token import Token
from ._tools import ApprovalNeeded, Toolbox
from ._wire import cells
from ._workers import Ending, Job, Workers, rejection

# How long a script that has a call to approve gets to make further ones, if a timer keeps it from being PENDING.
_SETTLE_MS = 25
_MOST_KEPT_INPUT = 16 << 20

Mail = Result | BaseException | Callable[[], Any]
"""For the code that waits for a run: how it ended, or a callback to run there."""


@dataclass(frozen=True)
class Resumption:
    token: Token
    approve: Collection[str]
    reason: str


@dataclass(frozen=True)
class Order:
    """What the caller asked for."""

    script: str | Resumption
    toolbox: Toolbox
    may_pause: bool
    max_output_tokens: int
    on_output: Callable[[str | Media], Any] | None = None
    on_call: Callable[[Call], Any] | None = None


class Cell:
    """The session's thread, the tools' threads and the caller all drive it, each under the lock."""

    def __init__(
        self,
        session: Session,
        order: Order,
        workers: Workers,
        post: Callable[[Mail], Any],
        keep_store: Callable[[dict[str, str]], None],
    ):
        self._session, self._order, self._workers = session, order, workers
        self._post, self._keep_store = post, keep_store
        self._lock = threading.RLock()
        self._deadline = time.monotonic() + session.opened.limits.wall_time_ms / 1000
        self._output = Output(order.max_output_tokens)
        self._calls: dict[str, cells.ToolCall] = {}
        self._input_bytes = 0
        self._running: dict[str, Job] = {}
        self._held: dict[str, cells.ToolCall] = {}
        self._approved: set[str] = set()
        # Calls that came while the cell was being suspended. None at any other time.
        self._deferred: list[cells.ToolCall] | None = None
        self._is_observed = True
        # The observation is the one that ends in a suspension, and no tool has started since it began.
        self._is_settling = False
        self._is_stopping = False
        self._ending: Result | BaseException | None = None
        self._execution = ""
        self.cell_id = ""

    def start(self) -> None:
        script, observation = self._order.script, self._observation()
        with self._lock:
            self._execution = observation["execution_id"] = self._session.join(self)
            try:
                if isinstance(script, str):
                    self._send(execute={"source": script, "suspendable": self._order.may_pause, **observation})
                else:
                    self._output.text, self._output.media = script.token.text, list(script.token.media)
                    self._send(resume={"continuation": script.token.continuation, **observation})
            except BaseException:
                self._session.leave(self._execution)
                raise

    def cancel(self) -> None:
        """Stops the script and its tools. The caller no longer waits for a result."""
        with self._lock:
            self._post = lambda _: None
            self._stop()

    def fail(self, error: BaseException) -> None:
        with self._lock:
            self._ending = self._ending or error
            self._finish()

    def handle(self, response: "cells.SessionResponse") -> None:
        with self._lock:
            match response.WhichOneof("response"):
                case "started":
                    self.cell_id = response.started.cell_id
                    if self._is_stopping:
                        self._terminate()
                case "tool_call":
                    self._take_call(response.tool_call)
                case "tool_call_cancelled":
                    self._drop_call(response.tool_call_cancelled.invocation_id)
                case "outcome":
                    self._take_outcome(response.outcome)
                case "suspended":
                    self._take_output(response.suspended.outcome)
                    self._pause(response.suspended.continuation)
                case "store_exported":
                    self._keep_store(dict(response.store_exported.store))
                    self._finish()
                case "refused":
                    self._take_refusal(response.request_id.partition("/")[2], refusal(response.refused))

    def _send(self, about: str = "", **request: Any) -> None:
        self._session.send(cells.SessionRequest(request_id=f"{self._execution}/{about}", **request))

    def _take_refusal(self, about: str, error: HostError) -> None:
        if about == "suspend":
            deferred, self._deferred = self._deferred or [], None
            while self._held:
                self._decline(self._held.popitem()[0], f"the script could not pause for an approval: {error}")
            for call in deferred:
                self._take_call(call)
            self._observe()
        elif about in self._calls:
            self._reject(about, f"the host refused the answer to this call: {error}")
        elif about != "rejection":
            self.fail(error)

    def _take_call(self, call: "cells.ToolCall") -> None:
        if self._is_stopping:
            return
        if self._deferred is not None:
            return self._deferred.append(call)
        self._record(call)
        script, invocation = self._order.script, call.invocation_id
        is_new = invocation not in self._approved
        if call.repeated and is_new and isinstance(script, Resumption) and invocation in script.token.asked:
            if invocation not in script.approve:
                self._decline(invocation, script.reason if call.needs_approval else f"{NOT_CALLED}: {script.reason}")
            elif call.needs_approval:
                self._approved.add(invocation)
                self._send(invocation, tool_result={"invocation_id": invocation, "approve": {}})
            elif not call.answered_by_host:
                self._start_tool(call, approved=True)
        elif call.needs_approval:
            self._held[invocation] = call
            self._nudge()
        elif not call.answered_by_host:
            self._start_tool(call, call.approved)

    def _record(self, call: "cells.ToolCall") -> None:
        if call.invocation_id not in self._calls:
            self._input_bytes += len(call.input_json)
            if self._input_bytes > _MOST_KEPT_INPUT:
                call = cells.ToolCall(invocation_id=call.invocation_id, namespace=call.namespace, name=call.name)
            self._calls[call.invocation_id] = call
            if self._order.on_call:
                self._post(partial(self._order.on_call, call_of(call)))

    def _start_tool(self, call: "cells.ToolCall", approved: bool) -> None:
        tool = self._order.toolbox.by_name.get(call.name)
        if tool is None:
            return self._decline(call.invocation_id, f"the program that resumed the script has no tool {call.name}")
        self._is_settling = False
        try:
            job = self._workers.start(tool, call, approved, partial(self._end_tool, call))
        except RuntimeError as error:  # The loop is closed, or no thread can be started.
            return self._abort(error)
        self._running[call.invocation_id] = job

    def _end_tool(self, call: "cells.ToolCall", ending: Ending) -> None:
        invocation = call.invocation_id
        with self._lock:
            if self._running.pop(invocation, None) is None:
                return
            if isinstance(ending, ApprovalNeeded):
                self._held[invocation] = call
                if not call.approved:
                    self._send(invocation, tool_result={"invocation_id": invocation, "ask": {}})
            elif isinstance(ending, BaseException):
                self._abort(ending)
            else:
                try:
                    self._send(invocation, tool_result=ending)
                except LimitExceeded as error:
                    self._reject(invocation, f"the tool ran, but its result is too large: {error}")
            self._nudge()

    def _reject(self, invocation: str, message: str) -> None:
        self._send("rejection", tool_result=rejection(invocation, message))

    def _decline(self, invocation: str, message: str) -> None:
        self._send("rejection", tool_result=rejection(invocation, message, was_sent=False))

    def _drop_call(self, invocation: str) -> None:
        self._held.pop(invocation, None)
        if job := self._running.pop(invocation, None):
            job.cancel()
        self._nudge()

    def _waits_for_approval_alone(self) -> bool:
        return bool(self._held) and not self._running

    def _nudge(self) -> None:
        """Ends the present observation if the next one should lead to a suspension."""
        if self._waits_for_approval_alone() and self._is_observed and not self._is_settling:
            self._send(yield_now={"cell_id": self.cell_id})

    def _observation(self) -> dict[str, Any]:
        milliseconds = max(0, int((self._deadline - time.monotonic()) * 1000) + 1)
        when = cells.YIELD_WHEN_OUTPUT if self._order.on_output else cells.YIELD_WHEN_UNSPECIFIED
        if self._is_settling:
            milliseconds, when = _SETTLE_MS, cells.YIELD_WHEN_PENDING
        return {"yield_time_ms": milliseconds, "yield_when": when, "max_output_tokens": self._order.max_output_tokens}

    def _observe(self) -> None:
        with self._lock:
            if not self._is_stopping:
                self._is_observed, self._is_settling = True, self._waits_for_approval_alone()
                self._send(wait={"cell_id": self.cell_id, **self._observation()})

    def _take_output(self, outcome: "cells.Outcome") -> None:
        for content in outcome.content:
            item = self._output.add(content)
            if self._order.on_output:
                self._post(partial(self._order.on_output, item))

    def _take_outcome(self, outcome: "cells.Outcome") -> None:
        self._is_observed = False
        self._take_output(outcome)
        if outcome.state == cells.CELL_STATE_SUSPENDED:
            # The token had been resumed before, and its script has paused again since.
            waiting = [call for call in outcome.pending_calls if call.needs_approval or call.approved]
            self._held = {call.invocation_id: call for call in waiting}
            self._pause(outcome.continuation)
        elif outcome.state not in (cells.CELL_STATE_YIELDED, cells.CELL_STATE_PENDING):
            self._end(outcome)
        elif self._is_stopping:
            pass
        elif self._is_settling and self._waits_for_approval_alone():
            self._deferred = []
            self._send("suspend", suspend={"cell_id": self.cell_id, "max_output_tokens": self._order.max_output_tokens})
        elif time.monotonic() >= self._deadline:
            self._stop()
        elif self._order.on_output:
            # The next output is asked for only when the callback has had this one, so none piles up here.
            self._post(self._observe)
        else:
            self._observe()

    def _pause(self, continuation: bytes) -> None:
        token = Token(continuation, list(self._held), self._output.text, self._output.media)
        paused = Paused(token.encode(), [call_of(call) for call in self._held.values()])
        self._ending = self._ending or self._result(paused=paused)
        self._finish()

    def _end(self, outcome: "cells.Outcome") -> None:
        error = None
        if outcome.state == cells.CELL_STATE_FAILED:
            kinds = {number: name for name, number in cells.CellErrorKind.items()}
            kind = kinds.get(outcome.error.kind, "unknown").removeprefix("CELL_ERROR_KIND_").lower()
            error = ScriptError(outcome.error.message, kind)
        elif outcome.state != cells.CELL_STATE_COMPLETED:
            # The host does not time a session's cells, so the limit is applied here.
            limit = self._session.opened.limits.wall_time_ms
            error = ScriptError(f"the script exceeded its wall time limit of {limit} ms", "wall_time_limit")
        self._ending = self._ending or self._result(error)
        script = self._order.script
        # The copy outlives the session. Most scripts store nothing, and are spared the round trip.
        if not isinstance(script, str) or "store" in script:
            self._send(export_store={})
        else:
            self._finish()

    def _result(self, error: ScriptError | None = None, paused: Paused | None = None) -> Result:
        images = [each for each in self._output.media if each.kind == "image"]
        audio = [each for each in self._output.media if each.kind == "audio"]
        return Result(self._output.text or "", error, images, audio, list(map(call_of, self._calls.values())), paused)

    def _abort(self, error: BaseException) -> None:
        self._ending = self._ending or error
        self._stop()

    def _stop(self) -> None:
        if not self._is_stopping:
            self._is_stopping = True
            self._cancel_tools()
            if self.cell_id:
                self._terminate()

    def _terminate(self) -> None:
        self._send(terminate={"cell_id": self.cell_id, "max_output_tokens": self._order.max_output_tokens})

    def _cancel_tools(self) -> None:
        self._held.clear()
        while self._running:
            self._running.popitem()[1].cancel()

    def _finish(self) -> None:
        self._is_stopping = True
        self._cancel_tools()
        self._session.leave(self._execution)
        if self._ending is not None:
            self._post(self._ending)
