"""Schemas and validation by pydantic, from a function's type hints and docstring."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any, get_type_hints

import docstring_parser
import pydantic
from pydantic.json_schema import GenerateJsonSchema


class WithoutTitles(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


class Signature:
    def __init__(self, function: Callable[..., Any]):
        inner: Any = function
        bound: set[str] = set()
        while isinstance(inner, functools.partial):
            # What the program has bound, such as a user's id, is not the script's to change.
            bound |= inner.keywords.keys()
            inner = inner.func
        self.name: str = getattr(inner, "__name__", "")
        hints = get_type_hints(inner if inspect.isroutine(inner) else inner.__call__, include_extras=True)
        self.description, notes = _read_docstring(inspect.getdoc(inner) or "")

        parameters = [each for each in inspect.signature(function).parameters.values() if each.name not in bound]
        if any(each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD) for each in parameters):
            raise TypeError("it takes *args or **kwargs; name its parameters, or use cellhost.Tool")
        self.positional = [each.name for each in parameters if each.kind is each.POSITIONAL_ONLY]
        # The fields have names of our own, because a model reserves some, such as `json` and `_id`.
        self._names = {f"field{number}": each.name for number, each in enumerate(parameters)}
        fields: dict[str, Any] = {}
        for field, each in zip(self._names, parameters, strict=True):
            note: dict[str, Any] = {"description": notes[each.name]} if each.name in notes else {}
            hint: Any = Annotated[hints.get(each.name, Any), pydantic.Field(alias=each.name, **note)]
            fields[field] = (hint, ... if each.default is each.empty else each.default)
        self._model = pydantic.create_model("input", __config__=pydantic.ConfigDict(extra="forbid"), **fields)
        self.input_schema = self._model.model_json_schema(schema_generator=WithoutTitles)
        del self.input_schema["title"]
        self.output_schema = output_schema(hints.get("return", Any))

    def parse(self, input_json: str) -> dict[str, Any]:
        try:
            values = self._model.model_validate_json(input_json)
        except pydantic.ValidationError as error:
            faults = (".".join(map(str, ("input", *fault["loc"]))) + f": {fault['msg']}" for fault in error.errors())
            raise ValueError("; ".join(faults)) from None
        return {name: getattr(values, field) for field, name in self._names.items()}


def output_schema(hint: Any) -> dict[str, Any] | None:
    try:
        return pydantic.TypeAdapter(hint).json_schema(mode="serialization", schema_generator=WithoutTitles)
    except pydantic.PydanticUserError:
        return None  # The result is then declared as `unknown`.


def _read_docstring(text: str) -> tuple[str, dict[str, str]]:
    """The description, and the note on each parameter."""
    parsed = docstring_parser.parse(text)
    returns = f"Returns: {parsed.returns.description}" if parsed.returns and parsed.returns.description else None
    parts = (parsed.short_description, parsed.long_description, returns)
    notes = {each.arg_name: each.description for each in parsed.params if each.description}
    return "\n".join(filter(None, parts)), notes
