"""An MCP server on stdio for the packages' tests. It adds the input of each call to the file that it is given."""

import json
import sys
from typing import Any

TOOLS = [
    {"name": "balance", "inputSchema": {"type": "object"}, "annotations": {"readOnlyHint": True}},
    {"name": "refund", "inputSchema": {"type": "object", "properties": {"amount": {"type": "number"}}}},
]


def answer(method: str, params: dict[str, Any]) -> dict[str, Any]:
    if method == "initialize":
        about = {"name": "billing", "version": "1"}
        result = {"protocolVersion": params["protocolVersion"], "capabilities": {"tools": {}}, "serverInfo": about}
        return {"result": result}
    if method == "tools/list":
        return {"result": {"tools": TOOLS}}
    if method == "tools/call":
        with open(sys.argv[1], "a") as calls:
            print(params["name"], json.dumps(params.get("arguments")), file=calls)
        return {"result": {"content": [{"type": "text", "text": f"{params['name']} done"}]}}
    return {"error": {"code": -32601, "message": "no such method"}}


if __name__ == "__main__":
    for line in sys.stdin:
        request = json.loads(line)
        if "id" in request:
            reply = answer(request["method"], request.get("params", {}))
            print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply}), flush=True)
