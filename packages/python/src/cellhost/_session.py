"""One `Session` stream, and the thread that hands its responses to the cells."""

import itertools
import logging
import queue
import threading
from typing import Protocol

import grpc

from ._connection import Connection, refusal, typed
from ._errors import ConnectionLost, HostError, LimitExceeded
from ._wire import cells

_log = logging.getLogger("cellhost")


class Listener(Protocol):
    def handle(self, response: "cells.SessionResponse") -> None: ...

    def fail(self, error: BaseException) -> None: ...


class Session:
    """A request's id is its cell's execution id, and after a slash whatever the cell wants to remember."""

    def __init__(self, connection: Connection, request: "cells.OpenRequest"):
        self._requests: queue.SimpleQueue[cells.SessionRequest | None] = queue.SimpleQueue()
        self._requests.put(cells.SessionRequest(open=request))
        self._responses = connection.call("CellService.Session", iter(self._requests.get, None))
        self._lock = threading.Lock()
        self._listeners: dict[str, Listener] = {}
        self._ids = itertools.count(1)
        self._ending: HostError | None = None
        self._is_retired = False
        try:
            first: cells.SessionResponse = next(self._responses)
            if first.HasField("refused"):
                raise refusal(first.refused)
        except BaseException as error:
            self.close()
            if isinstance(error, grpc.RpcError):
                raise typed(error) from None
            raise
        self.opened = first.opened
        threading.Thread(target=self._read, name="cellhost-session", daemon=True).start()

    @property
    def is_usable(self) -> bool:
        return not (self._ending or self._is_retired)

    def join(self, listener: Listener) -> str:
        """Returns a new execution id, whose responses go to the listener."""
        with self._lock:
            if self._ending:
                raise self._ending
            execution = str(next(self._ids))
            self._listeners[execution] = listener
            return execution

    def leave(self, execution: str) -> None:
        with self._lock:
            self._listeners.pop(execution, None)
        if self._is_retired:
            self.retire()

    def retire(self) -> None:
        """Closes the session once its cells have ended."""
        with self._lock:
            self._is_retired = True
            if not self._listeners:
                self.close()

    def send(self, request: "cells.SessionRequest") -> None:
        # The host would end the whole stream over it.
        if (size := request.ByteSize()) > (limit := self.opened.message_bytes):
            message = f"the message has {size} bytes, and the host's limit is {limit}"
            raise LimitExceeded(message, "OUT_OF_RANGE", "LIMIT_EXCEEDED", {"limit": "message_bytes"})
        self._requests.put(request)

    def close(self) -> None:
        self._responses.cancel()
        self._requests.put(None)

    def _read(self) -> None:
        ending: HostError = ConnectionLost("the host ended the session", "UNAVAILABLE")
        try:
            for response in self._responses:
                self._route(response)
        except grpc.RpcError as error:
            ending = typed(error)
        finally:
            self.close()
            with self._lock:
                self._ending, listeners = ending, list(self._listeners.values())
            for listener in listeners:
                listener.fail(ending)

    def _route(self, response: "cells.SessionResponse") -> None:
        kind = response.WhichOneof("response")
        execution = response.request_id.partition("/")[0]
        if kind in ("tool_call", "tool_call_cancelled"):
            execution = getattr(response, kind).execution_id
        if kind == "refused" and response.refused.reason == "SHUTTING_DOWN":
            self._is_retired = True
        if listener := self._listeners.get(execution):
            listener.handle(response)
        elif kind == "refused" and not execution:
            _log.warning("the host refused a request: %s", response.refused.message)
