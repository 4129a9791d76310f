"""Reads a function's type hints and docstring."""

import functools
import inspect
import json
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, get_type_hints

from ._plain import NeedsPydantic, Plain, is_scalar, plain

if TYPE_CHECKING:
    from ._models import Arguments


class Signature:
    def __init__(self, function: Callable[..., Any]):
        self._inner: Any = function
        bound: set[str] = set()
        while isinstance(self._inner, functools.partial):
            # What the program has bound, such as a user's id, is not the script's to change.
            bound |= self._inner.keywords.keys()
            self._inner = self._inner.func
        is_function = inspect.isroutine(self._inner)
        hints = get_type_hints(self._inner if is_function else self._inner.__call__, include_extras=True)
        self.description, self._notes = _read_docstring(inspect.getdoc(self._inner) or "")

        parameters = [each for each in inspect.signature(function).parameters.values() if each.name not in bound]
        if any(each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD) for each in parameters):
            raise TypeError("it takes *args or **kwargs; name its parameters, or use cellhost.Tool")
        self.positional = [each.name for each in parameters if each.kind is each.POSITIONAL_ONLY]
        self._parameters = [each.replace(annotation=hints.get(each.name, Any)) for each in parameters]
        self._defaults = {each.name: each.default for each in parameters if each.default is not each.empty}
        self._plain = self._plain_hints()
        self.input_schema = self.arguments.schema() if self._plain is None else self._plain_schema(self._plain)
        self.output_schema = output_schema(hints.get("return", Any))

    @functools.cached_property
    def arguments(self) -> "Arguments":
        from ._models import Arguments

        return Arguments(self._parameters, self._notes)

    def name(self) -> str:
        name: str = getattr(self._inner, "__name__", "")
        if not name.isidentifier():
            raise TypeError(f"{self._inner!r} has no name; give it one with tool(function, name=...)")
        return name

    def _plain_hints(self) -> dict[str, Plain] | None:
        try:
            hints = {each.name: plain(each.annotation) for each in self._parameters}
        except NeedsPydantic:
            return None
        return hints if all(map(is_scalar, self._defaults.values())) else None

    def _plain_schema(self, hints: dict[str, Plain]) -> dict[str, Any]:
        schema: dict[str, Any] = {"type": "object", "properties": {}, "additionalProperties": False}
        for name, hint in hints.items():
            field = schema["properties"][name] = dict(hint.schema)
            if name in self._notes:
                field["description"] = self._notes[name]
            if name in self._defaults:
                field["default"] = self._defaults[name]
            else:
                schema.setdefault("required", []).append(name)
        return schema

    def parse(self, input_json: str) -> dict[str, Any]:
        if self._plain is not None:
            try:
                values = self._defaults.copy()
                for name, value in json.loads(input_json).items():
                    values[name] = self._plain[name].read(value)
                if len(values) == len(self._plain):
                    return values
            except (AttributeError, KeyError, NeedsPydantic, RecursionError, ValueError):
                pass  # pydantic converts the input, or says what is wrong with it.
        return self.arguments.parse(input_json)


def output_schema(hint: Any) -> dict[str, Any] | None:
    try:
        return plain(hint).schema or None
    except NeedsPydantic:
        from . import _models

        return _models.output_schema(hint)


def _read_docstring(text: str) -> tuple[str, dict[str, str]]:
    """The description, and the note on each parameter."""
    if "\n" not in text:
        return text, {}
    import docstring_parser

    parsed = docstring_parser.parse(text)
    returns = f"Returns: {parsed.returns.description}" if parsed.returns and parsed.returns.description else None
    parts = (parsed.short_description, parsed.long_description, returns)
    notes = {each.arg_name: each.description for each in parsed.params if each.description}
    return "\n".join(filter(None, parts)), notes
