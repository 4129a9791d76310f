"""Times one `exec` of the LangChain adapter with 2,000 JSON Schema tools, each in a new conversation.

Usage: python packages/bench/catalog.py, with the wheel and examples/python/requirements.txt installed.
"""

import statistics
import time
from typing import Any

from langchain.agents import create_agent
from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langchain_core.messages import AIMessage
from langchain_core.tools import StructuredTool

from cellhost.langchain import code_mode

ROUNDS = 21


class Model(GenericFakeChatModel):
    def bind_tools(self, tools: Any, **_: Any) -> Any:
        return self


def tool(number: int) -> StructuredTool:
    fields = {name: {"type": "string", "description": f"The {name} for operation {number}."} for name in "abcd"}
    schema = {"type": "object", "properties": fields, "required": ["a"]}
    return StructuredTool(name=f"op{number}", description=f"Operation {number}.", args_schema=schema, func=lambda a: a)


def respond() -> list[AIMessage]:
    call = {"name": "exec", "args": {"source": "await tools.op1999({a: 'done'})"}, "id": "1"}
    return [AIMessage("", tool_calls=[call]), AIMessage("")]


model = Model(messages=iter([message for _ in range(ROUNDS) for message in respond()]))
agent: Any = create_agent(model, [code_mode([tool(number) for number in range(2000)])])
spans = []
for _ in range(ROUNDS):
    began = time.perf_counter()
    assert agent.invoke({"messages": "go"})["messages"][-2].text == "done"
    spans.append(1000 * (time.perf_counter() - began))
print(f"a whole run of the agent, median: {statistics.median(spans):.1f} ms")
