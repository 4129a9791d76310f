"""What a run gives back."""

import base64
from dataclasses import dataclass, field
from typing import Any, Literal

from ._errors import ScriptError
from ._json import parse_leniently
from ._wire import cells

_ERROR_KINDS = {number: name.removeprefix("CELL_ERROR_KIND_").lower() for name, number in cells.CellErrorKind.items()}


@dataclass(frozen=True)
class Call:
    """A tool call that a script made."""

    id: str
    name: str
    """The tool's name, which is SERVER/TOOL for a tool of an MCP server."""
    input: Any
    undeclared_keys: list[str] = field(default_factory=list)
    """The places of the input's keys that the tool's schema lacks, and that the tool may therefore ignore."""


@dataclass(frozen=True)
class Media:
    """An image or a sound from a script."""

    kind: Literal["image", "audio"]
    url: str
    """A data: URL in base64."""

    @property
    def media_type(self) -> str:
        return self.url.partition(";")[0].removeprefix("data:")

    @property
    def data(self) -> bytes:
        return base64.b64decode(self.url.partition(",")[2])


@dataclass(frozen=True)
class Paused:
    """A script that waits for approvals."""

    token: str = field(repr=False)
    """Names the pause in the ledger. Whoever has it can answer the pause."""
    calls: list[Call]


@dataclass(frozen=True)
class Result:
    text: str = ""
    """What the script has printed, including what it printed before a pause."""
    error: ScriptError | None = None
    images: list[Media] = field(default_factory=list)
    audio: list[Media] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    paused: Paused | None = None
    _for_model: str = field(default="", repr=False)
    _raised: Exception | None = field(default=None, repr=False)

    def __str__(self) -> str:
        """What a model should read: the text, and the error if there is one."""
        return self._for_model


def call_of(call: "cells.ToolCall") -> Call:
    name = f"{call.namespace}/{call.name}" if call.namespace else call.name
    return Call(call.invocation_id, name, parse_leniently(call.input_json), list(call.undeclared_keys))


def item_of(content: "cells.Content") -> str | Media:
    kind: Any = content.WhichOneof("item")
    return Media(kind, getattr(content, kind).url) if kind in ("image", "audio") else content.text


def result_of(result: "cells.ScriptResult", raised: Exception | None) -> Result:
    outcome, token = result.outcome, result.continuation.decode()
    items = list(map(item_of, outcome.content))
    error = None
    if not token and outcome.state != cells.CELL_STATE_COMPLETED:
        error = ScriptError(outcome.error.message, _ERROR_KINDS.get(outcome.error.kind, "unknown"))
    return Result(
        text="\n".join(each for each in items if isinstance(each, str)),
        error=error,
        images=[each for each in items if isinstance(each, Media) and each.kind == "image"],
        audio=[each for each in items if isinstance(each, Media) and each.kind == "audio"],
        calls=[call_of(record.call) for record in result.calls],
        paused=Paused(token, list(map(call_of, outcome.pending_calls))) if token else None,
        _for_model=result.text,
        _raised=raised,
    )
