"""What goes into a turn and what comes out of it."""

import dataclasses
import json
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from datetime import timezone
from typing import Any, Generic, Literal, TypedDict

import pydantic
from typing_extensions import TypeVar

from ._json import parse_leniently
from ._result import Call
from ._signature import WithoutTitles
from ._tools import Tools

Output = TypeVar("Output", default=str)
Image = tuple[bytes, str]
"""A file's bytes and its media type."""


class TurnSettings(TypedDict, total=False):
    model: str
    effort: str
    cwd: str
    instructions: str
    base_instructions: str
    mcp_servers: Sequence[str]
    sandbox: Literal["read_only", "workspace_write", "danger_full_access"]
    approvals: Literal["never", "on_request", "untrusted"]
    shell: bool
    web_search: bool
    goals: bool
    view_image: bool


@dataclass(frozen=True)
class Approval:
    """Something that the agent may do only with your consent."""

    id: str
    kind: str
    """"tool_call", "command" or "file_change"."""
    tool: str = ""
    input: Any = None
    command: str = ""
    reason: str = ""
    undeclared_keys: list[str] = dataclasses.field(default_factory=list)
    """As in `Call`."""


Decision = bool | Literal["always"]
""""always" also approves the like for the rest of the conversation. For your own tools it counts as True."""


class WatchOptions(TypedDict, total=False):
    tools: Tools
    """In place of the client's tools."""
    on_approval: Callable[[Approval], Decision | Awaitable[Decision]]


class TurnOptions(WatchOptions, total=False):
    conversation: str
    request_id: str
    images: Sequence[Image]
    settings: TurnSettings
    if_busy: Literal["reject", "steer", "queue"]
    if_changed: Literal["reject", "update"]
    replace_all: bool
    reasoning_summaries: bool
    can_approve: bool
    """You answer `approval_request` events with `turn.resolve`. `on_approval` implies it."""
    detach: bool
    """Lets the turn go on when you stop following it."""


@dataclass(frozen=True)
class Event:
    kind: str
    """The event's name in RunTurnResponse, such as "text_delta", "tool_call", "script" or "result"."""
    sequence: int
    details: dict[str, Any]
    """All of the event's fields."""
    text: str = ""
    call: Call | None = None
    approval: Approval | None = None


@dataclass(frozen=True)
class TurnResult(Generic[Output]):
    turn_id: str
    text: str
    output: Output
    """An instance of the `output` type, or the text if there was none."""
    model: str
    usage: dict[str, int]


class _Strict(WithoutTitles):
    """Codex asks the provider for strict output, which needs closed objects whose fields are all required."""

    def field_is_required(self, field: Any, total: bool) -> bool:
        return True

    def generate_inner(self, schema: Any) -> dict[str, Any]:
        generated = super().generate_inner(schema)
        if "properties" in generated:
            generated["additionalProperties"] = False
        return generated


def output_type(output: type[Output]) -> tuple[str, Callable[[str], Output] | None]:
    """The schema for a turn's final text, and the function that reads that text."""
    if output is str:
        return "", None
    adapter = pydantic.TypeAdapter(output)
    return json.dumps(adapter.json_schema(schema_generator=_Strict)), adapter.validate_json


def plain(message: Any) -> dict[str, Any]:
    """A message as a dict. Enums become lower-case words, times datetimes, and `x_json` a parsed `x`."""
    values: dict[str, Any] = {}
    for field in message.DESCRIPTOR.fields:
        value = getattr(message, field.name)
        if field.name.endswith("_json"):
            values[field.name.removesuffix("_json")] = parse_leniently(value)
        elif field.has_presence and not message.HasField(field.name):
            values[field.name] = None
        elif hasattr(value, "append"):
            values[field.name] = [_plain_value(field, each) for each in value]
        else:
            values[field.name] = _plain_value(field, value)
    return values


def _plain_value(field: Any, value: Any) -> Any:
    if enum := field.enum_type:
        known = enum.values_by_number.get(value)
        return known.name.removeprefix(_prefix(enum)).lower() if known else "unknown"
    if not field.message_type:
        return value
    return value.ToDatetime(timezone.utc) if field.message_type.name == "Timestamp" else plain(value)


def _prefix(enum: Any) -> str:
    return str(enum.values_by_number[0].name.removesuffix("UNSPECIFIED"))


def with_enums(kind: Any, fields: dict[str, Any]) -> dict[str, Any]:
    """The fields for a message of that kind, with the full names of the enum values."""

    def spell(name: str, value: Any) -> Any:
        field = kind.DESCRIPTOR.fields_by_name.get(name)
        return _prefix(field.enum_type) + value.upper() if field and field.enum_type else value

    return {name: spell(name, value) for name, value in fields.items()}
