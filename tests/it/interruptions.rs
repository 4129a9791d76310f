//! What happens around a script, and not in it, loses none of its work.

use base64::{Engine, engine::general_purpose::STANDARD};
use cellhost::client::{Code, Error, Progress, Resume, Run, State};
use rand::{RngExt, SeedableRng, rngs::ChaCha8Rng};
use rustix::process::Signal;
use serde_json::json;
use tokio::task::JoinHandle;

use crate::{
    approvals::ECHOES,
    mcp::host_of,
    runs::{KEEP_NONE, calls, resume, run_of},
    support::{Files, Server, assert_refused, eventually, mcp::FakeMcp, parked, soon},
};

#[tokio::test]
async fn a_pause_of_any_size_can_be_replayed() {
    let files = Files::new();
    let server = Server::start(&[&KEEP_NONE[..], &["--ledger", &files.path("ledger")]].concat()).await;
    let (client, mut random) = (server.client().await, ChaCha8Rng::seed_from_u64(3));
    let noise = STANDARD.encode(Vec::from_iter((0..200_000).map(|_| random.random::<u8>())));
    for size in (57_000..62_000).step_by(125).chain((62_000..noise.len()).step_by(2503)) {
        let (id, run) = (size.to_string(), run_of("const data = await tools.t(); await tools.t(); text(data.length)"));
        for is_durable in [false, true] {
            let mut progress =
                client.run(if is_durable { run.clone().run_id(&id) } else { run.clone() }).await.unwrap();
            for output in [&noise[..size], ""] {
                let next = if is_durable { Resume::of_run(&id) } else { resume(&progress) };
                let answered = client.resume(next.output(&calls(&progress)[0].invocation_id, &json!(output))).await;
                progress = answered.unwrap_or_else(|error| panic!("{size}: {error}"));
            }
            assert_eq!(progress.outcome.text(), id);
        }
    }
}

/// Hosts that share a ledger and an MCP server.
struct Durable {
    fake: FakeMcp,
    files: Files,
}

impl Durable {
    async fn new() -> Self {
        Self { fake: FakeMcp::start().await, files: Files::new() }
    }

    async fn host(&self, flags: &[&str]) -> Server {
        host_of(&self.fake, &[&["--ledger", &self.files.path("ledger"), "--ledger-lease=1s"], flags].concat()).await
    }

    /// Returns once the ledger has the run and a process runs it.
    async fn begin(&self, host: &Server, source: &str) -> JoinHandle<Result<Progress, Error>> {
        let (client, run) = (host.client().await, request(source));
        let running = tokio::spawn(async move { client.run(run).await });
        eventually(async || host.client().await.get_run("r").await.is_ok() && !host.cells().is_empty()).await;
        running
    }

    /// Repeats the request, and expects one write and the text `done`.
    async fn finish(&self, host: &Server, source: &str) {
        let client = host.client().await;
        let progress = soon(async {
            loop {
                match client.run(request(source)).await {
                    Err(Error::Refused(refusal)) if refusal.reason == "RUN_BUSY" => {}
                    result => break result.unwrap(),
                }
            }
        });
        let outcome = progress.await.outcome;
        assert_eq!((outcome.text(), outcome.state, self.fake.count(ECHOES)), ("done".into(), State::Completed, 1));
    }
}

fn request(source: &str) -> Run {
    Run::new(source).mcp_server("fake").run_id("r")
}

const WAIT_THEN_WRITE: &str = "await new Promise(r => setTimeout(r, 2500)); await tools.fake__echo({}); text('done')";
const WRITE_THEN_WAIT: &str = "await tools.fake__echo({}); await tools.fake__whoami({});
    await new Promise(r => setTimeout(r, 2500)); text('done')";

#[tokio::test]
async fn a_durable_run_outlives_a_crash_before_its_first_commit() {
    let durable = Durable::new().await;
    let mut host = durable.host(&[]).await;
    let running = durable.begin(&host, WAIT_THEN_WRITE).await;
    host.process.kill().await.unwrap();
    running.await.unwrap().unwrap_err();
    durable.finish(&durable.host(&[]).await, WAIT_THEN_WRITE).await;
}

#[tokio::test]
async fn a_signal_to_every_process_is_not_a_durable_runs_result() {
    for (source, earlier_calls) in [(WAIT_THEN_WRITE, 0), (WRITE_THEN_WAIT, 2)] {
        let durable = Durable::new().await;
        let host = durable.host(&["--shutdown-grace=1ms"]).await;
        let running = durable.begin(&host, source).await;
        durable.fake.received("tools/call", earlier_calls).await;
        host.children("").into_iter().for_each(|child| host.signal(child, Signal::TERM));
        host.stop().await;
        assert_refused(running.await.unwrap().unwrap_err(), Code::UNAVAILABLE);
        durable.finish(&durable.host(&[]).await, source).await;
    }
}

#[tokio::test]
async fn a_killed_process_is_not_a_durable_runs_result() {
    let durable = Durable::new().await;
    let host = durable.host(&[]).await;
    let running = durable.begin(&host, WRITE_THEN_WAIT).await;
    durable.fake.received("tools/call", 2).await;
    host.cells().into_iter().for_each(|cell| host.signal(cell, Signal::KILL));
    let Err(Error::Refused(refusal)) = running.await.unwrap() else { panic!("the run has ended") };
    assert_eq!((refusal.code, &*refusal.reason), (Code::UNAVAILABLE, "RUN_INTERRUPTED"));
    durable.finish(&host, WRITE_THEN_WAIT).await;
}

#[tokio::test]
async fn others_use_of_memory_is_not_a_durable_runs_result() {
    let durable = Durable::new().await;
    let host = durable.host(&["--max-memory=400MiB"]).await;
    let source = "const kept = new Uint8Array(200e6).fill(1); await tools.fake__echo({}); await tools.fake__whoami({});
        await new Promise(r => setTimeout(r, 5000)); text('done')";
    let running = durable.begin(&host, source).await;
    durable.fake.received("tools/call", 2).await;
    let session = host.session().await;
    let hoard = "globalThis.kept = new Uint8Array(110e6).fill(1)";
    let neighbours = [parked(&session, hoard).await, parked(&session, hoard).await];
    assert_refused(running.await.unwrap().unwrap_err(), Code::UNAVAILABLE);
    for neighbour in neighbours {
        neighbour.terminate().await.unwrap();
    }
    durable.finish(&host, source).await;
}
