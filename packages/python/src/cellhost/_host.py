"""A private host: `cellhost serve` as a child process, on a socket that only this user can reach."""

import contextlib
import json
import logging
import os
import shutil
import subprocess
import tempfile
import threading
from collections import deque
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO

from ._errors import StartError
from ._options import HostOptions, Rule

_log = logging.getLogger("cellhost")
_LONGEST_FOLDER = 70  # A socket's whole path must fit in 108 bytes.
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
        binary = find_binary()
        parent = tempfile.gettempdir()
        self._folder = Path(tempfile.mkdtemp(prefix="cellhost-", dir=parent if _suits_a_socket(parent) else "/tmp"))
        self.url = f"grpc+unix://{self._folder}/socket"
        try:
            self._start([binary, "serve", "--listen", self.url, "--parent-pid", str(os.getpid())], options)
        except BaseException:
            shutil.rmtree(self._folder, ignore_errors=True)
            raise

    def _start(self, command: list[str], options: HostOptions) -> None:
        files = {flag: self._folder / flag.lstrip("-") for flag in ("--config", "--mcp-config")}
        servers = options.get("mcp_servers")
        if isinstance(servers, str | os.PathLike):
            command += ["--mcp-config", os.fspath(servers)]
        elif isinstance(servers, Mapping):
            files["--mcp-config"].write_text(json.dumps({"mcpServers": servers}, default=os.fspath), "utf-8")
        if rules := options.get("rules"):
            files["--config"].write_text(_toml(rules), "utf-8")
        command += [word for flag, file in files.items() if file.exists() for word in (flag, str(file))]
        # Those variables are meant for a shared host, and would give this one its ports and tokens.
        environment = {name: value for name, value in os.environ.items() if not name.startswith("CELLHOST_")}
        # A URL may hold a password, and every user can read a command line.
        if ledger := options.get("ledger"):
            environment["CELLHOST_LEDGER"] = os.fspath(ledger)
        try:
            self._process = subprocess.Popen(
                [*command, *options.get("host_args", ())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                env={**environment, "CELLHOST_LOG": "warn"},
                # Ctrl-C is for the program, which may catch it and go on.
                start_new_session=True,
            )
        except OSError as error:
            raise StartError(f"cannot run {command[0]}: {error}") from error
        self._await_ready()
        # They may hold secrets, and the host removes the folder at its end only if nothing else is in it.
        for file in files.values():
            file.unlink(missing_ok=True)

    def _await_ready(self) -> None:
        process, last_lines = self._process, deque[str](maxlen=20)
        assert process.stdout and process.stderr
        relay = threading.Thread(target=_relay, args=(process.stderr, last_lines), name="cellhost-log", daemon=True)
        relay.start()
        watchdog = threading.Timer(_START_SECONDS, process.kill)
        watchdog.start()
        is_ready = False
        try:
            with process.stdout:
                is_ready = bool(process.stdout.readline())
        finally:
            watchdog.cancel()
            if not is_ready:
                self.stop()
        if not is_ready:
            relay.join(_STOP_SECONDS)
            raise StartError("\n".join(["the host did not start", *last_lines]))

    def is_running(self, patience: float = 0) -> bool:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(patience)
        return self._process.returncode is None

    def stop(self) -> None:
        self._process.terminate()
        if self.is_running(patience=_STOP_SECONDS):
            self._process.kill()
            self._process.wait()
        shutil.rmtree(self._folder, ignore_errors=True)


def _suits_a_socket(folder: str) -> bool:
    """Whether a socket in the folder has a path that fits, and that needs no escapes in a URL."""
    return len(folder) <= _LONGEST_FOLDER and folder.isascii() and all(c.isalnum() or c in "/._-" for c in folder)


def _relay(log: IO[bytes], last_lines: deque[str]) -> None:
    with log:
        while line := log.readline(1 << 16):
            text = line.decode(errors="replace").rstrip()
            last_lines.append(text)
            is_trouble = not {"WARN", "ERROR"}.isdisjoint(text.split(maxsplit=2)[:2])
            _log.log(logging.WARNING if is_trouble else logging.DEBUG, "%s", text)


def _toml(rules: Sequence[Rule]) -> str:
    def quote(value: object) -> str:
        # A JSON string is a TOML string, except that TOML wants this one character escaped too.
        return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")

    return "".join(
        "[[rules]]\n" + "".join(f"{quote(key)} = {quote(value)}\n" for key, value in rule.items()) for rule in rules
    )
