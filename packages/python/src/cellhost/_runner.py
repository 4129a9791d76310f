"""Runs scripts that share a store, on a session that it opens again when it must."""

import asyncio
import contextlib
import inspect
import json
import logging
import queue
import threading
from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import Any

from ._cell import Cell, Mail, Order, Resumption
from ._connection import Connection
from ._errors import ConnectionLost, InvalidRequest
from ._options import Options
from ._result import Call, Media, Result
from ._session import Session
from ._token import Token
from ._tools import Toolbox
from ._wire import cells
from ._workers import Workers, encode

_log = logging.getLogger("cellhost")
DECLINED = "the call was not approved"

OnOutput = Callable[[str | Media], Any] | None
OnCall = Callable[[Call], Any] | None


def describe(connection: Connection, toolbox: Toolbox, options: Options) -> tuple[str, dict[str, Any]]:
    """The description and the input schema of the tool that runs a script."""
    request = cells.DescribeToolsRequest(
        tools=toolbox.definitions,
        mcp_servers=connection.mcp_servers,
        max_tokens=options.get("max_description_tokens"),
        credentials=options.get("credentials"),
    )
    response: cells.DescribeToolsResponse = connection.call("CellService.DescribeTools", request)
    return response.description, json.loads(response.input_schema_json)


def resumption(token: str, approve: Collection[str], reason: str = DECLINED) -> Resumption:
    decoded = Token.decode(token)
    if unknown := set(approve) - set(decoded.asked):
        message = f"approve takes a list of the ids in paused.calls, and {unknown.pop()!r} is not one"
        raise InvalidRequest(message, "INVALID_ARGUMENT", "UNKNOWN_ID")
    return Resumption(decoded, set(approve), reason)


class Runner:
    def __init__(self, connection: Connection, options: Options):
        self._connection, self._options = connection, options
        self._limits = cells.Limits(**options.get("limits", {}))
        self._lock = threading.Lock()
        self._session: Session | None = None
        self._definitions: list[cells.Tool] = []
        self.store = {key: encode(value) for key, value in options.get("store", {}).items()}
        """JSON by key, as of the last script that may have changed it."""

    def order(
        self, script: str | Resumption, toolbox: Toolbox, on_output: OnOutput = None, on_call: OnCall = None
    ) -> Order:
        self._connection.check_process()
        if isinstance(script, str):
            # A model's JSON may hold a lone surrogate, which protobuf refuses.
            script = script.encode(errors="backslashreplace").decode()
        elif not isinstance(script, Resumption):
            raise TypeError("the script must be a string")
        may_pause = toolbox.may_ask or bool(self._connection.mcp_servers)
        return Order(script, toolbox, may_pause, self._options.get("max_output_tokens", 10_000), on_output, on_call)

    def run(self, order: Order) -> Result:
        for may_retry in (True, False):
            inbox: queue.SimpleQueue[Mail] = queue.SimpleQueue()
            with self._attempt(self.open(order.toolbox), order, Workers(), inbox.put, may_retry) as cell:
                cell.start()
                while callable(mail := inbox.get()):
                    mail()
                return _unwrap(mail)
        raise AssertionError("the second try returns or raises")

    async def run_async(self, order: Order) -> Result:
        loop = asyncio.get_running_loop()
        for may_retry in (True, False):
            inbox: asyncio.Queue[Mail] = asyncio.Queue()
            session = self._usable_session(order.toolbox) or await asyncio.to_thread(self.open, order.toolbox)
            with self._attempt(session, order, Workers(loop), partial(_post, loop, inbox), may_retry) as cell:
                cell.start()
                while callable(mail := await inbox.get()):
                    if inspect.isawaitable(work := mail()):
                        await work
                return _unwrap(mail)
        raise AssertionError("the second try returns or raises")

    @contextlib.contextmanager
    def _attempt(
        self, session: Session, order: Order, workers: Workers, post: Callable[[Mail], Any], may_retry: bool
    ) -> Iterator[Cell]:
        """Stops the cell after the block. The block ends without an error if the script should be tried again."""
        cell = Cell(session, order, workers, post, self._keep_store)
        try:
            yield cell
        except ConnectionLost:
            # A session may have broken just before the run. Only an MCP call could have gone unnoticed.
            if not may_retry or cell.cell_id or self._connection.mcp_servers:
                raise
        finally:
            cell.cancel()

    def _keep_store(self, store: dict[str, str]) -> None:
        self.store = store

    def _usable_session(self, toolbox: Toolbox) -> Session | None:
        session = self._session
        return session if session and session.is_usable and self._definitions == toolbox.definitions else None

    def open(self, toolbox: Toolbox) -> Session:
        with self._lock:
            if session := self._usable_session(toolbox):
                return session
            self.rest()
            request = cells.OpenRequest(
                tools=toolbox.definitions,
                limits=self._limits,
                store=self.store,
                fail_stalled_cells=True,
                mcp_servers=self._connection.mcp_servers,
                can_approve=True,
                credentials=self._options.get("credentials"),
            )
            try:
                session = Session(self._connection, request)
            except ConnectionLost:
                self._connection.await_restart()
                session = Session(self._connection, request)
            self._definitions, self._session = toolbox.definitions, session
        for field, asked in self._limits.ListFields():
            if (granted := getattr(session.opened.limits, field.name)) < asked:
                _log.warning("the host lowered the limit %s from %d to %d", field.name, asked, granted)
        for name in session.opened.unavailable_mcp_servers:
            _log.warning("the MCP server %s cannot be reached, so its tools are missing", name)
        return session

    def rest(self) -> None:
        """Gives the session up once its scripts have ended. The next script opens another, with the same store."""
        session, self._session = self._session, None
        if session:
            session.retire()


def _post(loop: asyncio.AbstractEventLoop, inbox: "asyncio.Queue[Mail]", mail: Mail) -> None:
    with contextlib.suppress(RuntimeError):  # The loop has closed, so nobody is waiting.
        loop.call_soon_threadsafe(inbox.put_nowait, mail)


def _unwrap(ending: Result | BaseException) -> Result:
    if isinstance(ending, BaseException):
        raise ending
    return ending
