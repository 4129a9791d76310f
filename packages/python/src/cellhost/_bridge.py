"""What the adapters share: one host for many conversations, and a paused script as JSON."""

import dataclasses
import threading
from collections import OrderedDict
from typing import Any, TypedDict

from ._cell import Order
from ._connection import Connection
from ._options import Options, check_names
from ._result import Result
from ._runner import DECLINED, Runner, describe, resumption
from ._tools import Toolbox

_MOST_CONVERSATIONS = 1024
_MOST_SESSIONS = 32


class Pause(TypedDict):
    """A paused script as JSON, for the framework to carry."""

    token: str
    calls: list[dict[str, Any]]
    store: dict[str, str]


class Bridge:
    def __init__(self, options: Options):
        check_names(options, Options)
        self._options, self._connection = options, Connection(options)
        self._lock = threading.Lock()
        self._runners: OrderedDict[str, Runner] = OrderedDict()
        self._described: tuple[object, tuple[str, dict[str, Any]]] | None = None

    def describe(self, toolbox: Toolbox) -> tuple[str, dict[str, Any]]:
        described = self._described
        if not described or described[0] != toolbox.definitions:
            described = self._described = toolbox.definitions, describe(self._connection, toolbox, self._options)
        return described[1]

    def start(self, conversation: str, toolbox: Toolbox, source: str) -> tuple[Runner, Order]:
        runner = self._runner(conversation, None)
        return runner, runner.order(source, toolbox)

    def resume(
        self, conversation: str, toolbox: Toolbox, pause: Pause, approve: list[str] | None = None, reason: str = ""
    ) -> tuple[Runner, Order]:
        """Approves every call, unless `approve` lists some."""
        ids = [call["id"] for call in pause["calls"]] if approve is None else approve
        runner = self._runner(conversation, pause["store"])
        return runner, runner.order(resumption(pause["token"], ids, reason or DECLINED), toolbox)

    def _runner(self, conversation: str, store: dict[str, str] | None) -> Runner:
        with self._lock:
            runner = self._runners.pop(conversation, None)
            if runner is None:
                runner = Runner(self._connection, self._options)
                runner.store = runner.store if store is None else store
            self._runners[conversation] = runner
            if len(self._runners) > _MOST_CONVERSATIONS:
                self._runners.popitem(last=False)
            for older in list(self._runners.values())[:-_MOST_SESSIONS]:
                older.rest()
            return runner

    def close(self) -> None:
        self._connection.close()


def pause_of(result: Result, runner: Runner) -> Pause | None:
    if not result.paused:
        return None
    calls = [dataclasses.asdict(call) for call in result.paused.calls]
    return {"token": result.paused.token, "calls": calls, "store": runner.store}
