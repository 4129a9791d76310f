import assert from "node:assert/strict";
import { once } from "node:events";
import { test } from "node:test";

import { convertToModelMessages, readUIMessageStream } from "ai";
import { generateText, simulateReadableStream, stepCountIs, streamText, tool, ToolLoopAgent } from "ai";
import { MockLanguageModelV4 } from "ai/test";
import { codeMode } from "cellhost/ai";
import { z } from "zod";

import { latch, PIXEL, SHOW_IMAGE } from "./support.mjs";

let ids = 0;

/** A model that runs each script, and then stops. */
function writes(...sources) {
  const usage = { inputTokens: { total: 1 }, outputTokens: { total: 1 } };
  const next = () => {
    const source = sources.shift();
    const content = source
      ? [{ type: "tool-call", toolCallId: `call${++ids}`, toolName: "exec", input: JSON.stringify({ source }) }]
      : [];
    return { content, finishReason: { unified: source ? "tool-calls" : "stop" }, usage, warnings: [] };
  };
  return new MockLanguageModelV4({
    doGenerate: async () => next(),
    doStream: async () => {
      const { content, finishReason } = next();
      return { stream: simulateReadableStream({ chunks: [...content, { type: "finish", finishReason, usage }] }) };
    },
  });
}

function shop(done, needsApproval = true) {
  return {
    stock: tool({
      inputSchema: z.object({
        item: z
          .string()
          .trim()
          .regex(/^[A-Z ]+$/i),
      }),
      execute: async function* ({ item }, { context }) {
        done.push(context ? `${context.user}: ${item}` : item);
        yield* ["counting", 3];
      },
    }),
    refund: tool({
      inputSchema: z.object({ amount: z.number() }),
      needsApproval,
      execute: ({ amount }) => (done.push(amount), "refunded"),
    }),
  };
}

for (const generate of [generateText, streamText]) {
  const converse = async (options) => {
    const result = await generate({ stopWhen: stepCountIs(9), ...options });
    return JSON.parse(JSON.stringify([...options.messages, ...(await result.responseMessages)]));
  };
  const parts = (messages, wanted) => messages.flatMap(({ content }) => content).filter(({ type }) => type === wanted);
  const go = [{ role: "user", content: "go" }];

  test(`${generate.name}: the context and the hooks see each call, and images reach the model`, async () => {
    const [done, hooked] = [[], []];
    const tools = await codeMode(shop(done));
    const settings = tools.exec.settings({
      onToolExecutionEnd: ({ toolCall, toolOutput }) => toolCall.toolName === "stock" && hooked.push(toolOutput.output),
    });
    assert.match(tools.exec.description, /stock\(input: \{ item: string \}\)/);
    const model = writes("store('n', await tools.stock({item: ' cable '}))", `text(load('n')); ${SHOW_IMAGE}`);
    const toolsContext = { exec: { stock: { user: "ann" } } };
    const messages = await converse({ model, messages: go, toolsContext, ...settings });
    const [text, image] = parts(messages, "tool-result")[1].output.value;
    assert.deepEqual([text.text, image.data.data, done, hooked], ["3", PIXEL, ["ann: cable"], [3]]);
    const other = await converse({ model: writes("text(load('n'))"), ...settings, messages: go });
    assert.match(parts(other, "tool-result")[0].output.value, /^undefined/);
  });

  const answered = (messages, approved) => {
    const { approvalId } = parts(messages, "tool-approval-request").at(-1);
    return [...messages, { role: "tool", content: [{ type: "tool-approval-response", approvalId, approved }] }];
  };
  const lastOutput = (messages) => parts(messages, "tool-result").at(-1).output.value;
  const promptsOf = (model) => [...model.doGenerateCalls, ...model.doStreamCalls].map(({ prompt }) => prompt);
  const byAmount = ({ amount }, { runtimeContext: { most } }) =>
    amount > most ? { type: "denied", reason: "too much" } : amount > 1 ? "user-approval" : "approved";

  for (const [form, toolApproval] of Object.entries({
    object: { refund: byAmount },
    function: ({ toolCall, ...rest }) => (toolCall.toolName === "refund" ? byAmount(toolCall.input, rest) : undefined),
  })) {
    test(`${generate.name}: toolApproval as ${form} decides about each call, with no model between pauses`, async () => {
      const done = [];
      const { exec } = await codeMode(shop(done, false));
      const model = writes(
        "for (const amount of [1, 99, 2, 3]) text(await tools.refund({amount}).catch(e => e.message))",
      );
      const options = { model, ...exec.settings({ toolApproval }), runtimeContext: { most: 50 } };
      let messages = await converse({ ...options, messages: go });
      assert.deepEqual(done, [1]);
      messages = await converse({ ...options, messages: answered(messages, true) });
      const { input } = parts(messages, "tool-call").at(-1).input.call;
      assert.deepEqual([input, done, promptsOf(model).length], [{ amount: 3 }, [1, 2], 1]);
      // The limit is lowered while the last call waits.
      messages = await converse({ ...options, runtimeContext: { most: 2 }, messages: answered(messages, true) });
      const denied = "the tool was not called, because the approval was declined: too much";
      assert.deepEqual(
        [lastOutput(messages).split("\n"), done],
        [
          ["refunded", denied, "refunded", denied],
          [1, 2],
        ],
      );
    });
  }

  test(`${generate.name}: toolApproval can ask about exec itself, before its script begins`, async () => {
    const done = [];
    const settings = (await codeMode(shop(done))).exec.settings({ toolApproval: { exec: "user-approval" } });
    const options = { model: writes("await tools.stock({item: 'a'})"), ...settings };
    const asking = await converse({ ...options, messages: go });
    assert.deepEqual(done, []);
    assert.equal(lastOutput(await converse({ ...options, messages: answered(asking, true) })), "3");
  });

  test(`${generate.name}: a toolApproval that would miss a script's calls stops the script`, async () => {
    const done = [];
    const tools = await codeMode(shop(done, false));
    for (const options of [
      { tools, toolApproval: ({ toolCall }) => (toolCall.toolName === "refund" ? "denied" : undefined) },
      { tools, toolApproval: { refund: "user-approval" } },
      { ...tools.exec.settings(), toolApproval: { refund: "denied" } },
    ]) {
      const warned = once(process, "warning");
      const messages = await converse({ ...options, model: writes("await tools.refund({amount: 1})"), messages: go });
      assert.match(lastOutput(messages), /was not run.*exec\.settings/);
      assert.match((await warned)[0].message, /exec\.settings/);
    }
    assert.deepEqual(done, []);
  });

  test(`${generate.name}: telemetry sees each call as part of its generation, before and after a pause`, async () => {
    const seen = [];
    let generation;
    const integrations = {
      onStart: ({ callId }) => (generation = callId),
      executeTool: ({ toolCall, execute }) => (toolCall.toolName === "exec" || seen.push("wrapped"), execute()),
      onToolExecutionEnd: ({ callId, toolCall: { toolName }, toolContext, functionId }) =>
        toolName === "exec" || seen.push([toolName, callId === generation, toolContext, functionId]),
    };
    const telemetry = { integrations, functionId: "shop", includeToolsContext: { stock: { user: true } } };
    const options = {
      model: writes("await tools.stock({item: 'a'}); await tools.refund({amount: 1})"),
      toolsContext: { exec: { stock: { user: "ann", key: "secret" } } },
      ...(await codeMode(shop([]))).exec.settings({ telemetry }),
    };
    await converse({ ...options, messages: answered(await converse({ ...options, messages: go }), true) });
    assert.deepEqual(seen, [
      "wrapped",
      ["stock", true, { user: "ann" }, "shop"],
      "wrapped",
      ["refund", true, {}, "shop"],
    ]);
  });

  test(`${generate.name}: an error that the SDK would throw is thrown, and not shown to the model`, async () => {
    const refund = () => Promise.reject(new Error("postgres://user:secret@db"));
    const model = writes("await tools.refund({amount: 1}).catch(text)");
    const settings = (await codeMode(shop([]))).exec.settings({ toolApproval: { refund } });
    const errors = [];
    await converse({ model, messages: go, onError: ({ error }) => errors.push(error), ...settings }).catch((error) =>
      errors.push(error),
    );
    assert.deepEqual([errors[0].message, promptsOf(model).length], ["postgres://user:secret@db", 1]);
  });
}

test("a generator's progress is streamed", async () => {
  const seen = latch();
  const execute = async function* () {
    yield "halfway";
    yield await seen.opened;
  };
  const { exec } = await codeMode({ slow: tool({ inputSchema: z.object({}), execute }) });
  const result = streamText({ model: writes("await tools.slow({})"), prompt: "go", ...exec.settings() });
  for await (const { output } of result.fullStream) if (output?.progress?.output === "halfway") seen.open("done");
  assert.equal((await result.toolResults)[0].output.text, "done");
});

test("aborting the generation aborts a script's tools", async () => {
  const controller = new AbortController();
  let stopped;
  const execute = (_, { abortSignal }) => ((stopped = once(abortSignal, "abort")), controller.abort(), stopped);
  const tools = await codeMode({ ...shop([]), hang: tool({ inputSchema: z.object({}), execute }) });
  const options = {
    model: writes("await tools.hang({})"),
    ...tools.exec.settings(),
    prompt: "go",
    abortSignal: controller.signal,
    stopWhen: stepCountIs(9),
  };
  await assert.rejects(generateText(options), { name: "AbortError" });
  await stopped;
});

test("an agent takes the settings, with tools of the model's own and a timeout for a script's tool", async () => {
  const execute = async (_, { abortSignal }) => (abortSignal.aborted || (await once(abortSignal, "abort")), "gave up");
  const { exec } = await codeMode({ hang: tool({ inputSchema: z.object({}), execute }) });
  const settings = exec.settings({ tools: shop([]), timeout: { tools: { hangMs: 1 } } });
  const model = writes("await tools.hang({})");
  const { steps } = await new ToolLoopAgent({ model, ...settings }).generate({ prompt: "go" });
  assert.equal(steps[0].toolResults[0].output.text, "gave up");
  assert.deepEqual(model.doGenerateCalls[0].tools.map(({ name }) => name).sort(), ["exec", "refund", "stock"]);
  assert.throws(() => exec.settings({ toolApproval: { billing__refund: "denied" } }), /for MCP tools, use rules/);
});

test("toolMs is for each call, and execMs ends the script with a list of its calls", async () => {
  const { exec } = await codeMode(shop([]));
  const run = async (timeout, source) => {
    const { content } = await generateText({ model: writes(source), prompt: "go", ...exec.settings({ timeout }) });
    return content.at(-1);
  };
  const slow = await run({ toolMs: 1 }, "await new Promise(done => setTimeout(done, 50, 'ended'))");
  assert.equal(slow.output.text, "ended");
  const endless = "await tools.stock({item: 'a'}); await new Promise(done => setTimeout(done, 1e6))";
  assert.match((await run({ tools: { execMs: 2000 } }, endless)).error.message, /wall[^]*tools\.stock.*succeeded/);
});

test("a script gets what toModelOutput would show the model", async () => {
  const inputSchema = z.object({});
  const person = tool({
    inputSchema,
    outputSchema: z.object({ name: z.string(), pin: z.int() }),
    execute: () => ({ name: "ann", pin: 1234 }),
    toModelOutput: ({ output: { name } }) => ({ type: "json", value: { name } }),
  });
  const file = { type: "file", mediaType: "image/png", data: { type: "data", data: PIXEL } };
  const photo = tool({ inputSchema, execute: () => 1, toModelOutput: () => ({ type: "content", value: [file] }) });
  const { exec } = await codeMode({ person, photo });
  const model = writes("text(await tools.person({})); image((await tools.photo({}))[0])");
  const [{ output }] = (await generateText({ model, prompt: "go", ...exec.settings() })).toolResults;
  assert.deepEqual([output.text, output.files[0].data], ['{"name":"ann"}', PIXEL]);
  assert.doesNotMatch(exec.description, /pin/);
});

test("after a browser has stopped at any point of an approved script, the model gets its whole outcome", async () => {
  const done = [];
  const settings = (await codeMode(shop(done))).exec.settings();
  async function snapshots(model, ui) {
    const messages = await convertToModelMessages(ui, { tools: settings.tools });
    const stream = streamText({ model, messages, stopWhen: stepCountIs(9), ...settings }).toUIMessageStream();
    const message = ui.at(-1).role === "assistant" ? structuredClone(ui.at(-1)) : undefined;
    return Array.fromAsync(readUIMessageStream({ message, stream, terminateOnError: true }));
  }
  const says = (text) => ({ role: "user", parts: [{ type: "text", text }] });
  const source = "text(await tools.refund({amount: 1})); text(await tools.stock({item: 'a'}))";
  const answer = (await snapshots(writes(source), [says("go")])).at(-1);
  const question = answer.parts.at(-1);
  Object.assign(question, { state: "approval-responded", approval: { ...question.approval, approved: true } });

  const states = await snapshots(writes(), [says("go"), answer]);
  // `ai` itself refuses a new message after a call without any result, as it does for a direct tool.
  const whole = states.filter(({ parts }) => parts.every(({ state }) => !state || state === "output-available"));
  assert.ok(whole.some(({ parts }) => parts.at(-1).preliminary));
  for (const state of whole) {
    const model = writes();
    await snapshots(model, [says("go"), state, says("and?")]);
    const results = model.doStreamCalls[0].prompt
      .filter(({ role }) => role === "tool")
      .flatMap(({ content }) => content);
    assert.deepEqual(
      results.map(({ output }) => output.value),
      ["refunded\n3"],
    );
  }
  assert.deepEqual(done, [1, "a"]);
});
