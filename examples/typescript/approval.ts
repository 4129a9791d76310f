// An approval that outlives its process.
//
// `node approval.ts start FILE` runs a script up to its refund, and saves it. At any later time, `approve FILE` or
// `decline FILE` finishes it. approval.py can finish the same file.

import { readFileSync, writeFileSync } from "node:fs";

import { CodeMode } from "cellhost";

import { refund, stock } from "./shop.ts";

const SCRIPT = `
text("monitors in stock: " + await tools.stock({item: "monitor"}));
text(await tools.refund({order: 17, amount: 1249}));
`;

const [command, file = ""] = process.argv.slice(2);
const code = await CodeMode.start({ tools: { stock, refund: { ...refund, ask: true } } });

function finish() {
  const saved = JSON.parse(readFileSync(file, "utf8")) as { token: string; ids: string[] };
  return code.resume(saved.token, { approve: command === "approve" ? saved.ids : [] });
}

const result = await (command === "start" ? code.run(SCRIPT) : finish());
await code.close();

if (result.paused) {
  writeFileSync(file, JSON.stringify({ token: result.paused.token, ids: result.paused.calls.map(({ id }) => id) }));
  for (const call of result.paused.calls) console.log(`${call.name} ${JSON.stringify(call.input)} needs an approval`);
} else {
  console.log(String(result));
}
