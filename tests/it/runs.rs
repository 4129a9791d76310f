//! Runs that pause, and the continuations that carry them.

use std::collections::HashSet;

use base64::{Engine, engine::general_purpose::STANDARD};
use cellhost::client::{CellErrorKind, Client, Code, Error, Limits, PendingCall, Progress, Resume, Run, State, Tool};
use rustix::process::Signal;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::{
    mcp::listing,
    support::{BINARY, Files, Server, assert_has, assert_refused, cellhost, eventually, is_alive},
};

pub const KEEP_NONE: [&str; 2] = ["--max-kept-runs", "0"];

pub fn run_of(source: &str) -> Run {
    Run::new(source).tool(Tool::declared("t"))
}

pub fn calls(progress: &Progress) -> &[PendingCall] {
    if let State::Pending(calls) = &progress.outcome.state { calls } else { &[] }
}

pub fn resume(progress: &Progress) -> Resume {
    Resume::new(progress.continuation.clone().unwrap_or_else(|| panic!("{progress:?}")))
}

/// Answers the oldest open call.
fn answer(progress: &Progress, output: impl Into<Value>) -> Resume {
    resume(progress).output(&calls(progress)[0].invocation_id, &output.into())
}

#[track_caller]
fn assert_reason(result: Result<Progress, Error>, reason: &str, part: &str) {
    let Err(Error::Refused(refusal)) = result else { panic!("{result:?}") };
    assert_eq!(refusal.reason, reason, "{refusal}");
    assert_has(refusal, part);
}

/// Packs records as `docs/runs.md` says, which is all that a forger needs.
fn seal(records: &[u8]) -> Vec<u8> {
    let packed = miniz_oxide::deflate::compress_to_vec(records, 1);
    [b"CHC\x01", &Sha256::digest(&packed)[..8], &packed].concat()
}

/// Replaces some bytes of a continuation's records with as many others.
fn forge(progress: &Progress, old: &[u8], new: &[u8]) -> Resume {
    let mut records = miniz_oxide::inflate::decompress_to_vec(&progress.continuation.as_ref().unwrap()[12..]).unwrap();
    let at = memchr::memmem::find(&records, old).unwrap();
    records[at..at + old.len()].copy_from_slice(new);
    Resume::new(seal(&records))
}

#[tokio::test]
async fn a_run_outlives_its_server_at_every_step() {
    let source = "let sum = 0; const salt = crypto.randomUUID();
        for (let n = 1; n <= 50; n++) { text(n); store('n', n + load('n')); sum += await tools.t({ n, salt, at: Date.now() }) }
        text(sum)";
    let mut server = Server::start(&[]).await;
    let mut progress = server.client().await.run(run_of(source).store([("n".into(), "1".into())])).await.unwrap();
    let (mut made, mut output) = (Vec::new(), vec![progress.outcome.text()]);
    while let [call] = calls(&progress) {
        let n = call.parse::<Value>().unwrap()["n"].as_u64().unwrap();
        made.push((n, call.invocation_id.clone()));
        server.process.kill().await.unwrap();
        server = Server::start(&[]).await;
        progress = server.client().await.resume(answer(&progress, n * n)).await.unwrap();
        output.push(progress.outcome.text());
    }
    assert!(made.iter().map(|(n, _)| *n).eq(1..=50));
    assert_eq!(made.iter().map(|(_, id)| id).collect::<HashSet<_>>().len(), 50);
    assert_eq!(output, (1..=50).chain([42_925]).map(|n| n.to_string()).collect::<Vec<_>>());
    assert_eq!((progress.outcome.usage.tool_calls, &*progress.store["n"]), (50, "1276"));
}

#[tokio::test]
async fn results_come_before_timers_that_fell_due() {
    for flags in [&[][..], &KEEP_NONE] {
        let server = Server::start(flags).await;
        let client = server.client().await;
        let source = "const late = new Promise(resolve => setTimeout(() => resolve('timeout'))), other = tools.t();
            text(await Promise.race([tools.t(), late])); await late; text('late');
            for (;;) { await new Promise(resolve => setTimeout(resolve)); text('tick') }";
        let paused = client.run(run_of(source)).await.unwrap();
        assert_eq!((calls(&paused).len(), &*paused.outcome.text()), (2, ""));
        let answered = resume(&paused).output(&calls(&paused)[1].invocation_id, &json!("result"));
        let answered = client.resume(answered).await.unwrap();
        assert_eq!((calls(&answered), &*answered.outcome.text()), (&calls(&paused)[..1], "result\nlate"));
        assert_eq!(client.resume(resume(&answered)).await.unwrap().outcome.text(), "tick");
        assert_eq!(client.resume(resume(&paused)).await.unwrap().outcome.text(), "timeout\nlate");
    }
}

#[tokio::test]
async fn a_repeated_resume_makes_calls_with_the_same_ids_only_if_they_are_the_same() {
    let server = Server::start(&[]).await;
    let client = server.client().await;
    let source = "await tools.t([await tools.t(), Math.random()])";
    let (paused, other) = (client.run(run_of(source)).await.unwrap(), client.run(run_of(source)).await.unwrap());
    assert_ne!(calls(&paused), calls(&other));
    let next = async |output| client.resume(answer(&paused, output)).await.unwrap();
    let (kept, replayed, changed) = (next(1).await, next(1).await, next(2).await);
    assert_eq!(calls(&kept), calls(&replayed));
    assert_ne!(calls(&kept)[0].invocation_id, calls(&changed)[0].invocation_id);
    let late = client.resume(resume(&kept).error(&calls(&paused)[0].invocation_id, "late")).await.unwrap();
    assert_eq!(calls(&late), calls(&kept));
}

#[tokio::test]
async fn a_run_keeps_its_zone_and_locale() {
    let host = async |zone, locale| {
        Server::spawn(cellhost().env("TZ", zone).env("LC_ALL", locale).args(["serve", "--listen=grpc://127.0.0.1:0"]))
            .await
    };
    let (berlin, tokyo) = (host("Europe/Berlin", "de_DE.UTF-8").await, host("JST-9", "C").await);
    let source =
        "await tools.t(); text([new Date(1e12).getHours(), 1.5.toLocaleString(), String(new Date(0)).slice(25, 33)])";
    for (first, second, expected) in
        [(&berlin, &tokyo, r#"[3,"1,5","GMT+0100"]"#), (&tokyo, &berlin, r#"[10,"1.5","GMT+0900"]"#)]
    {
        let paused = first.client().await.run(run_of(source)).await.unwrap();
        assert_eq!(second.client().await.resume(answer(&paused, 0)).await.unwrap().outcome.text(), expected);
    }
}

#[tokio::test]
async fn a_bad_resume_is_refused_and_loses_nothing() {
    let server = Server::start(&[]).await;
    let client = server.client().await;
    let first = client.run(run_of("text(await tools.t('one') + await tools.t('two'))      ")).await.unwrap();
    let paused = client.resume(answer(&first, 1)).await.unwrap();
    let good = paused.continuation.clone().unwrap();
    let flipped = good.iter().enumerate().map(|(at, byte)| byte ^ u8::from(at == 40)).collect::<Vec<_>>();
    let records = miniz_oxide::inflate::decompress_to_vec(&good[12..]).unwrap();
    for (bad, reason, part) in [
        (resume(&paused).output(uuid::Uuid::nil(), &json!(1)), "UNKNOWN_ID", "results[0]"),
        (resume(&paused).output(uuid::Uuid::nil(), &json!(1)), "UNKNOWN_ID", "results[0]"),
        (Resume::new(STANDARD.encode(&good)), "BAD_CONTINUATION", "not one that cellhost made"),
        (Resume::new(flipped), "BAD_CONTINUATION", "checksum"),
        (Resume::new(&good[..good.len() - 1]), "BAD_CONTINUATION", "checksum"),
        (Resume::new([b"CHC\x09", &good[4..]].concat()), "BAD_CONTINUATION", "version 9"),
        (Resume::new(seal(&records[..records.len() - 1])), "BAD_CONTINUATION", "cannot be read"),
        (Resume::new(vec![0; (16 << 20) + 1]), "LIMIT_EXCEEDED", "continuation limit of 16 MiB"),
        (Resume::new(seal(&vec![0; (64 << 20) + 1])), "LIMIT_EXCEEDED", "unpacked continuation limit of 64 MiB"),
        (Resume::new(seal(&[records.clone(), b"\x02\x12\0".repeat(600_000)].concat())), "LIMIT_EXCEEDED", "unpacked"),
        (forge(&paused, b"'two'", b"'TWO'"), "REPLAY_DIVERGED", "call 2 is not the one"),
        (forge(&paused, b"await tools.t('two')", b"2                   "), "REPLAY_DIVERGED", "it ended"),
        (forge(&paused, b"tools.t('two'))      ", b"new Promise(()=>{})) "), "REPLAY_DIVERGED", "fewer calls"),
    ] {
        assert_reason(client.resume(bad).await, reason, part);
    }
    assert_eq!(client.resume(answer(&paused, 2)).await.unwrap().outcome.text(), "3");
}

#[tokio::test]
async fn a_continuation_grants_no_limit() {
    let (generous, strict) = (
        Server::start(&[]).await,
        Server::start(&["--max-cell-memory=8MiB", "--max-pending-calls=2", "--max-store-size=1KiB"]).await,
    );
    let (generous, strict) = (generous.client().await, strict.client().await);
    let pause =
        async |source| generous.run(run_of(source).limits(Limits::default().memory_bytes(1 << 28))).await.unwrap();

    let after = strict.resume(answer(&pause("await tools.t(); new ArrayBuffer(1 << 25)").await, 0)).await.unwrap();
    assert!(matches!(after.outcome.state, State::Failed(error) if error.kind == CellErrorKind::MemoryLimit));
    assert_reason(
        strict.resume(resume(&pause("new ArrayBuffer(1 << 25); await tools.t()").await)).await,
        "REPLAY_FAILED",
        "8 MiB",
    );
    assert_reason(
        strict.resume(resume(&pause("tools.t(); tools.t(); await tools.t()").await)).await,
        "REPLAY_DIVERGED",
        "fewer calls",
    );
    let storing = "try { store('k', 'x'.repeat(2000)) } catch { await tools.t(); text('refused') } await tools.t()";
    assert_reason(strict.resume(resume(&pause(storing).await)).await, "REPLAY_DIVERGED", "met a limit");
    let refused = strict.run(run_of(storing)).await.unwrap();
    assert_eq!(generous.resume(answer(&refused, 0)).await.unwrap().outcome.text(), "refused");
    // A call that a limit refused stays refused where there is no such limit.
    let refused = strict
        .run(run_of("for (const r of await Promise.allSettled([1, 2, 3].map(tools.t))) text(r.status)").edition(1))
        .await
        .unwrap();
    let all =
        calls(&refused).iter().fold(resume(&refused), |resume, call| resume.output(&call.invocation_id, &json!(0)));
    assert_eq!(generous.resume(all).await.unwrap().outcome.text(), "fulfilled\nfulfilled\nrejected");
}

#[tokio::test]
async fn a_run_fails_for_its_size_only_when_it_has_to_pause() {
    let server = Server::start(&["--max-message-size", "1MiB"]).await;
    let client = server.client().await;
    let noise = (0..20_000).map(|_| uuid::Uuid::new_v4().to_string()).collect::<String>();
    let paused = client
        .run(run_of("const r = await tools.t(); text(r.length); if (r[0] === '!') await tools.t()"))
        .await
        .unwrap();
    assert_eq!(client.resume(answer(&paused, &*noise)).await.unwrap().outcome.state, State::Completed);
    let failed = client.resume(answer(&paused, format!("!{noise}"))).await.unwrap();
    assert_eq!((failed.outcome.text(), failed.continuation), ("720001".into(), None));
    assert!(
        matches!(failed.outcome.state, State::Failed(error) if error.kind == CellErrorKind::ContinuationLimit && error.message.contains("These calls had been made"))
    );
    assert_refused(client.resume(Resume::new([])).await.unwrap_err(), Code::INVALID_ARGUMENT);
}

#[tokio::test]
async fn kept_processes_are_few_brief_and_dispensable() {
    let live = |server: &Server| server.cells().into_iter().filter(|&pid| is_alive(pid)).count();
    const SPARES: usize = 2;
    let pause = async |client: &Client| client.run(run_of("text(await tools.t())")).await.unwrap();

    let server = Server::start(&["--max-kept-runs=3", "--max-cells=1", "--kept-run-time=1h"]).await;
    let client = server.client().await;
    for _ in 0..8 {
        pause(&client).await;
    }
    let paused = pause(&client).await;
    eventually(async || live(&server) == 3 + SPARES).await;
    let killed = server.cells();
    killed.iter().filter(|&&pid| is_alive(pid)).for_each(|&pid| server.signal(pid, Signal::KILL));
    eventually(async || !killed.iter().any(|&pid| is_alive(pid))).await;
    assert_eq!(client.resume(answer(&paused, 5)).await.unwrap().outcome.text(), "5");
    pause(&client).await;
    server.stop().await;

    let server = Server::start(&["--kept-run-time", "10ms"]).await;
    for _ in 0..4 {
        pause(&server.client().await).await;
    }
    eventually(async || live(&server) <= SPARES).await;
}

#[tokio::test]
async fn a_resume_replays_if_the_kept_process_died_before_the_host_noticed() {
    let server = Server::start(&["--kept-run-time=1h"]).await;
    let client = server.client().await;
    for round in 0..20 {
        let paused = client.run(run_of("text(await tools.t())")).await.unwrap();
        // The host is frozen, so that it learns of the death and of the request in the same moment.
        server.signal(server.pid, Signal::STOP);
        let killed = server.cells();
        killed.iter().for_each(|&pid| server.signal(pid, Signal::KILL));
        eventually(async || !killed.iter().any(|&pid| is_alive(pid))).await;
        let (resumed, ()) = tokio::join!(client.resume(answer(&paused, round)), async {
            // The client's tasks share this thread, and need a few turns to write the request.
            for _ in 0..16 {
                tokio::task::yield_now().await;
            }
            server.signal(server.pid, Signal::CONT);
        });
        let outcome = resumed.unwrap().outcome;
        assert_eq!((outcome.text(), outcome.state), (round.to_string(), State::Completed));
    }
}

/// The fixture was paused under another zone and locale, after using every kind of record.
#[tokio::test]
async fn a_version_1_continuation_finishes_its_run() {
    let fixture: Value = serde_json::from_str(include_str!("../fixtures/continuation-v1.json")).unwrap();
    let files = Files::new();
    let server =
        Server::start(&["--mcp-config", &listing(&files, &json!({ "inner": { "command": BINARY, "args": ["mcp"] } }))])
            .await;
    let resume = Resume::new(STANDARD.decode(fixture["continuation"].as_str().unwrap()).unwrap());
    let resume = resume.output(fixture["invocation_id"].as_str().unwrap(), &json!("last"));
    let finished = server.client().await.resume(resume).await.unwrap();
    assert_eq!(
        (finished.outcome.text(), json!(finished.store)),
        (fixture["text"].as_str().unwrap().into(), fixture["store"].clone())
    );
    assert_eq!(finished.outcome.state, State::Completed);
}
