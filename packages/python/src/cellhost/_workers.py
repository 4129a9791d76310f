"""Carries out tool calls: sync handlers on threads, and async ones on an event loop."""

import asyncio
import contextlib
import contextvars
import json
import logging
import threading
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeAlias

from . import _threads
from ._errors import Declined, ToolError
from ._tools import CURRENT, Abort, ApprovalNeeded, Invocation, Tool, current_call
from ._wire import cells

_log = logging.getLogger("cellhost")
_MOST_ERROR_CHARACTERS = 16_000
_encode_scalar = json.JSONEncoder(ensure_ascii=False).encode

Ending: TypeAlias = "cells.ToolResult | BaseException"
"""A call's answer, ApprovalNeeded, or what should end the run."""


class Workers:
    """Tools see the context variables of the code that made this, and async ones run on its loop if it has one."""

    def __init__(self, loop: asyncio.AbstractEventLoop | None = None):
        self._loop, self._context = loop, contextvars.copy_context()

    def start(self, tool: Tool, call: "cells.ToolCall", approved: bool, then: Callable[[Ending], None]) -> "Job":
        """`then` is called once the call has ended, and never from within this method."""
        job = Job(tool, call, approved, self._loop, then)
        job.start(self._context.copy())
        return job


class Job:
    """One call in progress."""

    def __init__(
        self,
        tool: Tool,
        call: "cells.ToolCall",
        approved: bool,
        loop: asyncio.AbstractEventLoop | None,
        then: Callable[[Ending], None],
    ):
        self._tool, self._loop, self._then = tool, loop, then
        self._id, self._is_approved, self._is_cancelled = call.invocation_id, approved, False
        self._lock = threading.Lock()
        self._invocation: Invocation | None = None
        # A call without input is a call with no arguments.
        self._input_json = call.input_json or "{}"
        self._task: asyncio.Task[None] | None = None

    def start(self, context: contextvars.Context) -> None:
        if self._tool.is_async:
            self._on_the_loop(self._begin, context)
        else:
            _threads.start(partial(context.run, self._begin))

    def invocation(self) -> Invocation:
        with self._lock:
            self._invocation = self._invocation or Invocation(self._id, self._tool.name, self._is_approved)
            return self._invocation

    def cancel(self) -> None:
        self._is_cancelled = True
        self.invocation().cancelled.set()
        if self._loop:
            with contextlib.suppress(RuntimeError):  # The loop has closed, and its tasks with it.
                self._loop.call_soon_threadsafe(self._cancel_task)

    def _on_the_loop(self, work: Callable[[], None], context: contextvars.Context | None = None) -> None:
        self._loop = self._loop or _threads.shared_loop()
        self._loop.call_soon_threadsafe(work, context=context)

    def _begin(self) -> None:
        if self._is_cancelled:
            return
        CURRENT.set(self.invocation)
        try:
            output = self._call()
            if self._tool.is_async:
                return self._follow(output)
            # A plain function may still return a coroutine, as a lambda or a decorator does.
            if hasattr(type(output), "__await__"):
                return self._on_the_loop(partial(self._follow, output))
            ending: Ending = _success(self._id, output)
        except BaseException as error:
            ending = _ending_of(error)
        self._then(ending)

    def _call(self) -> Any:
        tool = self._tool
        value = tool.parse(self._input_json)
        if not self._is_approved and (tool.ask(value) if callable(tool.ask) else tool.ask):
            raise ApprovalNeeded
        return tool.handler(value)

    def _follow(self, output: Awaitable[Any]) -> None:
        self._task = asyncio.create_task(self._finish(output))
        if self._is_cancelled:
            self._cancel_task()

    def _cancel_task(self) -> None:
        if self._task:
            # The task gets its first step before this, so that Python does not warn of a coroutine that never ran.
            self._task.get_loop().call_soon(self._task.cancel)

    async def _finish(self, output: Awaitable[Any]) -> None:
        try:
            ending: Ending = _success(self._id, await output)
        except GeneratorExit:
            raise
        except BaseException as error:
            # Even SystemExit is caught. It would stop the loop, with the run still waiting for this call.
            ending = _ending_of(error)
        self._then(ending)


def _ending_of(error: BaseException) -> Ending:
    if isinstance(error, asyncio.CancelledError):
        return rejection(current_call().invocation_id, "the tool was cancelled")
    if isinstance(error, Abort):
        return error.__cause__ or error
    return _failure(error) if isinstance(error, Exception) and not isinstance(error, ApprovalNeeded) else error


def encode(value: Any, is_lenient: bool = False) -> str:
    """A lenient encoding has the text of an object that JSON cannot hold."""
    if value is None or type(value) in (str, int, bool):
        return _encode_scalar(value)
    # It is slow to import, and many tools do without it.
    from pydantic_core import to_json

    return to_json(
        value, by_alias=True, bytes_mode="base64", inf_nan_mode="null", serialize_unknown=is_lenient
    ).decode()


def _success(invocation_id: str, output: Any) -> "cells.ToolResult":
    try:
        return cells.ToolResult(invocation_id=invocation_id, output_json=encode(output))
    except ValueError as error:
        raise ToolError(f"the tool ran, but its result is not JSON: {error}") from error


def _failure(error: Exception) -> "cells.ToolResult":
    invocation = current_call()
    _log.debug("the tool %s failed", invocation.name, exc_info=error)
    try:
        message = str(error)
    except Exception:
        message = "(its message cannot be read)"
    if not isinstance(error, ToolError):
        return rejection(invocation.invocation_id, f"{type(error).__name__}: {message}")
    result = rejection(invocation.invocation_id, message, was_sent=not isinstance(error, Declined))
    try:
        result.error_json = encode(error.properties, is_lenient=True)
    except ValueError as problem:
        _log.warning("the properties of a ToolError from %s were left out: %s", invocation.name, problem)
    return result


def rejection(invocation_id: str, message: str, was_sent: bool = True) -> "cells.ToolResult":
    # A file's name, for one, may hold a lone surrogate, which protobuf refuses.
    text = message[:_MOST_ERROR_CHARACTERS].encode(errors="replace").decode()
    delivery = cells.CALL_STATUS_FAILED if was_sent else cells.CALL_STATUS_NOT_SENT
    return cells.ToolResult(invocation_id=invocation_id, error=text, delivery=delivery)
