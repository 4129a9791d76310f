"""Turns on real Codex, which $CODEX names, with the mock model."""

import asyncio
import contextlib
import json
import os
import socket
import threading
from collections.abc import Iterator
from typing import Any

import pydantic
import pytest

from cellhost import AgentClient, Approval, AsyncAgentClient, NotFound, Tool, TurnError, Unavailable, current_call, tool
from conftest import Billing, serving

pytestmark = pytest.mark.usefixtures("model")


def steps(*each: dict[str, Any]) -> str:
    return json.dumps(each)


def track(order: int) -> str:
    """Says where an order is."""
    return f"order {order} is in Oslo"


class Answer(pydantic.BaseModel):
    city: str
    days: int = 1


def test_tools_are_run_and_the_result_has_a_type() -> None:
    with AgentClient([track], codex=os.environ["CODEX"]) as client:
        turn = client.turn(steps({"exec": "text(await tools.track({order: 17}))"}))
        events = list(turn)
        assert [event.call.input for event in events if event.call] == [{"order": 17}]
        assert {"started", "script", "text_delta", "result"} <= {event.kind for event in events}
        assert "order 17 is in Oslo" in turn.result().text and turn.result().usage["total_tokens"] == 50

        assert client.run(steps({"say": '{"city": "Oslo", "days": 2}'}), output=Answer).output.days == 2
        for step, kind in [({"say": "{}"}, "invalid_output"), ({"fail": "context_length_exceeded"}, "context_window")]:
            with pytest.raises(TurnError) as caught:
                client.run(steps(step), output=Answer)
            assert caught.value.kind == kind


def test_conversations_are_listed_forked_changed_and_deleted() -> None:
    async def main() -> None:
        async with AsyncAgentClient(codex=os.environ["CODEX"]) as client:
            first = await client.run("a", conversation="one", request_id="1", settings={"sandbox": "read_only"})
            assert (await client.run("a", conversation="one", request_id="1")).turn_id == first.turn_id
            assert (await client.run("b", conversation="one", tools=[track], if_changed="update")).text == "a+b"
            await client.fork_conversation("one", "two", first.turn_id)
            assert (await client.run("c", conversation="two")).text == "a+c"
            assert sorted([each["conversation"] async for each in client.list_conversations()]) == ["one", "two"]
            turns = [each async for each in client.list_turns("one")]
            assert [(each["prompt"], each["result"]["status"]) for each in turns] == [
                ("b", "completed"),
                ("a", "completed"),
            ]
            assert turns[0]["start_time"].year > 2000
            items = [(each["kind"], each["text"]) async for each in client.list_items("one", first.turn_id)]
            assert items[:2] == [("prompt", "a"), ("message", "a")]
            assert all(each["id"] for each in await client.list_models())
            assert (await client.compact_conversation("one"))["status"] == "completed"
            await client.close_conversation("one")
            assert not (await client.get_conversation("one"))["loaded"]
            await client.delete_conversation("one")
            with pytest.raises(NotFound):
                await client.get_conversation("one")

    asyncio.run(main())


def test_approvals_reach_the_callers_function(billing: Billing) -> None:
    asked = list[Any]()

    async def on_approval(approval: Approval) -> bool:
        asked.append((approval.tool, approval.input))
        return bool(approval.input != {"amount": 2})

    source = """for (const amount of [1, 2]) try { await tools.billing__refund({amount}) } catch {}
        text(await tools.track({order: 1}))"""
    rules: Any = [{"tools": "writes", "then": "ask"}]
    with AgentClient(
        [tool(track, ask=True)], codex=os.environ["CODEX"], mcp_servers=billing.servers, rules=rules
    ) as client:
        assert "Oslo" in client.run(steps({"exec": source}), on_approval=on_approval).text
        assert "nobody to ask" in client.run(steps({"call": "track", "with": {"order": 1}})).text
    assert asked == [("billing/refund", {"amount": 1}), ("billing/refund", {"amount": 2}), ("track", {"order": 1})]
    assert billing.calls() == ['refund {"amount": 1}']


def test_a_turn_is_queued_behind_and_interrupted_by_closing() -> None:
    release, begun, cancelled = threading.Event(), threading.Event(), threading.Event()

    def hang(_: object) -> None:
        begun.set()
        current_call().cancelled.wait()
        cancelled.set()

    tools = [Tool("hold", lambda _: release.wait(), input_schema={"type": "object"}), Tool("hang", hang)]
    with AgentClient(tools, codex=os.environ["CODEX"]) as client:
        turn = client.turn(steps({"call": "hold", "with": {}}), conversation="c")
        next(event for event in turn if event.call)
        with pytest.raises(Unavailable):
            client.turn("no", conversation="c")
        queued = client.turn("next", conversation="c", if_busy="queue")
        release.set()
        assert turn.result().text and queued.result().text.endswith("+next")
        assert turn.steer("too late") is False

        with client.turn(steps({"call": "hang", "with": {}})) as hanging:
            next(event for event in hanging if event.call)
            assert begun.wait(30)
        assert cancelled.wait(30)
        with pytest.raises(TurnError, match="interrupted"):
            client.watch(hanging.id, tools=[]).result()


def test_more_awaited_turns_than_a_pool_has_threads_leave_room_for_their_tools() -> None:
    async def main() -> None:
        async with AsyncAgentClient(codex=os.environ["CODEX"]) as client:
            turn = await client.turn(steps({"call": "track", "with": {"order": 17}}), tools=[track])
            # Only the last of these has the tool, so all the others wait for it.
            results = await asyncio.gather(*(client.watch(turn.id).result() for _ in range(600)), turn.result())
            assert {each.text for each in results} == {results[-1].text} and "Oslo" in results[-1].text

    asyncio.run(main())


class Relay:
    """Carries connections to a port, and cuts them on request."""

    def __init__(self, port: int):
        self._listener, self._port = socket.create_server(("127.0.0.1", 0)), port
        self._sockets: list[socket.socket] = []
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self) -> None:
        while True:
            near = self._listener.accept()[0]
            far = socket.create_connection(("127.0.0.1", self._port))
            self._sockets += [near, far]
            for pair in [(near, far), (far, near)]:
                threading.Thread(target=self._carry, args=pair, daemon=True).start()

    def _carry(self, source: socket.socket, target: socket.socket) -> None:
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                target.sendall(data)

    def cut(self) -> None:
        while self._sockets:
            with contextlib.suppress(OSError):
                self._sockets.pop().shutdown(socket.SHUT_RDWR)


@pytest.fixture
def relay() -> Iterator[Relay]:
    with serving("--codex", os.environ["CODEX"]) as url:
        yield Relay(int(url.rpartition(":")[2]))


def test_a_broken_connection_loses_and_repeats_nothing(relay: Relay) -> None:
    done = list[int]()

    def step(n: int) -> None:
        done.append(n)
        relay.cut()

    with AgentClient([step], server=relay.url) as client:
        turn = client.turn(steps({"exec": "for (const n of [1, 2, 3]) await tools.step({n}); text('finished')"}))
        numbers = [event.sequence for event in turn]
        assert "finished" in turn.result().text
    assert (done, numbers) == ([1, 2, 3], list(range(1, len(numbers) + 1)))
