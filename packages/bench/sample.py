"""One sample of one contender, for speed.py. Each contender imports what it needs, because that is timed too."""

import json
import sys
import time
from collections.abc import Callable
from typing import Any

Runs = tuple[Callable[[], Any], Callable[[], Any]]
"""One runs a trivial script, and one a script that makes 200 calls in a row. They return 42 and 200."""

TRIVIAL = "text(6 * 7)"
CALLS = "let n = 0; while (n < 200) n = await tools.add({n}); text(n)"


def add(n: int) -> int:
    return n + 1


def start_host() -> tuple[Any, Any, Any, Any]:
    """Returns the generated messages, the generated stub, the arguments of a channel and the first request."""
    import os
    import subprocess
    import tempfile

    sys.path.insert(0, sys.argv[2])
    from cellhost.v1 import cell_service_pb2 as pb  # type: ignore[import-not-found]
    from cellhost.v1 import cell_service_pb2_grpc as rpc

    socket = f"{tempfile.mkdtemp()}/socket"
    command = [sys.argv[3], "serve", "--log=warn", f"--listen=grpc+unix://{socket}", f"--parent-pid={os.getpid()}"]
    output = subprocess.Popen(command, stdout=subprocess.PIPE).stdout
    assert output and output.readline()
    schema = json.dumps({"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]})
    opening = pb.SessionRequest(open={"tools": [{"name": "add", "input_schema_json": schema}]})
    return pb, rpc.CellServiceStub, (f"unix:{socket}", [("grpc.default_authority", "localhost")]), opening


def answer(call: Any) -> dict[str, str]:
    return {"invocation_id": call.invocation_id, "output_json": json.dumps(add(**json.loads(call.input_json)))}


def stubs() -> Runs:
    """The least that works: one session, no validation, and each call answered on the thread that reads."""
    import queue

    import grpc

    pb, stub, address, opening = start_host()
    requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
    requests.put(opening)
    responses = stub(grpc.insecure_channel(*address)).Session(iter(requests.get, None))

    def run(source: str) -> Any:
        requests.put(pb.SessionRequest(execute={"source": source}))
        for response in responses:
            if response.HasField("outcome"):
                return response.outcome.content[0].text
            if response.HasField("tool_call"):
                requests.put(pb.SessionRequest(tool_result=answer(response.tool_call)))

    return lambda: run(TRIVIAL), lambda: run(CALLS)


def stubs_async() -> Runs:
    """The same with grpc.aio."""
    import asyncio

    import grpc

    pb, stub, address, opening = start_host()

    async def connect() -> Any:
        channel = grpc.aio.insecure_channel(*address)
        session = stub(channel).Session()
        await session.write(opening)
        return channel, session

    wait = asyncio.new_event_loop().run_until_complete
    connection = wait(connect())

    async def run(source: str) -> Any:
        session = connection[1]
        await session.write(pb.SessionRequest(execute={"source": source}))
        while not (response := await session.read()).HasField("outcome"):
            if response.HasField("tool_call"):
                await session.write(pb.SessionRequest(tool_result=answer(response.tool_call)))
        return response.outcome.content[0].text

    return lambda: wait(run(TRIVIAL)), lambda: wait(run(CALLS))


def package() -> Runs:
    from cellhost import CodeMode

    code = CodeMode([add])
    return lambda: code.run(TRIVIAL).text, lambda: code.run(CALLS).text


def package_async() -> Runs:
    import asyncio

    from cellhost import AsyncCodeMode

    async def add(n: int) -> int:
        return n + 1

    code, wait = AsyncCodeMode([add]), asyncio.new_event_loop().run_until_complete
    return lambda: wait(code.run(TRIVIAL)).text, lambda: wait(code.run(CALLS)).text


def monty() -> Runs:
    import atexit
    import contextlib

    from pydantic_monty import Monty

    stack = contextlib.ExitStack()
    atexit.register(stack.close)
    session = stack.enter_context(stack.enter_context(Monty()).checkout())
    calls = "n = 0\nwhile n < 200: n = add(n)\nn"
    return lambda: session.feed_run("6 * 7"), lambda: session.feed_run(calls, external_lookup={"add": add})


def median_ms(run: Callable[[], Any], expected: int, times: int) -> float:
    spans: list[float] = []
    for _ in range(times):
        began = clock()
        printed = run()
        spans.append(1000 * (clock() - began))
        assert int(printed) == expected
    return sorted(spans)[times // 2]


clock = getattr(time, sys.argv[4])
began = clock()
trivial, calls = globals()[sys.argv[1]]()
assert int(trivial()) == 42
print(json.dumps([1000 * (clock() - began), median_ms(trivial, 42, 300), median_ms(calls, 200, 3)]))
