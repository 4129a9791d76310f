import asyncio
import contextvars
import dataclasses
import datetime
import functools
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any, Literal

import pydantic
import pytest

from cellhost import AsyncCodeMode, CodeMode, LimitExceeded, Media, Tool, ToolError, current_call, tool
from conftest import PIXEL, SHOW_IMAGE


class Line(pydantic.BaseModel):
    item: Literal["cable", "monitor"]
    count: Annotated[int, pydantic.Field(gt=0)] = 1


def order(lines: list[Line], /, on: datetime.date, json: bool = False, _id: int = pydantic.Field(7)) -> Line:
    """Places an order.

    Args:
        on: The day of delivery.
    """
    assert (on.year, json, _id) == (2030, False, 7)
    return lines[0]


def test_hints_and_docstrings_become_the_declaration_and_the_check() -> None:
    with CodeMode([order]) as code:
        for part in ("Places an order.", "The day of delivery.", '"cable" | "monitor"', "Await every call"):
            assert part in code.description
        assert code.input_schema["required"] == ["source"]
        result = code.run("await tools.order({lines: [{item: 'cable'}], on: '2030-01-02'})")
        assert (result.text, result.error) == ('{"item":"cable","count":1}', None)
        assert [call.name for call in result.calls] == ["order"]
        assert "input.on: Input should be a valid date" in str(code.run("await tools.order({lines: [], on: 'soon'})"))


@dataclasses.dataclass
class Page:
    scan: bytes


class Folder(pydantic.BaseModel):
    cover: bytes
    pages: list[Page]


def test_bytes_are_standard_base64_wherever_they_are_and_are_declared_so() -> None:
    def folders() -> dict[str, Folder]:
        return {"a": Folder(cover=b"\xfb\xff", pages=[Page(b"\xff\xfe")])}

    with CodeMode([folders]) as code:
        assert code.run("await tools.folders()").text == '{"a":{"cover":"+/8=","pages":[{"scan":"//4="}]}}'
        assert '(format "base64")' in code.description


def test_scripts_that_run_at_once_share_the_clients_store_and_not_a_sessions() -> None:
    everyone = threading.Barrier(4, timeout=30)
    with CodeMode([Tool("meet", lambda _: everyone.wait())]) as code, ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: code.run(f"await tools.meet(); globalThis['sto' + 're']('k{n}', {n})"), range(4)))
        code.run("store('k0', 9)", session="other")
        total = "await tools.meet(); [0, 1, 2, 3].map(n => load('k' + n)).join()"
        assert set(pool.map(lambda _: code.run(total).text, range(4))) == {"0,1,2,3"}


def test_what_a_partial_has_bound_is_hidden_from_scripts() -> None:
    def whoami(user: str) -> str:
        return user

    with CodeMode([functools.partial(whoami, user="ann")]) as code:
        assert code.run("await tools.whoami()").text == "ann"
        assert code.run("await tools.whoami({user: 'bob'})").error


def test_sync_and_async_tools_run_at_once_in_the_callers_context() -> None:
    everyone, user = threading.Barrier(22, timeout=30), contextvars.ContextVar[str]("user")

    def blocking() -> str:
        everyone.wait()
        return user.get()

    async def waiting() -> str:
        await asyncio.to_thread(everyone.wait)
        return user.get()

    tools = [blocking, waiting, Tool("wrapped", lambda _: waiting())]
    source = (
        "[...new Set(await Promise.all([...Array(20).fill('blocking'), 'waiting', 'wrapped'].map(n => tools[n]())))]"
    )

    async def main() -> str:
        async with AsyncCodeMode(tools) as code:  # type: ignore[arg-type]
            return (await code.run(source)).text

    user.set("ann")
    with CodeMode(tools) as code:  # type: ignore[arg-type]
        assert code.run(source).text == asyncio.run(main()) == '["ann"]'


@pytest.mark.parametrize(
    ("outcome", "expected"),
    [
        (KeyError("sofa"), "KeyError: 'sofa'"),
        (ToolError("slow down", retryAfter=30), "slow down 30"),
        (ToolError("odd", retryAfter="\udc80"), "odd undefined"),
        (ValueError("\udc80"), "ValueError: ?"),
        (object(), "its result is not JSON"),
        (70 << 20, "its result is too large"),
    ],
)
def test_a_tools_failure_is_an_error_in_the_script(outcome: Any, expected: str) -> None:
    def fail() -> Any:
        if isinstance(outcome, Exception):
            raise outcome
        return "x" * outcome if isinstance(outcome, int) else outcome

    with CodeMode([fail]) as code:
        assert expected in code.run("try { await tools.fail() } catch (e) { text(e.message, e.retryAfter) }").text


def test_a_scripts_failure_is_in_the_result() -> None:
    with CodeMode(limits={"wall_time_ms": 300}) as code:
        for source, kind in [("(", "syntax"), ("throw 1", "exception"), ("await new Promise(() => {})", "stalled")]:
            assert getattr(code.run(source).error, "kind", None) == kind
        result = code.run("text('begun'); await new Promise(done => setTimeout(done, 1e6))")
        assert str(result) == "begun\nScript error:\nthe cell was stopped: it passed the wall time limit of 300ms"
        with pytest.raises(LimitExceeded):
            code.run(" " * (70 << 20))
        assert code.run("1").text == "1"


def test_output_and_calls_are_streamed_while_the_script_runs() -> None:
    printed, seen = threading.Event(), list[Any]()

    def on_output(item: str | Media) -> None:
        seen.append(item)
        printed.set()

    with CodeMode([Tool("hold", lambda _: printed.wait(30))]) as code:
        source = f"text('a'); text(await tools.hold({{n: 1}})); {SHOW_IMAGE}"
        calls = list[Any]()
        result = code.run(source, on_output=on_output, on_call=calls.append)
    assert seen == ["a", "true", Media("image", f"data:image/png;base64,{PIXEL}")]
    assert calls == result.calls and calls[0].input == {"n": 1}
    assert (result.images[0].media_type, result.images[0].data[1:4]) == ("image/png", b"PNG")


def test_the_budget_covers_output_that_comes_in_pieces() -> None:
    with CodeMode(max_output_tokens=100) as code:
        text = code.run("for (let i = 0; i < 200; i++) { text(`line ${i} `.repeat(9)); await yield_control() }").text
    assert len(text) < 1000 and "line 0 " in text and "line 199 " in text and "line 100 " not in text


def test_cancelling_a_run_cancels_its_tools() -> None:
    async def main() -> None:
        started, stopped, loop = asyncio.Semaphore(0), asyncio.Semaphore(0), asyncio.get_running_loop()

        async def waiting() -> None:
            started.release()
            try:
                await asyncio.Event().wait()
            finally:
                stopped.release()

        def blocking() -> None:
            loop.call_soon_threadsafe(started.release)
            current_call().cancelled.wait()
            loop.call_soon_threadsafe(stopped.release)

        async with AsyncCodeMode([waiting, blocking], limits={"open_cells": 2}) as code:
            for _ in range(4):
                run = asyncio.create_task(code.run("await Promise.all([tools.waiting(), tools.blocking()])"))
                await asyncio.gather(started.acquire(), started.acquire())
                run.cancel()
                await asyncio.gather(stopped.acquire(), stopped.acquire())
                assert (await code.run("1")).text == "1"

    asyncio.run(main())


def test_an_exception_in_a_callback_ends_the_run() -> None:
    with CodeMode() as code, pytest.raises(ZeroDivisionError):
        code.run("text(1); await new Promise(done => setTimeout(done, 1e6))", on_output=lambda _: 1 / 0)


def test_a_tool_that_exits_ends_the_run_and_not_the_client() -> None:
    async def leave(_: object) -> None:
        raise SystemExit

    with CodeMode([Tool("leave", leave)]) as code:
        for _ in range(2):
            with pytest.raises(SystemExit):
                code.run("await tools.leave()")
        assert code.run("'\ud800'.length").text == "1"


def test_runs_on_several_threads_get_their_own_results() -> None:

    with CodeMode([Tool("echo", lambda value: value)]) as code, ThreadPoolExecutor(8) as pool:
        texts = pool.map(lambda n: code.run(f"await tools.echo({n})").text, range(100))
        assert list(texts) == [str(n) for n in range(100)]


def test_mistakes_in_the_arguments_are_named() -> None:
    def lock_of(thread: threading.Thread) -> None: ...

    async def is_large(arguments: Any) -> None: ...

    with pytest.raises(TypeError, match="unknown option 'rule'"):
        CodeMode(rule=[])  # type: ignore[call-arg]
    with pytest.raises(TypeError, match="has no name"):
        tool(lambda: 1)
    with pytest.raises(TypeError, match=r"cannot make a tool of .*lock_of.*Thread"):
        tool(lock_of)
    with pytest.raises(TypeError, match="must be a plain function"):
        tool(order, ask=is_large)  # type: ignore[arg-type]
    with pytest.raises(ValueError, match="set up a private host"):
        CodeMode(server="http://127.0.0.1:1", rules=[{"tools": "*", "then": "deny"}])
    with pytest.raises(ValueError, match="tls needs a server"):
        CodeMode(tls={})


def test_long_numbers_and_modules_reach_a_script_and_an_approval_marks_undeclared_keys() -> None:
    long = 2**70 + 1
    schema = {"type": "object", "properties": {"id": {"type": "integer"}}}
    seen: list[Any] = []
    find = Tool("find", lambda _: {"id": long, "etag": "x"}, "", {})
    remove = Tool("remove", seen.append, "", schema, ask=True)
    modules = {"math": "export const next = (n) => n + 1"}
    with CodeMode([find, remove], modules=modules, store={"n": long}) as code:
        assert "modules: math" in code.description
        result = code.run(
            "import {next} from 'math'; store('n', next(load('n'))); await tools.remove(await tools.find())"
        )
        assert result.paused
        (call,) = result.paused.calls
        assert (call.input["id"], call.undeclared_keys) == (long, ["input.etag"])
        assert not code.resume(result.paused.token, approve=[call.id]).error
        assert (seen[0]["id"], code.store) == (long, {"n": long + 1})


def test_a_corrected_script_reuses_its_own_calls_or_none() -> None:
    mailed: list[str] = []
    meeting = threading.Barrier(2)

    def mail(to: str) -> None:
        mailed.append(to)

    def meet() -> None:
        meeting.wait(30)

    def script(to: str, rest: str) -> str:
        return f"await tools.mail({{to: '{to}'}}); {rest}"

    with CodeMode([mail, meet]) as code, ThreadPoolExecutor() as pool:
        failing = pool.submit(code.run, script("a", "await tools.meet(); oops()"))
        later = pool.submit(code.run, "await tools.meet(); await tools.meet()")
        assert "reuseFinishedCalls()" in str(failing.result())
        meeting.wait(30)
        later.result()
        assert not code.run("reuseFinishedCalls();" + script("a", "")).error
        assert mailed == ["a"]

        list(pool.map(code.run, [script(to, "await tools.meet(); oops()") for to in "bc"]))
        for to in "bc":
            assert "no finished calls" in str(code.run("reuseFinishedCalls();" + script(to, "")))
        assert sorted(mailed) == ["a", "b", "c"]
