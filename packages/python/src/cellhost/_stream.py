"""One `Session` stream. It runs one script at a time, so to close it is to stop that script."""

import logging
import queue
import weakref

import grpc

from ._connection import Connection, refusal, typed
from ._errors import ConnectionLost, LimitExceeded
from ._wire import cells

_log = logging.getLogger("cellhost")


class Stream:
    def __init__(self, connection: Connection, request: "cells.OpenRequest"):
        self._requests: queue.SimpleQueue[cells.SessionRequest | None] = queue.SimpleQueue()
        self._requests.put(cells.SessionRequest(open=request))
        self._responses = connection.call("CellService.Session", iter(self._requests.get, None))
        # grpcio has a thread that waits for requests.
        self._end_requests = weakref.finalize(self, self._requests.put, None)
        self._opened = self.receive().opened
        for field, asked in request.limits.ListFields():
            if (granted := getattr(self._opened.limits, field.name)) < asked:
                _log.warning("the host lowered the limit %s from %d to %d", field.name, asked, granted)
        for name in self._opened.unavailable_mcp_servers:
            _log.warning("the MCP server %s cannot be reached, so its tools are missing", name)

    def is_open(self) -> bool:
        return not self._responses.done()

    def send(self, request: "cells.SessionRequest") -> None:
        # The host would end the whole stream over it.
        if (size := request.ByteSize()) > (limit := self._opened.message_bytes):
            message = f"the message has {size} bytes, and the host's limit is {limit}"
            raise LimitExceeded(message, "OUT_OF_RANGE", "LIMIT_EXCEEDED", {"limit": "message_bytes"})
        self._requests.put(request)

    def receive(self) -> "cells.SessionResponse":
        """Raises the refusal of a request that has no id."""
        try:
            response: cells.SessionResponse = next(self._responses)
        except grpc.RpcError as error:
            raise typed(error) from None
        except StopIteration:
            raise ConnectionLost("the host ended the session", "UNAVAILABLE") from None
        if response.HasField("refused") and not response.request_id:
            raise refusal(response.refused)
        return response

    def close(self) -> None:
        self._responses.cancel()
        self._end_requests()
