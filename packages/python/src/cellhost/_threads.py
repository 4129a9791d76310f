"""The threads and the event loop on which tools run. All clients share them."""

import asyncio
import atexit
import contextvars
import os
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

_T = TypeVar("_T")
_MOST_THREADS = 512


class _Pool:
    """A ThreadPoolExecutor spends longer on a call than a quick tool does, and hangs in a forked child."""

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._work: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        # It is negative while work waits for a thread.
        self._idle = 0
        self._loop: asyncio.AbstractEventLoop | None = None

    def start(self, work: Callable[[], object]) -> None:
        """The work must not raise."""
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
            work()
            # An idle thread must not keep a client, and so its host, alive.
            del work
            with self._lock:
                self._idle += 1

    def loop(self) -> asyncio.AbstractEventLoop:
        """For the async tools of a caller that has no loop."""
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


pool = _Pool()
pool.reset()
atexit.register(pool.finish)
if hasattr(os, "register_at_fork"):  # A forked child has none of the threads.
    os.register_at_fork(after_in_child=pool.reset)


def on_own_thread(work: Callable[[], _T]) -> "Future[_T]":
    """For a wait on the host. In a pool, such waits could take all the threads that their tools need."""
    future: Future[_T] = Future()
    future.set_running_or_notify_cancel()

    def settle() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=(settle,), name="cellhost-wait", daemon=True).start()
    return future


def off_the_loop(work: Callable[[], _T]) -> "asyncio.Future[_T]":
    return asyncio.wrap_future(on_own_thread(work))
