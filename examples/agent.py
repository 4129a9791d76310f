"""An agent loop with code mode: the model gets one tool, exec, and its scripts call ours.

Usage: python agent.py PROMPT. docs/code-mode.md has the set-up and the variables.
"""

import json
import os
import sys

import grpc
from cellhost.v1 import cell_service_pb2 as pb
from cellhost.v1.cell_service_pb2_grpc import CellServiceStub
from openai import OpenAI
from openai.types.chat import ChatCompletionMessageParam, ChatCompletionToolParam

MOST_TURNS = 10
STOCK = {"keyboard": 12, "monitor": 0, "cable": 40}
STOCK_INPUT = {
    "type": "object",
    "properties": {"item": {"enum": list(STOCK)}},
    "required": ["item"],
}
TOOLS = [
    pb.Tool(
        name="stock",
        description="How many of an item are in stock.",
        input_schema_json=json.dumps(STOCK_INPUT),
        output_schema_json=json.dumps({"type": "number"}),
    )
]


def answer(call: pb.ToolCall) -> pb.ToolResult:
    count = STOCK[json.loads(call.input_json)["item"]]
    return pb.ToolResult(invocation_id=call.invocation_id, output_json=str(count))


def run(cells: CellServiceStub, source: str, store: dict[str, str]) -> str:
    """Runs a script to its end, and returns what the model should read."""
    request = pb.RunRequest(source=source, tools=TOOLS, mcp_servers=["*"], store=store)
    step: pb.RunResponse | pb.ResumeResponse = cells.Run(request)
    lines = [item.text for item in step.outcome.content]
    while step.outcome.state == pb.CELL_STATE_PENDING:
        results = [answer(call) for call in step.outcome.pending_calls]
        resume = pb.ResumeRequest(continuation=step.continuation, results=results)
        step = cells.Resume(resume)
        lines += [item.text for item in step.outcome.content]
    store.update(step.store)
    return "\n".join([*lines, step.outcome.error.message]).strip()


def main(prompt: str) -> None:
    server = os.environ.get("CELLHOST_SERVER", "http://127.0.0.1:50051")
    cells = CellServiceStub(grpc.insecure_channel(server.removeprefix("http://")))
    described: pb.DescribeToolsResponse = cells.DescribeTools(
        pb.DescribeToolsRequest(tools=TOOLS, mcp_servers=["*"])
    )
    exec_tool: ChatCompletionToolParam = {
        "type": "function",
        "function": {
            "name": "exec",
            "description": described.description,
            "parameters": json.loads(described.input_schema_json),
        },
    }

    model = OpenAI().chat.completions
    messages: list[ChatCompletionMessageParam] = [{"role": "user", "content": prompt}]
    store: dict[str, str] = {}
    for _ in range(MOST_TURNS):
        completion = model.create(
            model=os.environ["OPENAI_MODEL"], messages=messages, tools=[exec_tool]
        )
        reply = completion.choices[0].message
        if not reply.tool_calls:
            print(reply.content)
            return
        messages.append(json.loads(reply.to_json()))
        for call in reply.tool_calls:
            assert call.type == "function"
            output = run(cells, json.loads(call.function.arguments)["source"], store)
            messages.append(
                {"role": "tool", "tool_call_id": call.id, "content": output}
            )
    sys.exit(f"no answer after {MOST_TURNS} turns")


if __name__ == "__main__":
    main(sys.argv[1])
