//! What cellhost adds to a turn and to each event, over speaking to the app-server directly.
//!
//! `CODEX=/path/to/codex cargo bench --bench turns`

#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic, reason = "a benchmark fails by panicking")]

#[allow(dead_code, unused_imports, reason = "shared with the tests")]
#[path = "../tests/it/support/mod.rs"]
mod support;

use std::time::{Duration, Instant};

use cellhost::client::{Prompt, Tool, Transcript};
use serde_json::json;
use support::{
    Files,
    codex::{AppServer, Codex},
    fake::Fake,
    median,
    turns::{Events, prompt, result_of, script},
    v1,
};

const TURNS: usize = 60;
const EVENTS: usize = 2000;
const CALLERS: usize = 10;
const CONVERSATIONS: usize = 200;

#[tokio::main(flavor = "current_thread")]
async fn main() {
    whole_turns().await;
    many_conversations().await;
    copies().await;
    single_events().await;
}

/// The CPU time of the server alone, since Codex and the model are what keep the machine busy.
async fn many_conversations() {
    const ROUNDS: usize = 3;
    let (codex, files) = (Codex::set_up().await, Files::new());
    let tokens = files.write("tokens", (0..CALLERS).map(|name| format!("{name} {name}\n")).collect::<String>());
    let host = codex.host(&["--token-file", &tokens, "--audit-log", &files.path("audit")]).await;
    let clients =
        futures_util::future::join_all((0..CALLERS).map(async |name| host.client_with(&name.to_string()).await)).await;
    let cpu_time = || cellhost_sandbox::kernel::cpu_time(host.pid).unwrap();
    for (round, what) in (0..ROUNDS).zip(["a first turn", "a later turn", "a turn with a script and a call"]) {
        let (began, used) = (Instant::now(), cpu_time());
        let turns = (0..CONVERSATIONS).map(async |serial| {
            let tool = Tool::new("t", |_| async { Ok(json!("answer")) });
            let tool = tool.input_schema(&json!({ "type": "object", "required": ["n"] }));
            let step = if round + 1 < ROUNDS {
                json!({ "say": "answer", "n": round })
            } else {
                json!({ "exec": "text(await tools.t({n: 1}))" })
            };
            let prompt =
                script(json!([step])).conversation(serial.to_string()).request_id(round.to_string()).tool(tool);
            let result = clients[serial % CALLERS].run_turn(prompt).await.unwrap().finish().await.unwrap();
            assert!(result.text.contains("answer"), "{result:?}");
        });
        futures_util::future::join_all(turns).await;
        let each = (cpu_time() - used).as_secs_f64() * 1e3 / CONVERSATIONS as f64;
        println!(
            "{CONVERSATIONS} at once, {what}: {:.1?} in all, {each:.1} ms of the server's CPU each",
            began.elapsed()
        );
    }
}

/// What the copy of a history costs.
async fn copies() {
    const HISTORY: usize = 100;
    let codex = Codex::set_up().await;
    let host = codex.host(&[]).await;
    let client = host.client().await;
    let turn =
        |serial: usize| script(json!([{ "say": format!("{serial} {}", "word ".repeat(200)) }])).conversation("k");
    for serial in 0..HISTORY {
        result_of(&client, turn(serial).request_id(serial.to_string())).await;
    }
    let mut times: [Vec<Duration>; 4] = Default::default();
    for serial in HISTORY..HISTORY + 5 {
        let changed: Prompt = turn(2 * serial).instructions(serial.to_string()).update_if_changed();
        let mut began = Instant::now();
        let mut lap = |kind: usize| times[kind].push(std::mem::replace(&mut began, Instant::now()).elapsed());
        result_of(&client, turn(serial)).await;
        lap(0);
        result_of(&client, changed).await;
        lap(1);
        client.fork_conversation("k", serial.to_string(), None).await.unwrap();
        lap(2);
        client.list_items(Transcript::of("k")).await.unwrap();
        lap(3);
    }
    let [plain, changed, fork, page] = times.map(median);
    println!(
        "after {HISTORY} turns, a change: {:+.0} ms; a fork: {fork:.0} ms; a page of items: {page:.0} ms",
        changed - plain
    );
}

/// Real Codex and the mock model. The three kinds take turns, so that drift falls on all alike.
async fn whole_turns() {
    let (theirs, ours) = (Codex::set_up().await, Codex::set_up().await);
    let (mut direct, host) = (AppServer::start(&theirs, &theirs.program, &[]).await, ours.host(&[]).await);
    let features =
        ["features.shell_tool", "features.view_image", "features.goals", "features.multi_agent", "agents.enabled"];
    let config: serde_json::Map<_, _> = features.into_iter().map(|name| (name.into(), false.into())).collect();
    let settings = json!({ "cwd": "/", "sandbox": "read-only", "approvalPolicy": "never", "config": config });
    let thread = direct.request("thread/start", settings).await["thread"]["id"].take();
    let mut agents = host.agents().await;
    let mut times: [Vec<Duration>; 3] = Default::default();
    for serial in 0..TURNS {
        let steps = json!([{ "say": serial.to_string() }]);
        let began = Instant::now();
        direct.turn(&thread, steps.clone()).await;
        times[0].push(began.elapsed());
        let recorded = v1::RunTurnRequest { request_id: serial.to_string(), ..prompt("recorded", &steps) };
        for (request, times) in [prompt("plain", &steps), recorded].into_iter().zip(&mut times[1..]) {
            let began = Instant::now();
            let result = Events::new(agents.run_turn(request).await.unwrap().into_inner()).result().await;
            times.push(began.elapsed());
            assert_eq!(result.text, serial.to_string());
        }
    }
    let [direct, plain, recorded] = times.map(median);
    println!("a turn, directly: {direct:.1} ms");
    println!("through cellhost: {:+.1} ms; with a request_id: {:+.1} ms", plain - direct, recorded - direct);
}

/// A scripted app-server, since only there is it known when an event was written. The figure is the whole
/// way from that write to the caller, so what cellhost adds is less.
async fn single_events() {
    let mut fake = Fake::start().await;
    let host = fake.host(&[]).await;
    let naming = async {
        let start = fake.expect("turn/start").await;
        fake.name_turn(&start, "U");
    };
    let mut events = tokio::join!(host.run_turn(prompt("", "hi")), naming).0.unwrap();
    let mut times = Vec::new();
    for _ in 0..EVENTS {
        let began = Instant::now();
        fake.notify("item/agentMessage/delta", "U", json!({ "itemId": "m", "delta": "word " }));
        events.next().await;
        times.push(began.elapsed());
    }
    println!("an event, from the app-server's write to the caller: {:.3} ms", median(times));
}
