//! What cellhost adds to a turn and to each event, over speaking to the app-server directly.
//!
//! `CODEX=/path/to/codex cargo bench --bench turns`

#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic, reason = "a benchmark fails by panicking")]

#[allow(dead_code, unused_imports, reason = "shared with the tests")]
#[path = "../tests/it/support/mod.rs"]
mod support;

use std::time::{Duration, Instant};

use serde_json::json;
use support::{
    codex::{AppServer, Codex},
    fake::Fake,
    turns::{Events, prompt},
    v1,
};

const TURNS: usize = 60;
const EVENTS: usize = 2000;

fn median(mut times: Vec<Duration>) -> f64 {
    times.sort_unstable();
    times[times.len() / 2].as_secs_f64() * 1e3
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    whole_turns().await;
    single_events().await;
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
