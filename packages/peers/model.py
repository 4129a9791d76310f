"""A mock model on loopback, for the Responses and Chat Completions APIs.

Usage: model.py FOLDER. It writes a Codex home there that knows only this model, prints its URL, and serves until its
input ends. A prompt that is a JSON array lists steps: {"exec": SOURCE}, {"call": NAME, "with": INPUT}, {"say": TEXT} or
{"fail": CODE}. After the last step the model says the latest tool output. Other prompts are repeated, joined by `+`.
"""

import json
import sys
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

Json = dict[str, Any]
# Each of these would reach for the network.
FEATURES_OFF = """api_key_model_discovery apps daemon_auto_start daemon_updates in_app_updates plugins remote_plugin
shell_snapshot skill_mcp_dependency_install tool_suggest"""


def text(content: Any) -> str:
    return content if isinstance(content, str) else "\n".join(part.get("text", "") for part in content)


def next_step(items: list[Json]) -> Json:
    prompts: list[str] = []
    outputs: list[str] = []
    for item in items:
        # Codex adds messages of its own, each of which starts with a tag.
        if item.get("role") == "user" and not text(item["content"]).startswith(("<", "#")):
            prompts.append(text(item["content"]))
            outputs = []
        elif "output" in item or item.get("role") == "tool":
            outputs.append(text(item.get("output", item.get("content"))))
    if not prompts[-1].startswith("["):
        return {"say": "+".join(prompts)}
    steps: list[Json] = json.loads(prompts[-1])
    return steps[len(outputs)] if len(outputs) < len(steps) else {"say": outputs[-1]}


def function_call(step: Json) -> Json:
    return {"name": step.get("call", "exec"), "arguments": json.dumps(step.get("with", {"source": step.get("exec")}))}


def complete(request: Json) -> Json:
    step = next_step(request["messages"])
    message: Json = {"role": "assistant", "content": step.get("say")}
    if "say" not in step:
        # As some providers do, it numbers the calls of a conversation, so those of two users have the same ids.
        number = sum(item["role"] == "tool" for item in request["messages"])
        call = {"index": 0, "id": f"call_{number}", "type": "function", "function": function_call(step)}
        message["tool_calls"] = [call]
    choice = {
        "index": 0,
        "delta" if request.get("stream") else "message": message,
        "finish_reason": "stop" if "say" in step else "tool_calls",
    }
    kind = "chat.completion.chunk" if request.get("stream") else "chat.completion"
    return {"id": uuid.uuid4().hex, "object": kind, "created": 1, "model": "mock", "choices": [choice]}


def respond(request: Json) -> list[Json]:
    """The events of a response. Only Codex asks for a stream, and its `exec` takes free text."""
    step, name = next_step(request["input"]), uuid.uuid4().hex
    response: Json = {"id": name, "object": "response", "created_at": 1, "model": "mock"}
    events: list[Json] = [{"type": "response.created", "response": response}]
    if "fail" in step:
        return [*events, {"type": "response.failed", "response": {"error": {"code": step["fail"], "message": "no"}}}]
    if "say" in step:
        item: Json = {"type": "message", "id": f"msg_{name}", "role": "assistant", "status": "completed", "content": []}
        events.append({"type": "response.output_item.added", "item": item})
        events.append({"type": "response.output_text.delta", "item_id": item["id"], "delta": step["say"]})
        item = {**item, "content": [{"type": "output_text", "text": step["say"], "annotations": []}]}
    elif "exec" in step and request.get("stream"):
        item = {"type": "custom_tool_call", "call_id": name, "name": "exec", "input": step["exec"]}
    else:
        item = {"type": "function_call", "id": f"fc_{name}", "call_id": name, **function_call(step)}
    usage: Json = {"input_tokens": 20, "output_tokens": 5, "total_tokens": 25}
    usage["input_tokens_details"] = {"cached_tokens": 0, "cache_write_tokens": 0}
    usage["output_tokens_details"] = {"reasoning_tokens": 0}
    whole = {**response, "status": "completed", "output": [item], "usage": usage}
    return [
        *events,
        {"type": "response.output_item.done", "item": item},
        {"type": "response.completed", "response": whole},
    ]


class Handler(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        if self.path == "/v1/chat/completions" and request.get("stream"):
            self.reply("text/event-stream", f"data: {json.dumps(complete(request))}\n\ndata: [DONE]\n\n")
        elif self.path == "/v1/chat/completions":
            self.reply("application/json", json.dumps(complete(request)))
        elif self.path != "/v1/responses":
            self.send_error(404)
        elif request.get("stream"):
            frames = (f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in respond(request))
            self.reply("text/event-stream", "".join(frames))
        else:
            self.reply("application/json", json.dumps(respond(request)[-1]["response"]))

    def reply(self, kind: str, body: str) -> None:
        self.send_response(200)
        self.send_header("content-type", kind)
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, format: str, *args: Any) -> None:
        pass


def codex_config(origin: str) -> str:
    features = "".join(f"features.{name} = false\n" for name in FEATURES_OFF.split())
    return f"""
model = 'mock'
model_provider = 'mock'
openai_base_url = '{origin}/v1'
chatgpt_base_url = '{origin}/none/'
model_providers.mock.name = 'mock'
model_providers.mock.base_url = '{origin}/v1'
model_providers.mock.wire_api = 'responses'
model_providers.mock.request_max_retries = 0
model_providers.mock.stream_max_retries = 0
otel = {{ exporter = 'none', trace_exporter = 'none', metrics_exporter = 'none' }}
analytics.enabled = false
feedback.enabled = false
check_for_update_on_startup = false
cli_auth_credentials_store = 'file'
mcp_oauth_credentials_store = 'file'
suppress_unstable_features_warning = true
web_search = 'disabled'
features.code_mode = true
{features}"""


server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
url = f"http://127.0.0.1:{server.server_port}"
Path(sys.argv[1], "config.toml").write_text(codex_config(url))
threading.Thread(target=server.serve_forever, daemon=True).start()
print(f"{url}/v1", flush=True)
sys.stdin.read()
