// Turns on real Codex, which $CODEX names, with the mock model.

import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { once } from "node:events";
import { mkdtempSync, rmSync } from "node:fs";
import { connect, createServer } from "node:net";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { after, test } from "node:test";

import { AgentClient, NotFound, TurnError, Unavailable } from "cellhost";
import { z } from "zod";

import { billing, firstLine, latch, peer, serve } from "./support.mjs";

const home = (process.env.HOME = process.env.CODEX_HOME = mkdtempSync(join(tmpdir(), "codex-")));
const model = spawn("python3", [peer("model.py"), home]);
await firstLine(model);
after(() => {
  model.stdin.end();
  rmSync(home, { recursive: true, maxRetries: 5 });
});

const steps = (...each) => JSON.stringify(each);
const track = { inputSchema: z.object({ order: z.number() }), execute: ({ order }) => `order ${order} is in Oslo` };

function start(t, options) {
  const client = new AgentClient({ codex: process.env.CODEX, ...options });
  t.after(() => client.close());
  return client;
}

test("tools are run, and the result has a type", async (t) => {
  const client = start(t, { tools: { track } });
  const turn = await client.turn(steps({ exec: "text(await tools.track({order: 17}))" }));
  const events = await Array.fromAsync(turn);
  assert.deepEqual(events.find(({ type }) => type === "toolCall").input, { order: 17 });
  assert.deepEqual([events[0].type, events.at(-1).usage.totalTokens], ["started", 50]);
  assert.match((await turn.result()).text, /order 17 is in Oslo/);

  const output = z.object({ city: z.string() });
  assert.equal((await client.run(steps({ say: '{"city": "Oslo"}' }), { output })).output.city, "Oslo");
  await assert.rejects(client.run(steps({ say: "{}" }), { output }), {
    constructor: TurnError,
    kind: "invalid_output",
  });
  await assert.rejects(client.run(steps({ fail: "context_length_exceeded" })), { kind: "context_window" });
});

test("conversations are listed, forked, changed and deleted", async (t) => {
  const client = start(t);
  const once = { conversation: "one", requestId: "1", settings: { sandbox: "read_only" } };
  const { turnId } = await client.run("a", once);
  assert.equal((await client.run("a", once)).turnId, turnId);
  assert.equal((await client.run("b", { conversation: "one", tools: { track }, ifChanged: "update" })).text, "a+b");
  await client.forkConversation("one", "two", turnId);
  assert.equal((await client.run("c", { conversation: "two" })).text, "a+c");
  assert.deepEqual((await Array.fromAsync(client.listConversations(), (each) => each.conversation)).sort(), [
    "one",
    "two",
  ]);
  const [latest] = await Array.fromAsync(client.listTurns("one"));
  assert.deepEqual([latest.prompt, latest.result.status, latest.startTime instanceof Date], ["b", "completed", true]);
  assert.deepEqual((await Array.fromAsync(client.listItems("one", turnId), ({ kind }) => kind)).slice(0, 2), [
    "prompt",
    "message",
  ]);
  assert.ok((await client.listModels()).every(({ id }) => id));
  assert.equal((await client.compactConversation("one")).status, "completed");
  await client.closeConversation("one");
  assert.equal((await client.getConversation("one")).loaded, false);
  await client.deleteConversation("one");
  await assert.rejects(client.getConversation("one"), NotFound);
});

test("approvals reach the caller's function", async (t) => {
  const [{ mcpServers, calls }, asked] = [billing(t), []];
  const client = start(t, {
    tools: { track: { ...track, ask: true } },
    mcpServers,
    rules: [{ tools: "writes", then: "ask" }],
  });
  const exec =
    "for (const amount of [1, 2]) try { await tools.billing__refund({amount}) } catch {}; text(await tools.track({order: 1}))";
  const onApproval = ({ tool, input }) => (asked.push(tool), input.amount !== 2);
  assert.match((await client.run(steps({ exec }), { onApproval })).text, /Oslo/);
  assert.deepEqual([asked, calls()], [["billing/refund", "billing/refund", "track"], ['refund {"amount": 1}']]);
});

test("a turn is queued behind, and interrupted by its signal", async (t) => {
  const [called, release, controller, stopped] = [latch(), latch(), new AbortController(), latch()];
  const hold = { execute: () => (called.open(), release.opened) };
  const hang = { execute: (_, { signal }) => (stopped.open(once(signal, "abort")), controller.abort()) };
  const client = start(t, { tools: { hold, hang } });
  const turn = await client.turn(steps({ call: "hold", with: {} }), { conversation: "c" });
  const first = turn.result();
  await called.opened;
  await assert.rejects(client.turn("no", { conversation: "c" }), Unavailable);
  const queued = await client.turn("next", { conversation: "c", ifBusy: "queue" });
  release.open();
  await first;
  assert.match((await queued.result()).text, /\+next$/);
  assert.equal(await turn.steer("too late"), false);

  const hanging = await client.turn(steps({ call: "hang", with: {} }), { signal: controller.signal });
  await assert.rejects(hanging.result(), { name: "AbortError" });
  await stopped.opened;
  await assert.rejects((await client.watch(hanging.id, { tools: {} })).result(), /interrupted/);
});

test("a broken connection loses and repeats nothing", async (t) => {
  const [{ port, stop }, sockets, done] = [await serve("--codex", process.env.CODEX), [], []];
  const relay = createServer((near) => {
    const far = connect(port, "127.0.0.1");
    for (const socket of [near, far]) sockets.push(socket.on("error", () => {}));
    near.pipe(far).pipe(near);
  });
  await once(relay.listen(0, "127.0.0.1"), "listening");
  const cut = () => sockets.splice(0).forEach((socket) => socket.destroy());
  t.after(() => (relay.close(), cut(), stop()));
  const step = { execute: ({ n }) => cut(done.push(n)) };
  const client = new AgentClient({ server: `http://127.0.0.1:${relay.address().port}`, tools: { step } });
  const turn = await client.turn(steps({ exec: "for (const n of [1, 2, 3]) await tools.step({n}); text('finished')" }));
  const numbers = await Array.fromAsync(turn, ({ sequence }) => sequence);
  assert.match((await turn.result()).text, /finished/);
  assert.deepEqual([done, numbers], [[1, 2, 3], numbers.map((_, index) => index + 1)]);
});
