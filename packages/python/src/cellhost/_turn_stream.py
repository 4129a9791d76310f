"""A turn's events, each once and in order, over as many connections as it takes."""

import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import grpc
from google.protobuf.message import Message

from ._connection import Connection, typed
from ._errors import ConnectionLost, TurnError, Unavailable
from ._wire import agents

_RECONNECT_SECONDS = 60
_T = TypeVar("_T")


class TurnStream:
    def __init__(self, connection: Connection, request: "agents.RunTurnRequest | agents.WatchTurnRequest"):
        self._connection, self._request = connection, request
        self.closed = threading.Event()
        self._responses: Any = None
        self._has_connected = False
        self.turn_id: str = getattr(request, "turn_id", "")
        self._sequence: int = getattr(request, "after_sequence", 0)

    def __iter__(self) -> "Iterator[agents.RunTurnResponse]":
        while True:
            response = self._persist(self._receive)
            if response.HasField("started"):
                self.turn_id = response.started.turn_id
            # If a host was lost, its last events were not saved, and the result may have the number of one of them.
            if response.HasField("result"):
                yield response
                return
            if not 0 < response.sequence <= self._sequence:
                self._sequence = max(self._sequence, response.sequence)
                yield response

    def _receive(self) -> "agents.RunTurnResponse":
        self._responses = self._responses or self._open()
        if self.closed.is_set():
            self._responses.cancel()
        try:
            response: agents.RunTurnResponse | None = next(self._responses, None)
        except grpc.RpcError as error:
            self._responses, failure = None, typed(error)
            if self.closed.is_set():
                raise TurnError("the turn is no longer followed", "canceled") from None
            raise failure from None
        if response is None:
            self._responses = None
            raise ConnectionLost("the host ended the stream before the turn's result", "UNAVAILABLE")
        self._has_connected = True
        return response

    def _open(self) -> Any:
        if self.turn_id:
            request = agents.WatchTurnRequest(turn_id=self.turn_id, after_sequence=self._sequence)
            return self._connection.call("AgentService.WatchTurn", request)
        return self._connection.call("AgentService.RunTurn", self._request)

    def send(self, name: str, request: Message) -> None:
        """Makes a request that is safe to repeat."""
        self._persist(lambda: self._connection.call(f"AgentService.{name}", request))

    def _persist(self, attempt: Callable[[], _T]) -> _T:
        give_up, pause = None, 0.02
        while True:
            try:
                return attempt()
            except Unavailable:
                give_up = give_up or time.monotonic() + _RECONNECT_SECONDS
                # A host that has never answered is more likely a wrong address, which should fail at once.
                if not self._has_connected or time.monotonic() > give_up or self.closed.wait(pause):
                    raise
                pause = min(2 * pause, 2)

    def close(self) -> None:
        self.closed.set()
        if responses := self._responses:
            responses.cancel()
