"""Keeps paused scripts for a framework that decides about a script as a whole, and words what a denial leaves."""

import json
import threading
from collections.abc import Sequence
from typing import Any, cast

from ._bridge import Pause
from ._result import Result

_MOST_PAUSES = 1024
_MOST_CHARACTERS = 256 << 20
_MOST_LISTED_CALLS = 50
_MOST_SHOWN_INPUT = 200

LOST = (
    "The paused script is no longer stored, so nothing was run now. Its earlier calls were made. "
    "If this approval was sent before, so were the approved calls: check before you repeat them."
)
CHANGED = "The approval changed the script's source, and a script that has begun cannot be changed."
DENIED = "The script was stopped at a call that needed an approval."
DENIED_AND_LOST = f"{DENIED} Any calls that it made before that one have taken effect, so do not repeat them."


class Record(Pause):
    source: str
    number: int
    """How many times the script had paused before."""
    made: list[str]
    """The script's latest calls before this pause, as the model should read them."""
    made_count: int
    denial: str
    """What the model should be told if the waiting calls are denied."""


def record_of(source: str, pause: Pause, result: Result, earlier: Record | None) -> Record:
    waiting = {call["id"]: _shown(call["name"], call["input"]) for call in pause["calls"]}
    new = [_shown(call.name, call.input) for call in result.calls if call.id not in waiting]
    made = [*(earlier["made"] if earlier else ()), *new][-_MOST_LISTED_CALLS:]
    count = len(new) + (earlier["made_count"] if earlier else 0)
    denial = _denial(list(waiting.values()), made, count, result.text)
    number = earlier["number"] + 1 if earlier else 0
    return {**pause, "source": source, "number": number, "made": made, "made_count": count, "denial": denial}


def _shown(name: str, value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":")) if value is not None else ""
    return f"{name}({text if len(text) <= _MOST_SHOWN_INPUT else text[:_MOST_SHOWN_INPUT] + '…'})"


def _denial(waiting: Sequence[str], made: Sequence[str], count: int, text: str) -> str:
    lines = [f"{DENIED} These calls were not made:", *waiting]
    if made:
        lines.append("It had already made these calls, so do not repeat them:")
        lines += [f"({count - len(made)} earlier calls)"] if count > len(made) else []
        lines += made
    return "\n".join([*lines, "It had printed:", text] if text else lines)


class RecentPauses:
    """The oldest are dropped to make room."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._records: dict[str, str] = {}

    def keep(self, key: str, record: Record) -> None:
        with self._lock:
            self._records[key] = json.dumps(record)
            while len(self._records) > _MOST_PAUSES or sum(map(len, self._records.values())) > _MOST_CHARACTERS:
                del self._records[next(iter(self._records))]

    def take(self, key: str) -> Record | None:
        with self._lock:
            return cast(Record | None, json.loads(self._records.pop(key, "null")))
