"""Turns a tool's result into JSON for a script."""

import base64
import dataclasses
import functools
import json
from typing import Any

import pydantic
import pydantic_core

_SCALARS = frozenset((str, int, float, bool, type(None)))


def encode(value: Any, is_lenient: bool = False) -> str:
    """A lenient encoding has the text of an object that JSON cannot hold."""
    prepared = _prepare(value)
    return pydantic_core.to_json(prepared, by_alias=True, inf_nan_mode="null", serialize_unknown=is_lenient).decode()


def _prepare(value: Any) -> Any:
    """pydantic writes bytes as UTF-8 or as base64url, and a script's `atob` takes neither."""
    kind: Any = type(value)
    if kind in _SCALARS:
        return value
    if isinstance(value, dict):
        return {key: _prepare(each) for key, each in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [_prepare(each) for each in value]
    return convert(value)


@functools.singledispatch
def convert(value: Any) -> Any:
    """An adapter registers the types of its framework here."""
    kind: Any = type(value)
    if isinstance(value, bytes | bytearray):
        return base64.b64encode(value).decode()
    if isinstance(value, pydantic.BaseModel) or pydantic.dataclasses.is_pydantic_dataclass(kind):
        adapter = _adapter_for_bytes(kind)
        return _prepare(adapter.dump_python(value, by_alias=True)) if adapter else value
    if dataclasses.is_dataclass(value):
        return {field.name: _prepare(getattr(value, field.name)) for field in dataclasses.fields(value)}
    return value


@functools.lru_cache(maxsize=1024)
def _adapter_for_bytes(model: type) -> pydantic.TypeAdapter[Any] | None:
    """A model without raw bytes is left to its own serializers."""
    try:
        adapter = pydantic.TypeAdapter[Any](model)
        schema = json.dumps(adapter.json_schema(mode="serialization"))
    except pydantic.PydanticUserError:
        return None
    return adapter if schema != with_base64(schema) else None


def with_base64(schema_json: str) -> str:
    """Makes the schema of a result declare its bytes as they are sent."""
    for name in ("binary", "base64url"):
        schema_json = schema_json.replace(f'"format": "{name}"', '"format": "base64"')
    return schema_json


def parse_leniently(text: str) -> Any:
    try:
        return json.loads(text) if text else None
    except (RecursionError, ValueError):
        # A model's arguments are not always JSON, and JSON can be too deep or have too long a number for Python.
        return text
