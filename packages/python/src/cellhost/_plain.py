"""Type hints that are simple enough to do without pydantic, whose import takes as long as all the rest of a first run.

They get the schemas that pydantic would give. A value that needs more than a glance is left to pydantic.
"""

import types
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, Union, get_args, get_origin

_SCALARS: dict[Any, str] = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}


class NeedsPydantic(Exception):
    """The hint is not plain, or the value is not obviously right."""


class Plain(NamedTuple):
    schema: dict[str, Any]
    read: Callable[[Any], Any]
    """Turns parsed JSON into the argument."""


def plain(hint: Any) -> Plain:
    origin, parts = get_origin(hint) or hint, get_args(hint)
    if hint is Any:
        return Plain({}, lambda value: value)
    if isinstance(hint, type) and hint in _SCALARS:
        return Plain({"type": _SCALARS[hint]}, _number if hint is float else lambda value: _exactly(hint, value))
    if origin is list and len(parts) <= 1:
        item = plain(parts[0] if parts else Any)
        return Plain({"items": item.schema, "type": "array"}, lambda value: list(map(item.read, _exactly(list, value))))
    if origin is dict and (not parts or (len(parts) == 2 and parts[0] is str)):
        return _mapping(plain(parts[1] if parts else Any))
    if origin in (Union, types.UnionType) and len(parts) == 2 and type(None) in parts and Any not in parts:
        return _optional(plain(next(part for part in parts if part is not type(None))))
    if origin is Literal and len(parts) > 1 and all(type(part) is str for part in parts):
        return Plain({"enum": list(parts), "type": "string"}, lambda value: _among(parts, value))
    raise NeedsPydantic


def is_scalar(value: Any) -> bool:
    return type(value) in _SCALARS


def _mapping(entry: Plain) -> Plain:
    def read(value: Any) -> dict[str, Any]:
        return {key: entry.read(each) for key, each in _exactly(dict, value).items()}

    return Plain({"additionalProperties": entry.schema or True, "type": "object"}, read)


def _optional(inner: Plain) -> Plain:
    return Plain(
        {"anyOf": [inner.schema, {"type": "null"}]}, lambda value: None if value is None else inner.read(value)
    )


def _exactly(kind: type, value: Any) -> Any:
    if type(value) is not kind:
        raise NeedsPydantic
    return value


def _number(value: Any) -> Any:
    # JavaScript writes 5.0 as 5.
    return float(value) if type(value) is int and abs(value) < 2**53 else _exactly(float, value)


def _among(choices: tuple[str, ...], value: Any) -> Any:
    if value not in choices:
        raise NeedsPydantic
    return value
