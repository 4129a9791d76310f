"""What the adapters share: one host for many conversations, each in a named session."""

import contextlib
import dataclasses
import re
import uuid
from collections.abc import Callable, Mapping
from typing import Any, TypedDict, cast

from ._errors import HostError
from ._options import Options, check_names
from ._result import Result
from ._runner import Runner
from ._script import Credentials, OnOutput, Order
from ._tools import Toolbox
from ._wire import cells

# Each streamed item costs the app an event, and a script can print millions.
_MOST_STREAMED_ITEMS = 1000


class AdapterOptions(Options, total=False):
    """Both functions get the framework's context of the call of `exec`."""

    session: Callable[[Any], str]
    """Names the conversation, such as by its user and its chat. A paused script resumes only under the same name."""
    user_credentials: Callable[[Any], Credentials]
    """Added to `credentials`, for one request."""


class Pause(TypedDict):
    """A paused script as JSON, for the framework to carry."""

    token: str
    calls: list[dict[str, Any]]
    conversation: str
    """The pauses of earlier releases lack it, and have their conversation's `store` instead."""


class Adapter(Runner):
    def __init__(self, options: AdapterOptions):
        check_names(options, AdapterOptions)
        super().__init__(cast(Options, options))
        self._session, self._credentials = options.get("session"), options.get("user_credentials")

    def order(
        self,
        request: "cells.RunScriptRequest",
        toolbox: Toolbox,
        context: Any,
        conversation: str,
        on_output: OnOutput,
        store: Mapping[str, str] | None = None,
    ) -> Order:
        """`conversation` is the random id in the framework's state, which may have come back from a browser."""
        session = _checked(self._session(context)) if self._session else f"cellhost/{conversation}"
        credentials = self._credentials(context) if self._credentials else None
        request.max_streamed_items = _MOST_STREAMED_ITEMS
        return Order(request, toolbox, session, credentials, on_output, is_strict=True, store=store)

    def describe_for(self, toolbox: Toolbox, context: Any) -> str:
        """The description with the MCP tools that this user's credentials give."""
        if self._credentials and self.connection.mcp_servers:
            # A credential that has expired must not end the whole chat. A script gets that error.
            with contextlib.suppress(HostError):
                return self.describe(toolbox, self._credentials(context)).description
        return self.describe(toolbox).description

    async def finish(self, order: Order) -> Result:
        """A script that a user has answered is finished even if that user's request is cancelled."""
        return await self.run_async(order, must_finish=bool(order.request.continuation))

    async def carry_out(self, order: Order) -> Result:
        """As `finish`, but it raises a tool's unexpected exception."""
        result = await self.finish(order)
        if result._raised:
            raise result._raised
        return result


def _checked(name: object) -> str:
    # A name made of a missing value, such as "None/1", would be the same for every user.
    if not isinstance(name, str) or not name or re.search(r"\bNone\b", name):
        raise TypeError(f"the function `session` must return the name of a conversation, and returned {name!r}")
    return name


def new_conversation() -> str:
    return uuid.uuid4().hex


def conversation_of(pause: Mapping[str, Any]) -> str:
    """For a pause of an earlier release, each repeat of an answer gets the same id, which only its token gives."""
    return str(pause.get("conversation") or uuid.uuid5(uuid.NAMESPACE_OID, pause["token"]).hex)


def pause_of(result: Result, conversation: str) -> Pause | None:
    if not result.paused:
        return None
    calls = list(map(dataclasses.asdict, result.paused.calls))
    for call in calls:
        if not call["undeclared_keys"]:
            del call["undeclared_keys"]
    return {"token": result.paused.token, "calls": calls, "conversation": conversation}
