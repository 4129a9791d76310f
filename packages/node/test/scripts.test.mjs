import assert from "node:assert/strict";
import { AsyncLocalStorage } from "node:async_hooks";
import { once } from "node:events";
import { mkdtempSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";

import { AgentClient, CodeMode, InvalidRequest, LimitExceeded, NotFound, ToolError } from "cellhost";
import { z } from "zod";

import { billing, latch, SHOW_IMAGE } from "./support.mjs";

async function start(t, options) {
  const code = await CodeMode.start(options);
  t.after(() => code.close());
  return code;
}

const ids = ({ paused }) => paused.calls.map(({ id }) => id);

test("zod and JSON Schema become the declaration and the check", async (t) => {
  const item = z
    .string()
    .refine((name) => name !== "sofa", "no sofas")
    .describe("What to order.");
  const order = { inputSchema: z.object({ item, count: z.number().default(1) }), execute: (input) => input };
  const double = {
    description: "Doubles.",
    inputSchema: { type: "number" },
    outputSchema: z.number(),
    execute: (n) => 2 * n,
  };
  const code = await start(t, { tools: { order, double, odd: { execute: () => [new Set([1]), Buffer.from("a")] } } });
  assert.match(code.description, /What to order\..*count\?: number[^]*double\(input: number\): Promise<number>/);
  assert.deepEqual(code.inputSchema.required, ["source"]);
  const result = await code.run("[await tools.order({item: 'cable'}), await tools.double(21), await tools.odd()]");
  assert.equal(result.text, '[{"item":"cable","count":1},42,[[1],"YQ=="]]');
  assert.match(String(await code.run("await tools.order({item: 'sofa'})")), /input\.item: no sofas/);
  assert.match(String(await code.run("await tools.double('x')")), /was not called/);
});

test("tools run at once, in the caller's context", async (t) => {
  const [user, everyone] = [new AsyncLocalStorage(), latch()];
  const meet = { execute: async (n) => (n === 2 && everyone.open(), await everyone.opened, user.getStore()) };
  const code = await start(t, { tools: { meet } });
  await code.run("1");
  const result = await user.run("ann", () => code.run("await Promise.all([0, 1, 2].map(n => tools.meet(n)))"));
  assert.equal(result.text, '["ann","ann","ann"]');
});

test("a tool's failure is an Error in the script", async (t) => {
  const cases = [
    [() => Promise.reject(new RangeError("no sofas")), /no sofas/],
    [() => Promise.reject(new ToolError("slow down", { retryAfter: 30 })), /slow down 30/],
    [() => Promise.reject({ odd: "\ud800" }), /odd/],
    [() => ({ toJSON: () => JSON.parse("{") }), /its result is not JSON/],
    [() => "x".repeat(70 << 20), /its result is too large/],
  ];
  const code = await start(t, { tools: { fail: { execute: (n) => cases[n][0]() } } });
  for (const [n, [, expected]] of cases.entries()) {
    assert.match(
      (await code.run(`try { await tools.fail(${n}) } catch (e) { text(e.message, e.retryAfter) }`)).text,
      expected,
    );
  }
});

test("a script's failure is in the result", async (t) => {
  const code = await start(t, { limits: { wallTimeMs: 300 } });
  assert.equal((await code.run("(")).error.kind, "syntax");
  const late = await code.run("text('begun'); await new Promise(done => setTimeout(done, 1e6))");
  assert.equal(String(late), "begun\nScript error:\nthe cell was stopped: it passed the wall time limit of 300ms");
  await assert.rejects(code.run(" ".repeat(70 << 20)), LimitExceeded);
  await assert.rejects(CodeMode.start({ rule: [] }), /unknown option "rule"/);
  assert.equal((await code.run("1")).text, "1");
});

test("output and calls are streamed, within one budget", async (t) => {
  const [printed, seen, calls] = [latch(), [], []];
  const code = await start(t, { tools: { hold: { execute: () => printed.opened } } });
  const callbacks = { onOutput: (item) => printed.open(seen.push(item)), onCall: (call) => calls.push(call) };
  const result = await code.run(`text('a'); text(await tools.hold()); ${SHOW_IMAGE}`, callbacks);
  assert.deepEqual([seen, calls, calls[0].name], [["a", "1", ...result.images], result.calls, "hold"]);
  assert.equal(String(result.images[0].data.subarray(1, 4)), "PNG");
  const { text } = await code.run("for (let i = 0; i < 99; i++) { text(`${i} `.repeat(999)); await yield_control() }");
  assert.ok(text.length < 41_000 && text.startsWith("0 ") && text.endsWith("98 "));
});

test("aborting a run aborts its tools and frees its cell", async (t) => {
  let [controller, stopped] = [];
  const execute = (_, { signal }) => ((stopped = once(signal, "abort")), controller.abort(), stopped);
  const code = await start(t, { tools: { hang: { execute } }, limits: { openCells: 2 } });
  for (let round = 0; round < 4; round++) {
    controller = new AbortController();
    await assert.rejects(code.run("await tools.hang()", { signal: controller.signal }), { name: "AbortError" });
    await stopped;
    assert.equal((await code.run("await new Promise(done => setTimeout(done, 20, 1))")).text, "1");
  }
  await assert.rejects(code.run("text(1)", { onOutput: () => Promise.reject(new RangeError()) }), RangeError);
});

test("another host resumes with some calls approved, and nothing runs twice", async (t) => {
  const done = [];
  const tools = { refund: { ask: (amount) => amount > 10, execute: (amount) => (done.push(amount), "paid") } };
  const source = `text('before'); store('n', 1); const timer = setTimeout(() => text('late'), 1e5);
    for (const each of await Promise.allSettled([5, 20, 30].map(n => tools.refund(n)))) text(each.value ?? each.reason.message); clearTimeout(timer)`;
  const first = await (await start(t, { tools })).run(source);
  assert.deepEqual([first.paused.calls.map(({ input }) => input), done], [[20, 30], [5]]);
  const code = await start(t, { tools });
  await assert.rejects(code.resume(first.paused.token.slice(0, -12)), {
    constructor: InvalidRequest,
    reason: "BAD_CONTINUATION",
  });
  await assert.rejects(code.resume(first.paused.token, { approve: ["other"] }), InvalidRequest);
  const { text } = await code.resume(first.paused.token, { approve: [ids(first)[1]], reason: "too much" });
  const declined = "the tool was not called, because the approval was declined: too much";
  assert.deepEqual([text, done, code.store], [`before\npaid\n${declined}\npaid`, [5, 30], { n: 1 }]);
});

const freshLedger = () => join(mkdtempSync("ledger-"), "ledger.db");

test("the first answer stands, and a repeat gets where the script is", async (t) => {
  const paid = [];
  const options = { tools: { refund: { ask: true, execute: (amount) => paid.push(amount) } }, ledger: freshLedger() };
  const [one, other] = [await start(t, options), await start(t, options)];
  const first = await one.run(
    "for (const n of [20, 30]) text(await tools.refund(n).then(() => 'paid', e => e.delivery))",
  );
  const second = await one.resume(first.paused.token);
  const stale = await other.resume(first.paused.token, { approve: ids(first) });
  assert.deepEqual([stale.text, ids(stale), paid], ["not_sent", ids(second), []]);

  const clicks = await Promise.all(
    [one, other, one].map((code) => code.resume(second.paused.token, { approve: ids(second) })),
  );
  assert.deepEqual([clicks.map(({ text }) => text), paid], [Array(3).fill("not_sent\npaid"), [30]]);
  await assert.rejects((await start(t, { tools: options.tools })).resume(second.paused.token), NotFound);
});

test("a token of an earlier release is resumed once", async (t) => {
  const fixture = JSON.parse(readFileSync("package-token-v1.json", "utf8"));
  const paid = [];
  const refund = { ask: true, execute: ({ amount }) => (paid.push(amount), `refunded ${amount}`) };
  const code = await start(t, { tools: { refund }, ledger: freshLedger() });
  const resume = async () => (await code.resume(fixture.token, { approve: [fixture.invocation_id] })).text;
  assert.deepEqual([await resume(), await resume(), paid], [fixture.text, fixture.text, [80]]);
});

test("whatever the timing, each call runs once and only if approved", async (t) => {
  const done = [];
  const step = { ask: (n) => n % 3 === 0, execute: (n) => sleep((done.push(n), (n % 7) * 5)) };
  const code = await start(t, { tools: { step } });
  let result =
    await code.run(`await Promise.all([0, 1, 2, 3].map(async lane => { for (let n = lane * 10; n < lane * 10 + 10; n++) {
    await new Promise(done => setTimeout(done, n * 13 % 40)); await tools.step(n).catch(() => {}) } }))`);
  while (result.paused) {
    const approve = result.paused.calls.filter(({ input }) => input % 2).map(({ id }) => id);
    result = await code.resume(result.paused.token, { approve, onOutput: () => {} });
  }
  assert.deepEqual(
    done.sort((a, b) => a - b),
    [...Array(40).keys()].filter((n) => n % 3 || n % 2),
  );
});

test("rules decide about MCP tools", async (t) => {
  const { mcpServers, calls } = billing(t);
  const rules = [
    { tools: "billing/refund", when: "input.amount > 99", then: "deny" },
    { tools: "writes", then: "ask" },
  ];
  const code = await start(t, { mcpServers, rules });
  assert.ok((await code.run("await tools.billing__refund({amount: 100})")).error);
  const first = await code.run(
    "await tools.billing__balance({}); content((await tools.billing__refund({amount: 7})).content)",
  );
  assert.deepEqual([first.paused.calls[0].name, calls()], ["billing/refund", ["balance {}"]]);
  assert.equal((await code.resume(first.paused.token, { approve: ids(first) })).text, "refund done");
  assert.equal(calls().length, 2);
  await assert.rejects(CodeMode.start({ server: "http://127.0.0.1:1", rules }), /set up a private host/);
  assert.throws(() => new AgentClient({ tls: {} }), /tls needs a server/);
});

test("a tool's field or schema that would be ignored is refused", async () => {
  for (const [fields, message] of [
    [{ requiresApproval: true }, /unknown option "requiresApproval"/],
    [{ parameters: z.object({}) }, /unknown option "parameters"/],
    [{ inputSchema: { amount: z.number() } }, /z\.object/],
  ]) {
    await assert.rejects(CodeMode.start({ tools: { refund: { ...fields, execute: () => {} } } }), message);
  }
});

test("a pattern keeps the meaning of its flags", async (t) => {
  const inputSchema = z.object({ code: z.string().regex(/^abc$/i) });
  const code = await CodeMode.start({ tools: { echo: { inputSchema, execute: ({ code }) => code } } });
  t.after(() => code.close());
  assert.equal((await code.run("await tools.echo({code: 'ABC'})")).text, "ABC");
  assert.match((await code.run("await tools.echo({code: 'x'})")).error.message, /input\.code/);
});

test("no result loses its contents on the way to JSON", async (t) => {
  const values = () => [new Uint8Array([1]).buffer, new Float32Array([2]), [3].values(), new RangeError("far")];
  const tools = { values: { execute: values }, unawaited: { execute: () => [Promise.resolve(1)] } };
  const code = await CodeMode.start({ tools });
  t.after(() => code.close());
  assert.equal((await code.run("await tools.values()")).text, '["AQ==",[2],[3],{"name":"RangeError","message":"far"}]');
  assert.match((await code.run("await tools.unawaited()")).error.message, /not JSON: it holds a promise/);
});

test("long numbers and modules reach a script, and an approval marks undeclared keys", async (t) => {
  const [long, seen] = [2n ** 70n + 1n, []];
  const inputSchema = { type: "object", properties: { id: { type: "integer" } } };
  const tools = {
    find: { execute: () => ({ id: long, etag: "x" }) },
    remove: { inputSchema, execute: ({ id }) => void seen.push(id), ask: true },
    count: { inputSchema: z.object({ n: z.number() }), execute: ({ n }) => typeof n },
  };
  const code = await start(t, { tools, modules: { math: "export const next = (n) => n + 1" }, store: { n: long } });
  assert.match(code.description, /modules: math/);
  const result = await code.run("import {next} from 'math'; store('n', next(load('n'))); await tools.remove(await tools.find())");
  const [call] = result.paused.calls;
  assert.deepEqual([call.input.id, call.undeclaredKeys], [long, ["input.etag"]]);
  assert.match(JSON.stringify(result.paused), new RegExp(`${long}`));
  await code.resume(result.paused.token, { approve: ids(result) });
  assert.deepEqual([seen, code.store], [[long], { n: long + 1n }]);
  assert.equal((await code.run("await tools.count({n: 1e20})")).text, "number");
  assert.match(String(await code.run("await tools.count({n: 9007199254740993})")), /input\.n/);
});

test("a corrected script reuses its own calls, or none", async (t) => {
  const [mailed, gate] = [[], latch()];
  const tools = { mail: { execute: (to) => void mailed.push(to) }, wait: { execute: () => gate.opened } };
  const code = await start(t, { tools });
  const later = code.run("await tools.wait()");
  assert.match(String(await code.run("await tools.mail('a'); oops()")), /reuseFinishedCalls\(\)/);
  gate.open();
  await later;
  assert.equal((await code.run("reuseFinishedCalls(); await tools.mail('a')")).error, undefined);
  assert.deepEqual(mailed, ["a"]);

  await Promise.all([..."bcd"].map((to) => code.run(`await tools.mail('${to}'); oops()`)));
  for (const to of "bcd") {
    assert.match(String(await code.run(`reuseFinishedCalls(); await tools.mail('${to}')`)), /no finished calls/);
  }
  assert.deepEqual(mailed.sort(), [..."abcd"]);
});
