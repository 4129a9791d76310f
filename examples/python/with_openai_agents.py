"""An agent of the OpenAI Agents SDK that asks before each refund. Usage: python with_openai_agents.py PROMPT"""

import os
import sys

from agents import Agent, Runner, function_tool
from shop import refund, stock

from cellhost.openai_agents import CodeModeTool

code = CodeModeTool([function_tool(stock), function_tool(refund, needs_approval=True)])
agent = Agent("Shop", model=os.environ["OPENAI_MODEL"], tools=[code])

result = Runner.run_sync(agent, sys.argv[1])
while result.interruptions:
    state = result.to_state()
    for interruption in result.interruptions:
        if input(f"Allow {interruption.name} {interruption.arguments}? ") == "y":
            state.approve(interruption)
        else:
            state.reject(interruption)
    result = Runner.run_sync(agent, state)
print(result.final_output)
