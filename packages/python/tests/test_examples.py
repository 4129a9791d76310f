"""Runs the examples, and the snippets of the README and the packages' pages.

$PROJECT is a copy of examples/typescript with the npm package installed.
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from conftest import Billing, serving

ROOT = Path(__file__).parents[3]
PROJECT = Path(os.environ["PROJECT"])
SCRIPT = "text(await tools.stock({item: 'cable'})); text(await tools.refund({order: 17, amount: 5}))"
PAGES = ["README.md", "docs/python.md", "docs/typescript.md", "packages/python/README.md", "packages/node/README.md"]

pytestmark = pytest.mark.usefixtures("model")


def output_of(*command: str | Path, typed: str = "", folder: Path = PROJECT) -> str:
    done = subprocess.run(command, input=typed, capture_output=True, text=True, cwd=folder, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


def example(name: str, *arguments: str | Path, typed: str = "") -> str:
    start: list[str | Path] = (
        [sys.executable, ROOT / "examples/python" / name] if name.endswith(".py") else ["node", name]
    )
    return output_of(*start, *arguments, typed=typed)


def snippets(page: str, *languages: str) -> list[tuple[str, str, str | None]]:
    """Each block's language, text and output. The output is a block without a language that follows at once."""
    blocks = re.finditer(
        r"^```(\w+)\n(.*?)^```\n(?:```\n(.*?)^```\n)?", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL
    )
    return [(block[1], block[2], block[3]) for block in blocks if block[1] in languages]


def test_the_plain_agent_answers() -> None:
    steps = [{"exec": "store('n', await tools.stock({item: 'cable'}))"}, {"exec": "load('n') + 2"}]
    assert example("agent.py", json.dumps(steps)) == "42\n"


@pytest.mark.parametrize("name", ["with_pydantic_ai.py", "with_openai_agents.py", "with_langchain.py", "with-ai.ts"])
def test_each_frameworks_agent_asks_before_a_refund(name: str) -> None:
    output = example(name, json.dumps([{"exec": SCRIPT}]), typed="y\n")
    assert re.fullmatch(r"Allow refund .*17.*\? 40\nrefunded \$5.00 for order 17\n", output)


@pytest.mark.parametrize(("first", "second"), [("approval.py", "approval.ts"), ("approval.ts", "approval.py")])
def test_an_approval_outlives_its_process_and_its_language(first: str, second: str, tmp_path: Path) -> None:
    for command, ending in [("approve", "refunded $1249.00"), ("decline", "not approved")]:
        assert "needs an approval" in example(first, "start", tmp_path / "paused")
        output = example(second, command, tmp_path / "paused")
        assert output.startswith("monitors in stock: 0\n") and ending in output


@pytest.mark.parametrize("name", ["support_bot.py", "support-bot.ts"])
def test_the_support_bot_remembers_and_asks(name: str) -> None:
    example(name, "ann", "hello")
    assert example(name, "ann", "again").startswith("hello+again\n")
    output = example(name, "ann", json.dumps([{"exec": SCRIPT}]), typed="y\n")
    assert output.startswith("Allow refund") and "refunded $5.00" in output


@pytest.mark.parametrize("page", PAGES)
def test_the_snippets_print_what_the_page_shows(page: str, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("PATH", f"{Path(os.environ['CODEX']).parent}:{os.environ['PATH']}")
    found = snippets(page, "python", "ts")
    assert found
    for number, (language, text, expected) in enumerate(found):
        # They stay in the project, where the type checkers find them.
        file = PROJECT / f"snippet_{PAGES.index(page)}_{number}.{'py' if language == 'python' else 'ts'}"
        file.write_text(text)
        output = output_of(sys.executable if language == "python" else "node", file)
        assert output == expected or (expected is None and output)


def test_the_readmes_mcp_config_starts_a_server(billing: Billing, tmp_path: Path) -> None:
    [(_, text, _)] = snippets("README.md", "json")
    (tmp_path / "servers.json").write_text(json.dumps({"mcpServers": billing.servers}))
    entry = json.loads(text.replace("/path/to", str(tmp_path)))["mcpServers"]["code"]
    hello = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}}
    call = {"name": "exec", "arguments": {"source": "await tools.billing__balance({})"}}
    messages = [{"id": 1, "method": "initialize", "params": hello}, {"id": 2, "method": "tools/call", "params": call}]
    typed = "".join(json.dumps({"jsonrpc": "2.0", **message}) + "\n" for message in messages)
    [wheel] = (ROOT / "target/packages").glob("*.whl")
    for command in [[entry["command"]], ["npx", "--no", "cellhost"], ["uvx", "--from", str(wheel), "cellhost"]]:
        assert "balance done" in output_of(*command, *entry["args"], typed=typed)


def test_the_readmes_grpcurl_commands_answer(tmp_path: Path) -> None:
    [text] = [text for _, text, _ in snippets("README.md", "sh") if "grpcurl" in text]
    with serving() as url:
        commands = text.replace("127.0.0.1:50051", url.removeprefix("http://")).partition("# In another terminal")[2]
        assert output_of("bash", "-eo", "pipefail", "-c", f"#{commands}", folder=tmp_path).count('"text": "42"') == 2
