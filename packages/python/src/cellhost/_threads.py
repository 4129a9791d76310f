"""The threads and the event loop on which tools run. All clients share them."""

import asyncio
import atexit
import logging
import os
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

_log = logging.getLogger("cellhost")
_T = TypeVar("_T")
_MOST_THREADS = 512


class _Pool:
    """A ThreadPoolExecutor spends longer on a call than a quick tool does, and hangs in a forked child."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._work: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        # It is negative while work waits for a thread.
        self._idle = 0
        self._loop: asyncio.AbstractEventLoop | None = None

    def start(self, work: Callable[[], object]) -> None:
        with self._lock:
            if self._idle <= 0 and len(self._threads) < _MOST_THREADS:
                thread = threading.Thread(target=self._serve, name="cellhost-tool", daemon=True)
                thread.start()
                self._threads.append(thread)
            else:
                self._idle -= 1
        self._work.put(work)

    def _serve(self) -> None:
        while work := self._work.get():
            try:
                work()
            except BaseException:
                _log.exception("an answer to the host may have been lost")
            # An idle thread must not keep a client, and so its host, alive.
            del work
            with self._lock:
                self._idle += 1

    def loop(self) -> asyncio.AbstractEventLoop:
        with self._lock:
            if self._loop is None:
                self._loop = asyncio.new_event_loop()
                threading.Thread(target=self._loop.run_forever, name="cellhost-loop", daemon=True).start()
            return self._loop

    def finish(self) -> None:
        """Lets the tools that are running end, so that the program's end does not leave one half done."""
        threads = list(self._threads)
        for _ in threads:
            self._work.put(None)
        for thread in threads:
            thread.join()


_pool = _Pool()


def _replace_pool() -> None:
    global _pool
    _pool = _Pool()


atexit.register(lambda: _pool.finish())
if hasattr(os, "register_at_fork"):  # A forked child has none of the threads.
    os.register_at_fork(after_in_child=_replace_pool)


def start(work: Callable[[], object]) -> None:
    _pool.start(work)


def submit(work: Callable[[], _T]) -> "Future[_T]":
    future: Future[_T] = Future()

    def settle() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(work())
            except BaseException as error:
                future.set_exception(error)

    start(settle)
    return future


def shared_loop() -> asyncio.AbstractEventLoop:
    """For the async tools of a caller that has no loop."""
    return _pool.loop()
