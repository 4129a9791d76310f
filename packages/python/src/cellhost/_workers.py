"""Carries out tool calls: sync handlers on threads, and async ones on an event loop."""

import asyncio
import contextlib
import contextvars
import logging
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeAlias

from ._errors import Declined, ToolError
from ._json import encode
from ._threads import pool
from ._tools import CURRENT, ApprovalNeeded, Invocation, Tool
from ._wire import cells

_log = logging.getLogger("cellhost")
_MOST_ERROR_CHARACTERS = 16_000

Ending: TypeAlias = "cells.ToolResult | BaseException"
"""A call's answer, or what should end the run."""


class Workers:
    """Tools see the context variables of the code that made this, and async ones run on its loop if it has one.

    With `is_strict`, only a ToolError is shown to the script, and any other exception ends the run.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop | None = None, is_strict: bool = False):
        self._loop, self._is_strict = loop, is_strict
        self._context = contextvars.copy_context()
        self._running: dict[str, Invocation] = {}
        self._tasks: dict[str, asyncio.Task[None]] = {}

    def start(self, tool: Tool, call: "cells.ToolCall", then: Callable[[Ending], None]) -> None:
        """`then` is called when the call has ended, unless it was cancelled."""
        invocation = self._running[call.invocation_id] = Invocation(call.invocation_id, tool.name, call.approved)
        # A call without input is a call with no arguments.
        work = partial(_call, tool, call.input_json or "{}", invocation)
        if tool.is_async:
            self._context.copy().run(self._on_the_loop, work, invocation, then)
        else:
            pool.start(partial(self._context.copy().run, self._on_a_thread, work, invocation, then))

    def cancel(self, invocation_id: str) -> None:
        if invocation := self._running.pop(invocation_id, None):
            invocation.cancelled.set()
        if task := self._tasks.pop(invocation_id, None):
            with contextlib.suppress(RuntimeError):  # The loop has closed, and its tasks with it.
                task.get_loop().call_soon_threadsafe(task.cancel)

    def cancel_all(self) -> None:
        for invocation_id in list(self._running):
            self.cancel(invocation_id)

    def _on_a_thread(self, work: Callable[[], Any], invocation: Invocation, then: Callable[[Ending], None]) -> None:
        try:
            output = work()
            # A plain function may still return a coroutine, as a lambda or a decorator does.
            if hasattr(type(output), "__await__"):
                return self._on_the_loop(lambda: output, invocation, then)
            ending: Ending = _success(invocation, output, self._is_strict)
        except BaseException as error:
            ending = self._ending_of(invocation, error)
        self._end(invocation, ending, then)

    def _on_the_loop(
        self, work: Callable[[], Awaitable[Any]], invocation: Invocation, then: Callable[[Ending], None]
    ) -> None:
        async def finish() -> None:
            try:
                ending: Ending = _success(invocation, await work(), self._is_strict)
            except BaseException as error:
                # Even SystemExit is caught. It would stop the loop, with the run still waiting for this call.
                ending = self._ending_of(invocation, error)
            self._end(invocation, ending, then)

        def begin() -> None:
            self._tasks[invocation.invocation_id] = asyncio.create_task(finish())
            if invocation.invocation_id not in self._running:
                self.cancel(invocation.invocation_id)

        # `run_coroutine_threadsafe` would cost more than a quick tool does, for a future that nobody reads.
        (self._loop or pool.loop()).call_soon_threadsafe(begin)

    def _end(self, invocation: Invocation, ending: Ending, then: Callable[[Ending], None]) -> None:
        self._tasks.pop(invocation.invocation_id, None)
        if self._running.pop(invocation.invocation_id, None):
            then(ending)

    def _ending_of(self, invocation: Invocation, error: BaseException) -> Ending:
        key = invocation.invocation_id
        if isinstance(error, ApprovalNeeded):
            return cells.ToolResult(invocation_id=key, ask={})
        if isinstance(error, asyncio.CancelledError):
            return rejection(key, "the tool was cancelled", cells.CALL_STATUS_UNKNOWN)
        if not isinstance(error, ToolError if self._is_strict else Exception):
            return error
        _log.debug("the tool %s failed", invocation.name, exc_info=error)
        try:
            message = str(error)
        except Exception:
            message = "(its message cannot be read)"
        if not isinstance(error, ToolError):
            return rejection(key, f"{type(error).__name__}: {message}")
        result = rejection(key, message, cells.CALL_STATUS_NOT_SENT if isinstance(error, Declined) else None)
        try:
            result.error_json = encode(error.properties, is_lenient=True)
        except (RecursionError, ValueError) as problem:
            _log.warning("the properties of a ToolError from %s were left out: %s", invocation.name, problem)
        return result


def _call(tool: Tool, input_json: str, invocation: Invocation) -> Any:
    if invocation.cancelled.is_set():
        raise asyncio.CancelledError
    CURRENT.set(invocation)
    value = tool.parse(input_json)
    if not invocation.approved and (tool.ask(value) if callable(tool.ask) else tool.ask):
        raise ApprovalNeeded
    return tool.handler(value)


def _success(invocation: Invocation, output: Any, is_lenient: bool) -> "cells.ToolResult":
    """A framework shows the model the text of an object that JSON cannot hold, so its adapter is lenient too."""
    try:
        return cells.ToolResult(invocation_id=invocation.invocation_id, output_json=encode(output, is_lenient))
    except (RecursionError, ValueError) as error:
        raise ToolError(f"the tool ran, but its result is not JSON: {error}") from error


def rejection(invocation_id: str, message: str, delivery: Any = None) -> "cells.ToolResult":
    # A file's name, for one, may hold a lone surrogate, which protobuf refuses.
    text = message[:_MOST_ERROR_CHARACTERS].encode(errors="replace").decode()
    return cells.ToolResult(invocation_id=invocation_id, error=text, delivery=delivery)
