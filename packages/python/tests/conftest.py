import contextlib
import os
import select
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

PEERS = Path(__file__).parents[2] / "peers"
PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
SHOW_IMAGE = f"image('data:image/png;base64,{PIXEL}')"


@contextlib.contextmanager
def serving(*flags: str | Path, listen: str = "grpc://127.0.0.1:0") -> Iterator[str]:
    """A host that the package did not start, by the command that the package installed."""
    command = [Path(sys.executable).with_name("cellhost"), "serve", "--log", "error", "--listen", listen, *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as host:
        assert host.stdout
        try:
            yield host.stdout.readline().strip()
        finally:
            host.kill()


def hosts_of(parent: int) -> list[int]:
    found = subprocess.run(
        ["pgrep", "-P", str(parent), "-f", "private-host"], capture_output=True, text=True, check=False
    )
    return [int(pid) for pid in found.stdout.split()]


@contextlib.contextmanager
def ending(pid: int) -> Iterator[None]:
    """Waits after the block until the process has ended."""
    handle = os.pidfd_open(pid)
    yield
    assert select.select([handle], [], [], 30)[0]
    os.close(handle)


class Billing:
    def __init__(self, folder: Path):
        self._calls = folder / "calls"
        self._calls.touch()
        self.servers = {
            "billing": {"command": sys.executable, "args": [str(PEERS / "mcp_server.py"), str(self._calls)]}
        }

    def calls(self) -> list[str]:
        return self._calls.read_text().splitlines()


@pytest.fixture
def billing(tmp_path: Path) -> Billing:
    return Billing(tmp_path)


@pytest.fixture
def model(tmp_path: Path, monkeypatch: Any) -> Iterator[None]:
    """Points Codex and OpenAI's clients at the mock model."""
    home = tmp_path / "codex"
    home.mkdir()
    command: list[str | Path] = [sys.executable, PEERS / "model.py", home]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as mock:
        assert mock.stdout
        settings = {"OPENAI_BASE_URL": mock.stdout.readline().strip(), "OPENAI_API_KEY": "none", "OPENAI_MODEL": "mock"}
        settings |= {"CODEX_HOME": str(home), "HOME": str(home), "OPENAI_AGENTS_DISABLE_TRACING": "1"}
        for name, value in settings.items():
            monkeypatch.setenv(name, value)
        yield
