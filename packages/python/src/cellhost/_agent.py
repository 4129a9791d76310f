"""The two clients for turns and conversations."""

import asyncio
import os
import uuid
from collections.abc import AsyncIterator, Iterator
from typing import Any, cast

from typing_extensions import Self, Unpack

from ._connection import Connection
from ._options import HostOptions, Path, check_names
from ._threads import off_the_loop, on_own_thread
from ._tools import Toolbox, Tools, toolbox_of
from ._turn import AsyncTurn, Turn, inline
from ._turn_answers import Answers
from ._turn_stream import TurnStream
from ._turn_types import Output, TurnOptions, TurnResult, WatchOptions, output_type, plain, with_enums
from ._wire import agents
from ._workers import Workers

Record = dict[str, Any]
_TEXT = cast(Any, str)


class AgentClient:
    """Runs turns on Codex. Give it `codex`, the path of that program, or the `server` of a host that has one."""

    def __init__(self, tools: Tools = (), *, codex: Path | None = None, **options: Unpack[HostOptions]):
        check_names(options, HostOptions)
        if codex is not None:
            options["host_args"] = ["--codex", os.fspath(codex), *options.get("host_args", ())]
        self._credentials = options.get("credentials")
        self._toolbox, self._connection = toolbox_of(tools), Connection(options)

    def run(self, prompt: str, *, output: type[Output] = _TEXT, **options: Unpack[TurnOptions]) -> TurnResult[Output]:
        """Runs a turn to its end. With `output`, such as a pydantic model, the result has a value of that type."""
        return self.turn(prompt, output=output, **options).result()

    def turn(self, prompt: str, *, output: type[Output] = _TEXT, **options: Unpack[TurnOptions]) -> Turn[Output]:
        """Starts a turn, and returns once the host has accepted it."""
        return self._start(prompt, output, options, Workers())

    def watch(
        self, turn_id: str, *, after: int = 0, output: type[Output] = _TEXT, **options: Unpack[WatchOptions]
    ) -> Turn[Output]:
        """Follows a running or ended turn from the event after that number, and answers its open calls."""
        return self._watch(turn_id, after, output, options, Workers())

    def _start(self, prompt: str, output: type[Output], options: TurnOptions, workers: Workers) -> Turn[Output]:
        check_names(options, TurnOptions)
        fields: Record = {name: value for name, value in options.items() if name not in WatchOptions.__annotations__}
        settings = {"mcp_servers": self._connection.mcp_servers, **options.get("settings", {})}
        toolbox, (schema, parse) = self._tools(options), output_type(output)
        fields |= {
            "prompt": prompt,
            # With these two, the turn survives a broken connection, and the request is safe to repeat.
            "request_id": options.get("request_id") or str(uuid.uuid4()),
            "detach": True,
            "images": inline(options.get("images", ())),
            "settings": with_enums(agents.TurnSettings, settings),
            "tools": toolbox.definitions,
            "output_schema_json": schema,
            "credentials": self._credentials,
            "can_approve": options.get("can_approve", "on_approval" in options),
        }
        stream = TurnStream(self._connection, agents.RunTurnRequest(**with_enums(agents.RunTurnRequest, fields)))
        answers = Answers(stream, toolbox, workers, options.get("on_approval"))
        turn = Turn(self._connection, stream, answers, parse, is_ours=not options.get("detach"))
        turn._begin()
        return turn

    def _watch(
        self, turn_id: str, after: int, output: type[Output], options: WatchOptions, workers: Workers
    ) -> Turn[Output]:
        check_names(options, WatchOptions)
        stream = TurnStream(self._connection, agents.WatchTurnRequest(turn_id=turn_id, after_sequence=after))
        answers = Answers(stream, self._tools(options), workers, options.get("on_approval"))
        return Turn(self._connection, stream, answers, output_type(output)[1], is_ours=False)

    def _tools(self, options: WatchOptions) -> Toolbox:
        return toolbox_of(options["tools"]) if "tools" in options else self._toolbox

    def _call(self, name: str, **fields: Any) -> Record:
        return plain(self._connection.call(f"AgentService.{name}", getattr(agents, f"{name}Request")(**fields)))

    def _pages(self, name: str, key: str, **fields: Any) -> Iterator[Record]:
        token = None
        while token != "":
            page = self._call(name, page_token=token, **fields)
            token = page["next_page_token"]
            yield from page[key]

    def get_conversation(self, conversation: str) -> Record:
        return self._call("GetConversation", conversation=conversation)

    def list_conversations(self) -> Iterator[Record]:
        return self._pages("ListConversations", "conversations")

    def list_turns(self, conversation: str) -> Iterator[Record]:
        """Newest first."""
        return self._pages("ListTurns", "turns", conversation=conversation)

    def list_items(self, conversation: str, turn_id: str = "") -> Iterator[Record]:
        """The transcript, oldest first."""
        return self._pages("ListItems", "items", conversation=conversation, turn_id=turn_id)

    def list_models(self) -> list[Record]:
        return list(self._call("ListModels")["models"])

    def fork_conversation(self, conversation: str, new_conversation: str, last_turn_id: str = "") -> None:
        self._call(
            "ForkConversation", conversation=conversation, new_conversation=new_conversation, last_turn_id=last_turn_id
        )

    def compact_conversation(self, conversation: str) -> Record:
        """Has the model summarise the history, and returns the result of that turn."""
        return dict(self._call("CompactConversation", conversation=conversation)["result"])

    def close_conversation(self, conversation: str) -> None:
        self._call("CloseConversation", conversation=conversation)

    def delete_conversation(self, conversation: str) -> None:
        self._call("DeleteConversation", conversation=conversation)

    def close(self) -> None:
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncAgentClient:
    """`AgentClient` for asyncio."""

    def __init__(self, tools: Tools = (), *, codex: Path | None = None, **options: Unpack[HostOptions]):
        self._client = AgentClient(tools, codex=codex, **options)

    async def run(
        self, prompt: str, *, output: type[Output] = _TEXT, **options: Unpack[TurnOptions]
    ) -> TurnResult[Output]:
        return await (await self.turn(prompt, output=output, **options)).result()

    async def turn(
        self, prompt: str, *, output: type[Output] = _TEXT, **options: Unpack[TurnOptions]
    ) -> AsyncTurn[Output]:
        workers = Workers(asyncio.get_running_loop())
        starting = on_own_thread(lambda: self._client._start(prompt, output, options, workers))
        try:
            return AsyncTurn(await asyncio.wrap_future(starting))
        except asyncio.CancelledError:
            # The request is on its way, so the turn that it starts must be stopped.
            on_own_thread(lambda: starting.result().close())
            raise

    def watch(
        self, turn_id: str, *, after: int = 0, output: type[Output] = _TEXT, **options: Unpack[WatchOptions]
    ) -> AsyncTurn[Output]:
        return AsyncTurn(self._client._watch(turn_id, after, output, options, Workers(asyncio.get_running_loop())))

    async def get_conversation(self, conversation: str) -> Record:
        return await off_the_loop(lambda: self._client.get_conversation(conversation))

    def list_conversations(self) -> AsyncIterator[Record]:
        return _each(self._client.list_conversations())

    def list_turns(self, conversation: str) -> AsyncIterator[Record]:
        return _each(self._client.list_turns(conversation))

    def list_items(self, conversation: str, turn_id: str = "") -> AsyncIterator[Record]:
        return _each(self._client.list_items(conversation, turn_id))

    async def list_models(self) -> list[Record]:
        return await off_the_loop(self._client.list_models)

    async def fork_conversation(self, conversation: str, new_conversation: str, last_turn_id: str = "") -> None:
        await off_the_loop(lambda: self._client.fork_conversation(conversation, new_conversation, last_turn_id))

    async def compact_conversation(self, conversation: str) -> Record:
        return await off_the_loop(lambda: self._client.compact_conversation(conversation))

    async def close_conversation(self, conversation: str) -> None:
        await off_the_loop(lambda: self._client.close_conversation(conversation))

    async def delete_conversation(self, conversation: str) -> None:
        await off_the_loop(lambda: self._client.delete_conversation(conversation))

    async def close(self) -> None:
        await off_the_loop(self._client.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


async def _each(records: Iterator[Record]) -> AsyncIterator[Record]:
    while (record := await off_the_loop(lambda: next(records, None))) is not None:
        yield record
