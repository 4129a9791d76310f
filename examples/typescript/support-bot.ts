// A support bot on Codex's turns. It remembers each customer's conversation, and asks you before a refund.
//
// Usage: node support-bot.ts CUSTOMER MESSAGE. $CODEX names Codex, unless it is on the path.

import { AgentClient } from "cellhost";

import { confirm } from "./confirm.ts";
import { refund, stock } from "./shop.ts";

const [customer, message = ""] = process.argv.slice(2);
const client = new AgentClient({
  codex: process.env.CODEX ?? "codex",
  tools: { stock, refund: { ...refund, ask: true } },
});

const turn = await client.turn(message, {
  conversation: customer,
  settings: { baseInstructions: "You answer the customers of a shop for computer parts. Be brief." },
  ifChanged: "update",
  onApproval: ({ tool, input }) => confirm(tool, input),
});
for await (const event of turn) {
  if (event.type === "textDelta") process.stdout.write(event.text);
}
console.log(`\n(${(await turn.result()).usage?.totalTokens} tokens)`);
await client.close();
