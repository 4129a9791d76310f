"""A turn in progress, as the caller sees it."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from typing import Any, Generic, TypeVar

from typing_extensions import Self

from ._connection import Connection
from ._errors import CellhostError, TurnError
from ._result import call_of
from ._threads import off_the_loop
from ._turn_answers import Answers
from ._turn_stream import TurnStream
from ._turn_types import Approval, Decision, Event, Image, Output, TurnResult, plain
from ._wire import agents

_T = TypeVar("_T")


def inline(images: Sequence[Image]) -> "list[agents.InlineImage]":
    return [agents.InlineImage(data=data, media_type=media_type) for data, media_type in images]


class Turn(Generic[Output]):
    """Iterate over it for the events, or call `result`. Your tools are run as their events are read."""

    def __init__(
        self,
        connection: Connection,
        stream: TurnStream,
        answers: Answers,
        parse: Callable[[str], Output] | None,
        is_ours: bool,
    ):
        self._connection, self._stream, self._answers, self._parse = connection, stream, answers, parse
        self._is_ours = is_ours
        self._responses = iter(stream)
        self._first: Event | None = None
        self._ending: agents.TurnResult | None = None
        self._failure: BaseException | None = None

    def _begin(self) -> None:
        """Waits for `started`, so that a refusal is raised at once and the id is known."""
        self._first = next(self)

    @property
    def id(self) -> str:
        return self._stream.turn_id

    def __iter__(self) -> Iterator[Event]:
        return self

    def __next__(self) -> Event:
        if first := self._first:
            self._first = None
            return first
        if self._failure:
            raise self._failure
        if self._ending:
            raise StopIteration
        try:
            return self._take(next(self._responses))
        except BaseException as error:
            self._failure = error
            self.close()
            raise

    def _take(self, response: "agents.RunTurnResponse") -> Event:
        kind = response.WhichOneof("event")
        details = plain(getattr(response, kind)) if kind else {}
        call = approval = None
        if kind == "started" and (response.started.steered or response.started.repeated):
            self._is_ours = False
        elif kind == "tool_call":
            call = call_of(response.tool_call)
            self._answers.take_call(response.tool_call)
        elif kind == "tool_call_cancelled":
            self._answers.workers.cancel(response.tool_call_cancelled.invocation_id)
        elif kind == "approval_request":
            names = ("approval_id", "kind", "tool", "input", "command", "reason", "undeclared_keys")
            approval = Approval(*(details[name] for name in names))
            if not details["closed"]:
                self._answers.take_approval(approval)
        elif kind == "result":
            self._ending = response.result
            self.close()
        return Event(kind or "unknown", response.sequence, details, details.get("text", ""), call, approval)

    def result(self) -> TurnResult[Output]:
        """Waits for the end. Raises TurnError if the turn failed or was interrupted."""
        for _ in self:
            pass
        assert self._ending
        ending, details = self._ending, plain(self._ending)
        if error := details["error"]:
            raise TurnError(**error)
        if ending.status != agents.TURN_STATUS_COMPLETED:
            raise TurnError("the turn was interrupted", "canceled")
        try:
            output: Any = self._parse(ending.output_json or ending.text) if self._parse else ending.text
        except ValueError as invalid:
            raise TurnError(str(invalid), "invalid_output") from invalid
        return TurnResult(self.id, ending.text, output, ending.model, details["usage"] or {})

    def steer(self, prompt: str, images: Sequence[Image] = ()) -> bool:
        """Adds a message to the turn. Returns False if the turn ended before the model got it."""
        request = agents.SteerTurnRequest(turn_id=self.id, prompt=prompt, images=inline(images))
        return bool(self._connection.call("AgentService.SteerTurn", request).delivered)

    def interrupt(self) -> None:
        self._connection.call("AgentService.InterruptTurn", agents.InterruptTurnRequest(turn_id=self.id))

    def resolve(self, approval_id: str, decision: Decision) -> None:
        """Answers an `approval_request` event, if you gave no `on_approval`."""
        self._answers.resolve(approval_id, decision)

    def close(self) -> None:
        """Stops following the turn. This interrupts it, unless it is detached or was started by another request."""
        self._stream.close()
        self._answers.workers.cancel_all()
        is_ours, self._is_ours = self._is_ours, False
        if is_ours and self.id and not self._ending:
            with contextlib.suppress(CellhostError):  # The host is gone, and the caller has that error already.
                self.interrupt()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncTurn(Generic[Output]):
    """`Turn` for asyncio. Cancelling the task that waits for it closes it."""

    def __init__(self, turn: Turn[Output]):
        self._turn = turn

    @property
    def id(self) -> str:
        return self._turn.id

    async def _wait(self, work: Callable[[], _T]) -> _T:
        try:
            return await off_the_loop(work)
        except asyncio.CancelledError:
            await self.close()
            raise

    def __aiter__(self) -> AsyncIterator[Event]:
        return self

    async def __anext__(self) -> Event:
        event = await self._wait(lambda: next(self._turn, None))
        if event is None:
            raise StopAsyncIteration
        return event

    async def result(self) -> TurnResult[Output]:
        return await self._wait(self._turn.result)

    async def steer(self, prompt: str, images: Sequence[Image] = ()) -> bool:
        return await off_the_loop(lambda: self._turn.steer(prompt, images))

    async def interrupt(self) -> None:
        await off_the_loop(self._turn.interrupt)

    async def resolve(self, approval_id: str, decision: Decision) -> None:
        await off_the_loop(lambda: self._turn.resolve(approval_id, decision))

    async def close(self) -> None:
        await off_the_loop(self._turn.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
