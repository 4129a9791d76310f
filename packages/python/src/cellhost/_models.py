"""Schemas and validation by pydantic."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any

import pydantic
from pydantic.json_schema import GenerateJsonSchema


class _WithoutTitles(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


class _Strict(_WithoutTitles):
    """Codex asks the provider for strict output, which needs closed objects whose fields are all required."""

    def field_is_required(self, field: Any, total: bool) -> bool:
        return True

    def generate_inner(self, schema: Any) -> dict[str, Any]:
        generated = super().generate_inner(schema)
        if "properties" in generated:
            generated["additionalProperties"] = False
        return generated


class Arguments:
    def __init__(self, parameters: Sequence[inspect.Parameter], notes: Mapping[str, str]):
        # The fields have names of our own, because a model reserves some, such as `json` and `_id`.
        self._names = {f"field{number}": each.name for number, each in enumerate(parameters)}
        fields: dict[str, Any] = {}
        for field, each in zip(self._names, parameters, strict=True):
            note: dict[str, Any] = {"description": notes[each.name]} if each.name in notes else {}
            hint = Annotated[each.annotation, pydantic.Field(alias=each.name, **note)]  # type: ignore[name-defined]
            fields[field] = (hint, ... if each.default is each.empty else each.default)
        self._model = pydantic.create_model("input", __config__=pydantic.ConfigDict(extra="forbid"), **fields)

    def schema(self) -> dict[str, Any]:
        schema: dict[str, Any] = self._model.model_json_schema(schema_generator=_WithoutTitles)
        del schema["title"]
        return schema

    def parse(self, input_json: str) -> dict[str, Any]:
        try:
            values = self._model.model_validate_json(input_json)
        except pydantic.ValidationError as error:
            faults = (".".join(map(str, ("input", *fault["loc"]))) + f": {fault['msg']}" for fault in error.errors())
            raise ValueError("; ".join(faults)) from None
        return {name: getattr(values, field) for field, name in self._names.items()}


def output_schema(hint: Any) -> dict[str, Any] | None:
    try:
        return pydantic.TypeAdapter(hint).json_schema(mode="serialization", schema_generator=_WithoutTitles)
    except pydantic.PydanticUserError:
        return None  # The result is then declared as `unknown`.


def output_type(hint: Any) -> tuple[dict[str, Any], Callable[[str], Any]]:
    """The schema for a turn's final text, and the function that reads that text."""
    adapter = pydantic.TypeAdapter(hint)
    return adapter.json_schema(schema_generator=_Strict), adapter.validate_json
