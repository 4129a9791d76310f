"""A support bot on Codex's turns. It remembers each customer's conversation, and asks you before a refund.

Usage: python support_bot.py CUSTOMER MESSAGE. $CODEX names Codex, unless it is on the path.
"""

import os
import sys

from shop import refund, stock

from cellhost import AgentClient, Approval, TurnSettings, tool

SETTINGS: TurnSettings = {"base_instructions": "You answer the customers of a shop for computer parts. Be brief."}


def ask_the_operator(approval: Approval) -> bool:
    return input(f"Allow {approval.tool} {approval.input}? ") == "y"


customer, message = sys.argv[1:]
with AgentClient([stock, tool(refund, ask=True)], codex=os.environ.get("CODEX", "codex")) as client:
    turn = client.turn(
        message, conversation=customer, settings=SETTINGS, if_changed="update", on_approval=ask_the_operator
    )
    for event in turn:
        if event.kind == "text_delta":
            print(event.text, end="", flush=True)
    print(f"\n({turn.result().usage['total_tokens']} tokens)")
