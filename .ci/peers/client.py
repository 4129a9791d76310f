"""Runs one script with the official Python client, and prints what came of it. The argument is the job, as JSON."""

import asyncio
import json
import sys

import httpx2
from mcp import Client, StdioServerParameters, types
from mcp.client.streamable_http import streamable_http_client
from starting import wait_for_servers


async def main(job):
    report = {"questions": [], "progress": []}

    async def answer(_context, question):
        report["questions"].append(question.message)
        return types.ElicitResult(action="decline" if '"no"' in question.message else "accept", content={})

    async def note(_done, _total, message):
        report["progress"].append(message)

    if "url" in job:
        server = streamable_http_client(job["url"], http_client=httpx2.AsyncClient(headers=job["headers"], timeout=60))
    else:
        server = StdioServerParameters(command=job["command"][0], args=job["command"][1:])
    async with Client(server, mode="auto" if job["modern"] else "legacy", elicitation_callback=answer) as client:
        await wait_for_servers(client)
        result = await client.call_tool("exec", {"source": job["source"]}, progress_callback=note)
        report.update(text="\n".join(block.text for block in result.content), version=client.protocol_version)
    print(json.dumps(report))


asyncio.run(main(json.loads(sys.argv[1])))
