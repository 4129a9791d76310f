import os
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any

import pytest

from cellhost import CodeMode, ConnectionLost, NotAllowed, StartError, Tool, current_call
from conftest import PEERS, ending, hosts_of, serving

PROGRAM = "import cellhost; code = cellhost.CodeMode(); print(code.run('1'), flush=True); input()"


@pytest.mark.parametrize("is_killed", [False, True])
def test_the_private_host_ends_with_a_program_that_does_not_close_it(is_killed: bool, tmp_path_factory: Any) -> None:
    folder = tmp_path_factory.mktemp("t")
    pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(
        [sys.executable, "-c", PROGRAM], env={**os.environ, "TMPDIR": str(folder)}, **pipes
    ) as program:
        assert program.stdout and program.stdout.readline() == b"1\n"
        [private] = folder.iterdir()
        assert private.stat().st_mode & 0o777 == 0o700
        [host] = hosts_of(program.pid)
        with ending(host):
            if is_killed:
                program.kill()
            assert program.communicate(b"\n")[1] == b""
    assert not private.exists()


def test_a_host_that_dies_is_started_again_with_the_store() -> None:
    others = set(hosts_of(os.getpid()))

    def kill_host(_: object = None) -> None:
        [host] = set(hosts_of(os.getpid())) - others
        os.kill(host, signal.SIGKILL)

    def crash(_: object) -> None:
        kill_host()
        current_call().cancelled.wait()

    with CodeMode([Tool("crash", crash)], store={"n": 1}) as code:
        for expected in ("2", "3", "4"):
            assert code.run("store('n', load('n') + 1); load('n')").text == expected
            kill_host()
        with pytest.raises(ConnectionLost):
            code.run("await tools.crash()")
        assert code.run("load('n')").text == "4"


FORKING = """
import os, cellhost

def blocking() -> int: return 1
async def waiting() -> int: return 2

def run(code):
    try:
        print(code.run("await tools.blocking() + await tools.waiting()"), flush=True)
    except cellhost.CellhostError as error:
        print(error, flush=True)

parents = cellhost.CodeMode([blocking, waiting])
run(parents)
if os.fork():
    os.wait()
    run(parents)
else:
    run(parents)
    run(cellhost.CodeMode([blocking, waiting]))
"""


def test_a_forked_child_needs_a_client_of_its_own_and_leaves_its_parents_alone() -> None:
    lines = subprocess.check_output([sys.executable, "-c", FORKING], text=True).splitlines()
    assert lines == ["3", "this client was first used before a fork; make a new one in this process", "3", "3"]


def test_a_host_that_cannot_start_says_why() -> None:
    with pytest.raises(StartError, match="when"):
        CodeMode(rules=[{"tools": "*", "when": "((", "then": "allow"}]).run("1")


def test_a_server_with_tls_takes_a_token_or_a_certificate(tmp_path: Path) -> None:
    subprocess.run([PEERS / "make-certificates", tmp_path], check=True)
    (tmp_path / "tokens").write_text(f"me {'a' * 32}")
    files = {"token-file": "tokens", "tls-cert": "server.pem", "tls-key": "server.key", "tls-client-ca": "ca.pem"}
    with serving(*(f"--{flag}={tmp_path / name}" for flag, name in files.items())) as url:
        server, ca = f"https://localhost:{url.rpartition(':')[2]}", tmp_path / "ca.pem"
        assert CodeMode(server=server, tls={"ca": ca}, token="a" * 32).run("1").text == "1"
        certified = CodeMode(
            server=server, tls={"ca": ca, "cert": tmp_path / "client.pem", "key": tmp_path / "client.key"}
        )
        assert certified.run("2").text == "2"
        with pytest.raises(NotAllowed) as caught:
            CodeMode(server=server, tls={"ca": ca}, token="b" * 32).run("1")
        assert caught.value.code == "UNAUTHENTICATED" and caught.value.reason
        with pytest.raises(ConnectionLost):
            CodeMode(server=server, token="a" * 32).run("1")


FORKING_MIDWAY = """
import os, threading, cellhost

begun, forked = threading.Event(), threading.Event()

def hold() -> int:
    begun.set()
    return int(forked.wait())

busy = cellhost.CodeMode([hold])
thread = threading.Thread(target=lambda: print(busy.run("await tools.hold()"), flush=True))
thread.start()
begun.wait()
if not os.fork():
    print(cellhost.CodeMode([hold]).run("6 * 7"), flush=True)
    os._exit(0)
print(os.wait()[1], flush=True)
forked.set()
"""


def test_a_child_that_is_forked_during_a_script_can_make_a_client() -> None:
    assert subprocess.check_output([sys.executable, "-c", FORKING_MIDWAY], text=True).split() == ["42", "0", "1"]


def test_a_proxy_does_not_capture_a_host_on_this_machine() -> None:
    with serving() as url:
        program = f"import cellhost; print(cellhost.CodeMode(server={url!r}).run('1'))"
        environment = {"http_proxy": "http://127.0.0.1:1"}
        assert subprocess.check_output([sys.executable, "-c", program], text=True, env=environment) == "1\n"
