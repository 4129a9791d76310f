"""One table of scenarios, for both plain clients and all four adapters. Each runs as two workers of a web server."""

import json
import os
import shutil
import subprocess
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import pytest

from conftest import PEERS

sys.path.append(str(PEERS))
import mcp_server

PROJECT = Path(os.environ["PROJECT"])
ADAPTERS = ["pydantic-ai", "openai", "langchain", "ai"]
ALWAYS, NEVER = "yes for the rest of the script", "no for the rest of the script"
COUNT = "store('n', (load('n') ?? 0) + 1); text(`n=${load('n')};`)"
Json = dict[str, Any]


@dataclass
class Step:
    """A request: a script for the model to run, or the answers to what waits. The workers take turns."""

    does: str | list[str]
    waiting: list[Any] = field(default_factory=list)
    """The inputs of the calls that then wait."""
    says: str = ""
    effects: list[str] = field(default_factory=list)
    failed: bool = False
    user: str = "ann"
    repeats: bool = False
    """It is sent with the state that the user's last request was sent with."""
    twice: bool = False
    """It is sent to both workers at once."""
    after_restart: bool = False


def paying(*amounts: int) -> str:
    return f"for (const amount of {list(amounts)}) text(await tools.pay({{amount}}).catch(e => e.delivery))"


def amounts(*values: int) -> list[Json]:
    return [{"amount": value} for value in values]


SCENARIOS = {
    "a store follows its conversation": [
        Step(COUNT, says="n=1;"),
        Step(COUNT, says="n=2;"),
        Step(COUNT, says="n=1;", user="bob"),
        Step(COUNT, says="n=3;", after_restart=True),
    ],
    "a failed script is a failure, and its store is kept": [
        Step(f"{COUNT}; throw new Error('boom')", says="boom", failed=True),
        Step(COUNT, says="n=2;"),
    ],
    "a script goes on after a pause and a restart": [
        Step(f"await tools.note({{what: 'a'}}); {COUNT}; {paying(1)}", amounts(1), effects=["a"]),
        Step(["yes"], says="paid 1", effects=["paid 1"], after_restart=True),
        Step(COUNT, says="n=2;"),
    ],
    "two users with the same call id": [
        Step(paying(1), amounts(1)),
        Step(paying(2), amounts(2), user="bob"),
        Step(["yes"], says="paid 1", effects=["paid 1"]),
        Step(["no"], says="not_sent", user="bob"),
    ],
    "a double click": [Step(paying(1), amounts(1)), Step(["yes"], says="paid 1", effects=["paid 1"], twice=True)],
    "a repeated yes does not answer the next pause": [
        Step(paying(1, 9000), amounts(1)),
        Step(["yes"], amounts(9000), effects=["paid 1"]),
        Step(["yes"], amounts(9000), repeats=True),
        Step(["no"], says="paid 1\nnot_sent"),
    ],
    "a late yes does not undo a no": [
        Step(paying(1), amounts(1)),
        Step(["no"], says="not_sent"),
        Step(["yes"], says="not_sent", repeats=True),
    ],
    "each call is answered by itself": [
        Step("(await Promise.all([1, 2].map(amount => tools.pay({amount}).catch(() => 'no')))).join()", amounts(1, 2)),
        Step(["no", "yes"], says="no,paid 2", effects=["paid 2"]),
    ],
    "an approved call is made though a no ends the script": [
        Step("await Promise.all([1, 2, 3].map(amount => tools.pay({amount})))", amounts(1, 2, 3)),
        Step(["no", "yes", "no"], says='tools.pay({"amount":2}): succeeded', failed=True, effects=["paid 2"]),
    ],
    "an uncaught no lists the calls that were made": [
        Step("await tools.note({what: 'a'}); await tools.pay({amount: 1})", amounts(1), effects=["a"]),
        Step(["no"], says='tools.note({"what":"a"}): succeeded', failed=True),
    ],
    "a yes for the rest of the script": [
        Step(paying(1, 2, 3), amounts(1)),
        Step([ALWAYS], says="paid 3", effects=["paid 1", "paid 2", "paid 3"]),
        Step(paying(4), amounts(4)),
    ],
    "a no for the rest of the script": [
        Step(f"{paying(1, 2)}; await tools.billing__refund({{amount: 3}}); {paying(4)}", amounts(1)),
        Step([NEVER], amounts(3)),
        Step(["yes"], says="not_sent\nnot_sent\nnot_sent", effects=['refund {"amount": 3}']),
    ],
    "a lasting yes covers one MCP tool": [
        Step(
            "for (const amount of [1, 2]) await tools.billing__refund({amount}); await tools.billing__balance({})",
            amounts(1),
        ),
        Step([ALWAYS], [{}], effects=['refund {"amount": 1}', 'refund {"amount": 2}']),
    ],
    "results arrive as they are declared": [
        Step("[typeof await tools.digits({}), atob(await tools.blob({})).charCodeAt(1)].join()", says="string,255"),
    ],
}


class Worker:
    def __init__(self, kind: str, options: Json):
        is_node = kind in ("typescript", "ai")
        start = ["node", "test/worker.mjs"] if is_node else [sys.executable, str(Path(__file__).with_name("worker.py"))]
        pipe, self._command = subprocess.PIPE, [*start, kind, json.dumps(options)]
        self._process: Any = subprocess.Popen(self._command, stdin=pipe, stdout=pipe, text=True, cwd=PROJECT)
        self._is_ready = False

    def send(self, request: Json) -> None:
        self._is_ready = self._is_ready or self.receive() == {}
        print(json.dumps(request), file=self._process.stdin, flush=True)

    def receive(self) -> Json:
        return dict(json.loads(self._process.stdout.readline()))

    def ask(self, **request: Any) -> Json:
        self.send(request)
        return self.receive()

    def stop(self) -> None:
        with self._process:
            self._process.kill()


class Site:
    def __init__(self, kind: str, folder: Path, **options: Any):
        self.kind, self.folder, self._seen = kind, folder, 0
        (folder / "effects").touch()
        billing = {"command": sys.executable, "args": [str(PEERS / "mcp_server.py"), str(folder / "effects")]}
        self._options = {
            "folder": str(folder),
            "ledger": str(folder / "ledger.db"),
            "mcp_servers": {"billing": billing},
        }
        self._options |= {"rules": [{"tools": "billing/*", "then": "ask"}], **options}
        self.workers = [Worker(kind, self._options) for _ in range(2)]

    def restart(self) -> None:
        self.workers[0].stop()
        self.workers[0] = Worker(self.kind, self._options)

    def new_effects(self) -> list[str]:
        lines = (self.folder / "effects").read_text().splitlines()
        new, self._seen = lines[self._seen :], len(lines)
        return new

    def stop(self) -> None:
        for worker in self.workers:
            worker.stop()


@pytest.fixture(scope="module", params=["python", "typescript", *ADAPTERS])
def site(request: Any, tmp_path_factory: Any) -> Iterator[Site]:
    made = Site(request.param, tmp_path_factory.mktemp("site"))
    yield made
    made.stop()


@pytest.mark.parametrize("name", SCENARIOS)
def test_scenario(site: Site, name: str) -> None:
    site.new_effects()
    sent: dict[str, Any] = {}
    latest: dict[str, Json] = {}
    for step in SCENARIOS[name]:
        site.workers.reverse()
        if step.after_restart:
            site.restart()
        last = latest.get(step.user, {})
        if not step.repeats:
            sent[step.user] = last
        request: Json = {"state": sent[step.user].get("state"), "source": step.does}
        if isinstance(step.does, list):
            # Calls that wait together may be listed in any order.
            places = [sorted(sent[step.user]["waiting"], key=str).index(each) for each in sent[step.user]["waiting"]]
            request = {"state": request["state"], "answers": [step.does[place] for place in places]}
        workers = site.workers[: 2 if step.twice else 1]
        for worker in workers:
            worker.send(request)
        for reply in [worker.receive() for worker in workers]:
            assert "raised" not in reply, (step, reply["raised"])
            assert sorted((each[1] for each in reply["waiting"]), key=str) == step.waiting, (step, reply.get("text"))
            assert step.waiting or (step.says in reply["text"], reply["failed"]) == (True, step.failed), reply["text"]
            assert "pause1." not in reply.get("model_saw", "")
            latest[step.user] = reply
        assert site.new_effects() == step.effects


def test_output_is_streamed_and_the_model_is_told_which_tools_ask(site: Site) -> None:
    reply = site.workers[0].ask(source="text('a'); text('b')")
    assert reply["streamed"] == ["a", "b"]
    assert "throw if it is declined: pay, billing__balance, billing__refund.\n" in reply["description"]


def test_a_resumed_script_is_finished_after_its_request_is_cancelled(site: Site) -> None:
    state = site.workers[0].ask(source=f"{paying(1)}; await tools.note({{what: 'after'}})")["state"]
    site.new_effects()
    first = site.workers[0].ask(state=state, answers=["yes"], hangs_up=site.kind in ADAPTERS)
    assert ("raised" in first) == (site.kind in ADAPTERS)
    assert site.workers[1].ask(state=state, answers=["yes"])["text"] == "paid 1"
    assert site.new_effects() == ["paid 1", "after"]


class Gate(BaseHTTPRequestHandler):
    """The billing server over HTTP. It says whose key each call came with."""

    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        whose = {"result": {"content": [{"type": "text", "text": self.headers["x-key"].partition("'")[0]}]}}
        is_call = request["method"] == "tools/call"
        reply = whose if is_call else mcp_server.answer(request["method"], request.get("params", {}))
        body = json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply}).encode() if "id" in request else b""
        self.send_response(200 if body else 202)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_: Any, **__: Any) -> None:
        pass


@pytest.mark.parametrize("kind", ["python", "typescript", *ADAPTERS])
def test_an_app_names_its_sessions_and_each_user_has_credentials(kind: str, tmp_path: Path) -> None:
    with ThreadingHTTPServer(("127.0.0.1", 0), Gate) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        entry = {"url": f"http://127.0.0.1:{server.server_port}/mcp", "headers": {"x-key": "${credential:key}"}}
        site = Site(kind, tmp_path, has_users=True, mcp_servers={"billing": entry})
        one, other = site.workers
        try:
            texts = [one.ask(user=user, source=COUNT)["text"][:4] for user in ("ann", "bob", "ann")]
            assert texts == ["n=1;", "n=1;", "n=2;"]
            for user in ("ann", "bob"):
                paused = one.ask(user=user, source="content((await tools.billing__refund({})).content)")
                assert (paused.get("raised") or paused["waiting"]) == [["billing/refund", {}]]
                is_per_request = kind in ("pydantic-ai", "ai")
                assert ("billing__refund(" if is_per_request else "finds: billing.") in paused["description"]
                assert "another session" in other.ask(user="eve", state=paused["state"], answers=["yes"])["text"]
                assert other.ask(user=user, state=paused["state"], answers=["yes"])["text"] == user
            if kind in ADAPTERS:
                assert "must return the name" in one.ask(user="None/undefined", source=COUNT)["raised"]
        finally:
            site.stop()
            server.shutdown()


@pytest.mark.parametrize("kind", ADAPTERS)
def test_a_pause_of_the_last_release_resumes_once(kind: str, tmp_path: Path) -> None:
    """Its script had stored 7 in the script before, had made a call, and was to pay 1 and then 2."""
    state = json.loads((PROJECT / "adapter-pauses-v1.json").read_text())[kind]
    shutil.copy(PROJECT / "langchain-pause-v1.sqlite", tmp_path / "checkpoints.db")
    site = Site(kind, tmp_path)
    try:
        replies = [worker.ask(state=state, answers=["yes"]) for worker in site.workers]
        assert [reply.get("raised") or reply["waiting"] for reply in replies] == [[["pay", {"amount": 2}]]] * 2
        ended = site.workers[0].ask(state=replies[1]["state"], answers=["yes"])
        assert (ended["text"], site.new_effects()) == ("before 7\npaid 1\npaid 2", ["paid 1", "paid 2"])
        # With the OpenAI SDK, a store lasted for only one run.
        assert kind == "openai" or site.workers[1].ask(state=ended["state"], source="load('kept')")["text"] == "7"
    finally:
        site.stop()
