"""A private host: a child process, on a socket that only this user can reach."""

import contextlib
import json
import logging
import os
import subprocess
import threading
from collections import deque
from pathlib import Path
from typing import IO

from ._errors import StartError
from ._options import HostOptions

_log = logging.getLogger("cellhost")
_START_SECONDS = 60
_STOP_SECONDS = 5


def find_binary() -> str:
    binary = os.environ.get("CELLHOST_BINARY") or str(Path(__file__).with_name("cellhost"))
    if not os.environ.get("CELLHOST_BINARY") and not os.path.exists(binary):
        raise StartError(
            "This package has no cellhost binary for your system, so start the container with "
            '`docker compose -f deploy/compose.yaml up` and pass server="http://127.0.0.1:50051" and its token.'
        )
    return binary


class PrivateHost:
    def __init__(self, options: HostOptions):
        command = [find_binary(), "private-host", str(os.getpid()), *options.get("host_args", ())]
        setup = json.dumps({"mcpServers": options.get("mcp_servers"), "rules": options.get("rules")}, default=os.fspath)
        # Those variables are meant for a shared host, and would give this one its ports and tokens.
        environment = {name: value for name, value in os.environ.items() if not name.startswith("CELLHOST_")}
        environment["CELLHOST_LOG"] = "warn"
        # A URL may hold a password, and every user can read a command line.
        if ledger := options.get("ledger"):
            environment["CELLHOST_LEDGER"] = os.fspath(ledger)
        pipe = subprocess.PIPE
        try:
            # It has a session of its own, because Ctrl-C is for the program, which may catch it and go on.
            self._process = subprocess.Popen(
                command, stdin=pipe, stdout=pipe, stderr=pipe, env=environment, start_new_session=True
            )
        except OSError as error:
            raise StartError(f"cannot run {command[0]}: {error}") from error
        self.url = self._await_url(setup)

    def _await_url(self, setup: str) -> str:
        process, last_lines = self._process, deque[str](maxlen=20)
        assert process.stdin and process.stdout and process.stderr
        relay = threading.Thread(target=_relay, args=(process.stderr, last_lines), name="cellhost-log", daemon=True)
        relay.start()
        watchdog = threading.Timer(_START_SECONDS, process.kill)
        watchdog.start()
        url = ""
        try:
            with contextlib.suppress(BrokenPipeError), process.stdin, process.stdout:
                process.stdin.write(f"{setup}\n".encode())
                process.stdin.flush()
                url = process.stdout.readline().decode().strip()
        finally:
            watchdog.cancel()
            if not url:
                self.stop()
        if not url:
            relay.join(_STOP_SECONDS)
            raise StartError("\n".join(["the host did not start", *last_lines]))
        return url

    def is_running(self, patience: float = 0) -> bool:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(patience)
        return self._process.returncode is None

    def stop(self) -> None:
        self._process.terminate()
        if self.is_running(patience=_STOP_SECONDS):
            self._process.kill()
            self._process.wait()


def _relay(log: IO[bytes], last_lines: deque[str]) -> None:
    with log:
        while line := log.readline(1 << 16):
            text = line.decode(errors="replace").rstrip()
            last_lines.append(text)
            is_trouble = not {"WARN", "ERROR"}.isdisjoint(text.split(maxsplit=2)[:2])
            _log.log(logging.WARNING if is_trouble else logging.DEBUG, "%s", text)
