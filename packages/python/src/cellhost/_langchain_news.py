"""What a script's calls have for the graph besides their results: a `command`, a `question` or a `notice`.

A request that repeats an answer makes no call, and must still give the graph all of that. So from a script's first
pause on, each item is put in the ledger before its call is answered.
"""

import base64
import hashlib
import json
import threading
from typing import Any

from ._connection import Connection
from ._errors import CellhostError
from ._wire import cells

Item = dict[str, Any]
_ADD = "let count = load('count') ?? 0; for (const item of %s) store(`${count++}`, item); store('count', count)"
_READ = "text(Array.from({length: load('count') ?? 0}, (_, number) => load(`${number}`)))"
_ALL_TOKENS = 1 << 32


class News:
    def __init__(self, connection: Connection):
        self._connection = connection
        self._lock = threading.Lock()
        self._items: list[Item] = []
        self._session = ""
        self._serializer: Any = None
        self._first: list[Item] = []

    def share(self, token: str, first: list[Item], serializer: Any) -> None:
        """Call it at each pause. `first` has the items so far, and `serializer` is that of the checkpoints."""
        if not self._session:
            self._session = f"cellhost/news/{hashlib.sha256(token.encode()).hexdigest()}"
            self._first, self._serializer, self._items = first, serializer, []

    def add(self, **item: Any) -> None:
        self._items.append(item)

    def needs_saving(self) -> bool:
        return bool(self._session and self._items)

    def save(self) -> None:
        with self._lock:
            if self.needs_saving():
                packed = [self._serializer.dumps_typed(item) for item in list(self._items)]
                self._run(_ADD % json.dumps([[kind, base64.b64encode(data).decode()] for kind, data in packed]))
                del self._items[: len(packed)]

    def all(self) -> list[Item]:
        if not self._session:
            return list(self._items)
        saved = json.loads(self._run(_READ).content[0].text)
        return [*self._first, *(self._serializer.loads_typed((kind, base64.b64decode(data))) for kind, data in saved)]

    def _run(self, source: str) -> "cells.Outcome":
        request = cells.RunRequest(source=source, session_id=self._session, max_output_tokens=_ALL_TOKENS)
        outcome: cells.Outcome = self._connection.call("CellService.Run", request).outcome
        if outcome.HasField("error"):
            raise CellhostError(f"the script's updates of the graph cannot be kept: {outcome.error.message}")
        return outcome
