// Times the npm package beside Vercel's `run`. Copy it into a project that has both, and run it with node.
// Every sample is a new process, and the contenders take turns, so that other load falls on both alike.

import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";

const ROUNDS = 9;
const CALLS = "let n = 0; while (n < 200) n = await tools.add({n}); return n";
const add = ({ n }) => n + 1;

/** Each imports what it needs, because that is timed too, and returns a function that runs a script. */
const contenders = {
  async cellhost() {
    const { CodeMode } = await import("cellhost");
    const inputSchema = { type: "object", properties: { n: { type: "integer" } }, required: ["n"] };
    const code = await CodeMode.start({ tools: { add: { inputSchema, execute: add } } });
    return async (source) => Number((await code.run(source)).text);
  },
  async run() {
    const { run } = await import("run");
    return async (source) => (await run({ source, hostFunctions: { tools: { add } } })).value;
  },
};

const median = (values) => values.sort((a, b) => a - b)[values.length >> 1];

async function medianMs(run, source, expected, times) {
  const spans = [];
  while (spans.length < times) {
    const began = performance.now();
    const answer = await run(source);
    spans.push(performance.now() - began);
    assert.equal(answer, expected);
  }
  return median(spans);
}

const [, program, name] = process.argv;
if (name) {
  const began = performance.now();
  const run = await contenders[name]();
  assert.equal(await run("return 6 * 7"), 42);
  console.log(
    JSON.stringify([
      performance.now() - began,
      await medianMs(run, "return 6 * 7", 42, 100),
      await medianMs(run, CALLS, 200, 3),
    ]),
  );
} else {
  const samples = Object.keys(contenders).map((name) => [name, []]);
  for (let round = 0; round < ROUNDS; round++) {
    for (const [name, kept] of samples) kept.push(JSON.parse(execFileSync(process.execPath, [program, name])));
  }
  const columns = ["first result, ms", "warm cell, ms", "200 calls, ms"];
  const row = (kept) =>
    Object.fromEntries(columns.map((title, n) => [title, +median(kept.map((each) => each[n])).toFixed(2)]));
  console.table(Object.fromEntries(samples.map(([name, kept]) => [name, row(kept)])));
}
