"""The streams that wait for a client's next script, which then needs no new process.

A stream without a session also holds the finished calls of its failed script, so the corrected script must get that
stream. If overlapping scripts fail, nobody knows which one is being corrected. Their streams are then dropped, and
reuseFinishedCalls() throws, where the wrong stream would let it repeat calls.
"""

from collections import deque
from typing import Any, NamedTuple

from ._stream import Stream

_MOST_IDLE_STREAMS = 8


class Idle(NamedTuple):
    key: Any
    """What the stream was opened for."""
    stream: Stream
    has_finished_calls: bool


class IdleStreams:
    def __init__(self) -> None:
        self._idle: deque[Idle] = deque(maxlen=_MOST_IDLE_STREAMS)
        self.failures = 0
        """How often a stream with finished calls has come back."""

    def take(self, key: Any) -> Idle | None:
        fitting = [idle for idle in self._idle if idle.key == key and idle.stream.is_open()]
        chosen = max(fitting, key=lambda idle: idle.has_finished_calls, default=None)
        if chosen:
            self._idle.remove(chosen)
        return chosen

    def put(self, idle: Idle, failures_at_start: int) -> None:
        is_ambiguous = idle.has_finished_calls and self.failures != failures_at_start
        self.failures += idle.has_finished_calls
        if is_ambiguous:
            self._idle = deque((other for other in self._idle if other.key != idle.key), _MOST_IDLE_STREAMS)
        else:
            self._idle.appendleft(idle)
