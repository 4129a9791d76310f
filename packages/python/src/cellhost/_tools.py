"""What a tool is, and how a plain function becomes one."""

import inspect
import json
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from ._json import with_base64
from ._signature import Signature
from ._wire import cells


@dataclass(frozen=True)
class Invocation:
    """The call that a tool is carrying out."""

    invocation_id: str
    """It is the same for every attempt at the call, so it can serve as an idempotency key."""
    name: str
    approved: bool = False
    cancelled: threading.Event = field(default_factory=threading.Event)
    """Set once nobody waits for the result. A thread cannot be stopped, so a slow sync tool should look at it."""


CURRENT: ContextVar[Invocation] = ContextVar("cellhost_call")


def current_call() -> Invocation:
    """Inside a tool, the call that it is carrying out."""
    try:
        return CURRENT.get()
    except LookupError:
        raise RuntimeError("current_call() works only inside a tool that cellhost has called") from None


class ApprovalNeeded(Exception):
    """From a handler that has done nothing yet. It is called again once the call is approved."""


@dataclass(frozen=True)
class Tool:
    """A tool with a JSON Schema of your own. `tool()` makes one from a function's signature."""

    name: str
    handler: Callable[[Any], Any]
    """Gets the input as parsed JSON, and may be async."""
    description: str = ""
    input_schema: Mapping[str, Any] | None = None
    output_schema: Mapping[str, Any] | None = None
    ask: bool | Callable[[Any], bool] = False
    """Whether a call needs an approval. A function gets the same input as the handler."""
    read_only: bool = False
    destructive: bool = False
    parse: Callable[[str], Any] = field(default=json.loads, repr=False)
    """Turns the input's JSON into what `ask` and `handler` get."""

    def __post_init__(self) -> None:
        if inspect.iscoroutinefunction(self.ask):
            raise TypeError(f"the `ask` of {self.name} is async, and must be a plain function")

    @cached_property
    def is_async(self) -> bool:
        return inspect.iscoroutinefunction(self.handler)


Tools = Iterable[Tool | Callable[..., Any]]


def tool(
    function: Callable[..., Any],
    *,
    name: str | None = None,
    description: str | None = None,
    ask: bool | Callable[[dict[str, Any]], bool] = False,
    read_only: bool = False,
    destructive: bool = False,
) -> Tool:
    """Makes a tool of a function, from its type hints and its docstring.

    With `ask=True`, a call pauses the script until it is approved. `ask` may also be a function of the validated
    arguments, such as `lambda args: args["amount"] > 50`.
    """
    try:
        signature = Signature(function)
    except (NameError, RuntimeError, TypeError) as error:  # pydantic's errors do not say which function they are about.
        raise TypeError(f"cannot make a tool of {function!r}: {error}") from error
    if not name and not signature.name.isidentifier():
        raise TypeError(f"{function!r} has no name; give it one with tool(function, name=...)")

    def call(arguments: dict[str, Any]) -> Any:
        positional = list(map(arguments.pop, signature.positional))
        return function(*positional, **arguments)

    async def call_async(arguments: dict[str, Any]) -> Any:
        return await call(arguments)

    return Tool(
        name=name or signature.name,
        handler=call_async if inspect.iscoroutinefunction(function) else call,
        description=signature.description if description is None else description,
        input_schema=signature.input_schema,
        output_schema=signature.output_schema,
        ask=ask,
        read_only=read_only,
        destructive=destructive,
        parse=signature.parse,
    )


class Toolbox(NamedTuple):
    definitions: "list[cells.Tool]"
    asking: Sequence[str] = ()
    """The names of the tools whose calls may need an approval."""
    find: Callable[[str], Tool | None] = lambda _: None


def toolbox_of(tools: Tools) -> Toolbox:
    made = [each if isinstance(each, Tool) else tool(each) for each in tools]
    definitions = [
        define(each.name, each.description, each.input_schema, each.output_schema, each.read_only, each.destructive)
        for each in made
    ]
    return Toolbox(definitions, [each.name for each in made if each.ask], {each.name: each for each in made}.get)


def define(
    name: str, description: str, takes: Any, gives: Any, read_only: bool = False, destructive: bool = False
) -> "cells.Tool":
    """A tool as the host takes it, from the schemas of its input and its result."""
    return cells.Tool(
        name=name,
        description=description,
        input_schema_json=json.dumps(takes) if takes else "",
        output_schema_json=with_base64(json.dumps(gives)) if gives else "",
        read_only=read_only,
        destructive=destructive,
    )
