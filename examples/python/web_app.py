"""A chat endpoint for `useChat`, with users, streaming and approvals. It keeps nothing itself.

Usage: uvicorn web_app:app --workers 2. On several machines, give the toolset a PostgreSQL `ledger`.
"""

import os
from typing import Annotated

from fastapi import Depends, FastAPI, HTTPException, Request, Response
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from pydantic_ai import Agent, DeferredToolRequests, FunctionToolset, RunContext
from pydantic_ai.ui.vercel_ai import VercelAIAdapter
from shop import stock

from cellhost.pydantic_ai import CodeModeToolset

USERS_BY_TOKEN = {"ann-token": "ann", "bob-token": "bob"}  # Your own login goes here.

tools = FunctionToolset[str]([stock])


@tools.tool(requires_approval=True)
def refund(ctx: RunContext[str], order: int, amount: float) -> str:
    """Pays dollars back to the user."""
    receipt = f"refunded ${amount:.2f} to {ctx.deps} for order {order}"
    print(receipt, flush=True)
    return receipt


# The browser chooses a chat's id, so the user's name must be part of the session's.
code = CodeModeToolset(tools, session=lambda ctx: f"{ctx.deps}/{ctx.conversation_id}")
agent = Agent(
    f"openai-chat:{os.environ['OPENAI_MODEL']}", deps_type=str, toolsets=[code], output_type=[str, DeferredToolRequests]
)
app = FastAPI()


def current_user(bearer: Annotated[HTTPAuthorizationCredentials, Depends(HTTPBearer())]) -> str:
    if bearer.credentials not in USERS_BY_TOKEN:
        raise HTTPException(401)
    return USERS_BY_TOKEN[bearer.credentials]


@app.post("/api/chat")
async def chat(request: Request, user: Annotated[str, Depends(current_user)]) -> Response:
    return await VercelAIAdapter.dispatch_request(request, agent=agent, deps=user, sdk_version=7)
