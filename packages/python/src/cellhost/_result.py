"""What a run gives back."""

import base64
import json
from dataclasses import dataclass, field
from typing import Any, Literal
from urllib.parse import unquote_to_bytes

from ._errors import ScriptError
from ._wire import cells


@dataclass(frozen=True)
class Call:
    """A tool call that a script made."""

    id: str
    name: str
    """The tool's name, which is SERVER/TOOL for a tool of an MCP server."""
    input: Any


def call_of(call: "cells.ToolCall") -> Call:
    name = f"{call.namespace}/{call.name}" if call.namespace else call.name
    return Call(call.invocation_id, name, parse_leniently(call.input_json))


def parse_leniently(text: str) -> Any:
    try:
        return json.loads(text) if text else None
    except (RecursionError, ValueError):
        # A model's arguments are not always JSON, and JSON can be too deep or have too long a number for Python.
        return text


@dataclass(frozen=True)
class Media:
    """An image or a sound from a script."""

    kind: Literal["image", "audio"]
    url: str
    """A data: URL."""

    @property
    def media_type(self) -> str:
        return self.url.partition(",")[0].partition(":")[2].partition(";")[0]

    @property
    def data(self) -> bytes:
        header, _, body = self.url.partition(",")
        return base64.b64decode(body, validate=True) if header.endswith(";base64") else unquote_to_bytes(body)


@dataclass(frozen=True)
class Paused:
    """A script that waits for approvals."""

    token: str = field(repr=False)
    """The script's whole state, which any process can resume. Keep it where the script's user cannot change it."""
    calls: list[Call]


@dataclass(frozen=True)
class Result:
    text: str = ""
    """What the script has printed, including what it printed before a pause."""
    error: ScriptError | None = None
    images: list[Media] = field(default_factory=list)
    audio: list[Media] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    """The calls that the script made or went on with during this `run` or `resume`."""
    paused: Paused | None = None

    def __str__(self) -> str:
        """What a model should read: the text, and the error if there is one."""
        if self.error:
            remark = f"Script error:\n{self.error}"
        elif self.paused:
            remark = "The script is waiting for an approval."
        else:
            remark = "" if self.text or self.images or self.audio else "The script ended without printing anything."
        return "\n".join(filter(None, (self.text, remark)))
