"""Gives each script a stream, and keeps the store of those that have no session."""

import asyncio
import contextlib
import threading
from typing import Any

from ._connection import Connection
from ._errors import ConnectionLost, Unavailable
from ._idle_streams import Idle, IdleStreams
from ._json import encode
from ._options import Options
from ._result import Result, result_of
from ._script import Credentials, Order, Script
from ._stream import Stream
from ._threads import off_the_loop
from ._tools import Toolbox
from ._wire import cells


class Runner:
    def __init__(self, options: Options):
        self.connection, self._options = Connection(options), options
        self._limits = cells.Limits(**options.get("limits", {}))
        self._first_store = {key: encode(value) for key, value in options.get("store", {}).items()}
        self.store = dict(self._first_store)
        """JSON by key."""
        self._store_version = 0
        self._lock = threading.Lock()
        self._idle = IdleStreams()
        self._described: tuple[Any, cells.DescribeToolsResponse] | None = None

    def describe(self, toolbox: Toolbox, credentials: Credentials = None) -> "cells.DescribeToolsResponse":
        known = self._credentials_with(credentials)
        key, described = (toolbox.definitions, toolbox.asking, known), self._described
        if not described or described[0] != key:
            request = cells.DescribeToolsRequest(
                tools=toolbox.definitions,
                asking_tools=toolbox.asking,
                mcp_servers=self.connection.mcp_servers,
                max_tokens=self._options.get("max_description_tokens"),
                credentials=known,
                credentials_come_later=True,
                modules=dict.fromkeys(self._options.get("modules", {}), ""),
            )
            described = self._described = key, self.connection.call("CellService.DescribeTools", request)
        return described[1]

    def _credentials_with(self, own: Credentials) -> dict[str, str]:
        given = {**self._options.get("credentials", {}), **(own or {})}
        return {name: value for name, value in given.items() if value is not None}

    def run(self, order: Order) -> Result:
        return self._run(Script(order))

    async def run_async(self, order: Order, must_finish: bool = False) -> Result:
        """With `must_finish`, a cancellation takes effect only when the script has ended or paused."""
        script = Script(order, asyncio.get_running_loop())
        running = off_the_loop(lambda: self._run(script))
        try:
            return await (asyncio.shield(running) if must_finish else running)
        except asyncio.CancelledError as cancellation:
            while not running.done():
                with contextlib.suppress(asyncio.CancelledError):
                    await asyncio.wait([running])
            script.stop(cancellation)
            raise

    def _run(self, script: Script) -> Result:
        self.connection.check_process()
        order, request = script.order, script.order.request
        request.stream_output, request.return_stored = bool(order.on_output), True
        if "max_output_tokens" in self._options:
            request.max_output_tokens = self._options["max_output_tokens"]
        with self._lock:
            version, failures = self._store_version, self._idle.failures
            idle = self._idle.take(self._key(order))
        stream = idle.stream if idle else self._open(order)
        try:
            result = script.run(stream)
        except Unavailable as error:
            # A stream may break while it is idle. A script could then have run unnoticed, but not called our tools.
            is_shared = order.session and self._options.get("server")
            may_have_acted = isinstance(error, ConnectionLost) and (is_shared or self.connection.mcp_servers)
            if not idle or script.cell_id or (may_have_acted and not request.continuation):
                raise
            stream = self._open(order)
            result = script.run(stream)
        has_finished_calls = (
            result.outcome.HasField("error") if result.calls else bool(idle and idle.has_finished_calls)
        )
        with self._lock:
            is_up_to_date = order.session or version == self._store_version
            self.store.update(result.stored)
            self._store_version += bool(result.stored)
            if is_up_to_date:
                self._idle.put(Idle(self._key(order), stream, has_finished_calls and not order.session), failures)
        return result_of(result, script.raised)

    def _key(self, order: Order) -> Any:
        return order.session or self._store_version, dict(order.credentials or {}), order.toolbox.definitions

    def _open(self, order: Order) -> Stream:
        if order.session == "":
            raise ValueError("a session's name must not be empty")
        with self._lock:
            store = {**self._first_store, **(order.store or {})} if order.session else dict(self.store)
        request = cells.OpenRequest(
            tools=order.toolbox.definitions,
            limits=self._limits,
            store=store,
            modules=self._options.get("modules"),
            session_id=order.session,
            mcp_servers=self.connection.mcp_servers,
            can_approve=True,
            credentials=self._credentials_with(order.credentials),
        )
        try:
            return Stream(self.connection, request)
        except ConnectionLost:
            self.connection.await_restart()
            return Stream(self.connection, request)
