"""An agent loop with no framework: the model gets one tool, exec, and its scripts call ours.

Usage: python agent.py PROMPT
"""

import json
import os
import sys

from openai import OpenAI
from openai.types.chat import ChatCompletionFunctionToolParam, ChatCompletionMessageParam
from shop import stock

from cellhost import CodeMode

MOST_TURNS = 10

with CodeMode([stock]) as code:
    exec_tool: ChatCompletionFunctionToolParam = {
        "type": "function",
        "function": {"name": "exec", "description": code.description, "parameters": code.input_schema},
    }
    model = OpenAI().chat.completions
    messages: list[ChatCompletionMessageParam] = [{"role": "user", "content": sys.argv[1]}]
    for _ in range(MOST_TURNS):
        reply = model.create(model=os.environ["OPENAI_MODEL"], messages=messages, tools=[exec_tool]).choices[0].message
        if not reply.tool_calls:
            print(reply.content)
            break
        messages.append(json.loads(reply.to_json()))
        for call in reply.tool_calls:
            assert call.type == "function"
            result = code.run(json.loads(call.function.arguments)["source"])
            messages.append({"role": "tool", "tool_call_id": call.id, "content": str(result)})
    else:
        sys.exit(f"no answer after {MOST_TURNS} turns")
