"""A pydantic-ai agent that asks before each refund. Usage: python with_pydantic_ai.py PROMPT"""

import os
import sys

from pydantic_ai import Agent, DeferredToolRequests, FunctionToolset, Tool
from shop import refund, stock

from cellhost.pydantic_ai import CodeModeToolset

tools = FunctionToolset[object]([stock, Tool(refund, requires_approval=True)])
agent = Agent(
    f"openai:{os.environ['OPENAI_MODEL']}", toolsets=[CodeModeToolset(tools)], output_type=[str, DeferredToolRequests]
)

result = agent.run_sync(sys.argv[1])
while isinstance(requests := result.output, DeferredToolRequests):
    approvals = {
        key: all(input(f"Allow {call['name']} {call['input']}? ") == "y" for call in script["calls"])
        for key, script in requests.metadata.items()
    }
    answers = requests.build_results(approvals=approvals)
    result = agent.run_sync(message_history=result.all_messages(), deferred_tool_results=answers)
print(result.output)
