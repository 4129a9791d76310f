"""A LangChain agent that asks before each refund. Usage: python with_langchain.py PROMPT"""

import os
import sys
from typing import Any

from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command
from shop import refund, stock

from cellhost.langchain import code_mode

agent = create_agent(
    f"openai:{os.environ['OPENAI_MODEL']}",
    [code_mode([stock, refund])],
    middleware=[HumanInTheLoopMiddleware({"refund": True})],
    checkpointer=InMemorySaver(),
)

config: RunnableConfig = {"configurable": {"thread_id": "1"}}
state = agent.invoke({"messages": [{"role": "user", "content": sys.argv[1]}]}, config)
while interrupts := state.get("__interrupt__"):
    answers: dict[str, Any] = {}
    for each in interrupts:
        said = [input(f"Allow {call['name']} {call['args']}? ") for call in each.value["action_requests"]]
        answers[each.id] = {"decisions": [{"type": "approve" if word == "y" else "reject"} for word in said]}
    state = agent.invoke(Command(resume=answers), config)
print(state["messages"][-1].text)
