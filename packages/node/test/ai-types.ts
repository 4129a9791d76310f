// What the types of `cellhost/ai` accept and refuse. tsc checks this file, and nothing runs it.

import { generateText, streamText, tool, ToolLoopAgent } from "ai";
import { codeMode } from "cellhost/ai";
import { z } from "zod";

const call = { model: "mock", prompt: "go" };
const refund = tool({ inputSchema: z.object({ amount: z.number() }), execute: () => "refunded" });
const whoami = tool({ inputSchema: z.object({}), contextSchema: z.object({ user: z.string() }), execute: () => "" });

const tools = await codeMode({ refund });
const settings = tools.exec.settings({
  toolApproval: { refund: ({ amount }) => (amount > 50 ? "user-approval" : undefined), exec: "approved" },
  timeout: { tools: { refundMs: 1000 } },
});
await generateText({ ...call, ...settings });
await generateText({ ...call, ...(await codeMode()).exec.settings() });
streamText({ ...call, ...settings });
new ToolLoopAgent({ model: "mock", ...tools.exec.settings({ tools: { direct: refund } }) });
// @ts-expect-error Outside `settings`, there is no such tool.
await generateText({ ...call, tools, toolApproval: { refund: "denied" } });
// @ts-expect-error There is no such tool.
tools.exec.settings({ toolApproval: { repay: "denied" } });

const personal = await codeMode({ refund, whoami });
await generateText({ ...call, ...personal.exec.settings(), toolsContext: { exec: { whoami: { user: "ann" } } } });
// @ts-expect-error The context of whoami is missing.
await generateText({ ...call, ...personal.exec.settings() });
