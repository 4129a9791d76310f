//! Runs that pause, and the handles of their pauses.

use std::collections::HashSet;

use cellhost::client::{
    CellErrorKind, Client, Code, Error, Limits, PendingCall, Progress, Resume, Run, State, Tool, ToolFailure,
};
use futures_util::future::join_all;
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::{Files, Server, assert_has, assert_refused, cellhost, eventually, is_alive};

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
pub fn answer(progress: &Progress, output: impl Into<Value>) -> Resume {
    resume(progress).output(&calls(progress)[0].invocation_id, &output.into())
}

#[track_caller]
pub fn assert_reason(result: Result<Progress, Error>, reason: &str, part: &str) {
    let Err(Error::Refused(refusal)) = result else { panic!("{result:?}") };
    assert_eq!(refusal.reason, reason, "{refusal}");
    assert_has(refusal, part);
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
        let unanswered = client.run(run_of(source)).await.unwrap();
        assert_eq!(client.resume(resume(&unanswered)).await.unwrap().outcome.text(), "timeout\nlate");
    }
}

#[tokio::test]
async fn a_call_is_answered_once_and_only_with_the_handle_of_a_pause_at_which_it_was_open() {
    let servers = [Server::start(&[]).await, Server::start(&[]).await];
    let clients = join_all(servers.iter().map(Server::client)).await;
    let client = &clients[0];
    let source = "text('a'); const first = await tools.t(); text('b'); text('c' + await tools.t(first))";
    let first = client.run(run_of(source)).await.unwrap();
    assert!(first.continuation.as_ref().unwrap().len() < 80);

    let racing = clients.iter().cycle().zip(0..8).map(|(client, output)| client.resume(answer(&first, output)));
    let raced: Vec<_> = join_all(racing).await.into_iter().map(Result::unwrap).collect();
    let (winners, losers): (Vec<_>, Vec<_>) = raced.iter().partition(|progress| progress.ignored_results.is_empty());
    let [second] = winners[..] else { panic!("{raced:?}") };
    assert!(!calls(second)[0].repeated);
    for loser in losers {
        assert_eq!((calls(loser), &loser.continuation), (calls(second), &second.continuation));
        assert_eq!((&*loser.outcome.text(), calls(loser)[0].repeated), ("b", true));
    }

    let too_early = resume(&first).output(&calls(second)[0].invocation_id, &json!(0));
    assert_reason(client.resume(too_early).await, "UNKNOWN_ID", "results[0]");
    for (request, text) in [(answer(second, 1), "c1"), (answer(second, 2), "c1"), (answer(&first, 3), "b\nc1")] {
        assert_eq!(client.resume(request).await.unwrap().outcome.text(), text);
    }
}

#[tokio::test]
async fn a_stale_no_does_not_become_the_failure_of_a_call_that_was_approved() {
    let server = Server::start(&[]).await;
    let client = server.client().await;
    let run = Run::new("text(await tools.pay().catch(error => error.delivery))").tool(Tool::declared("pay").ask());
    let asking = client.run(run.clone()).await.unwrap();
    let id = &calls(&asking)[0].invocation_id;
    assert_reason(client.resume(answer(&asking, 1)).await, "INVALID_FIELD", "needs approve");
    let approved = client.resume(resume(&asking).approve(id)).await.unwrap();
    assert!(!calls(&approved)[0].needs_approval && !calls(&approved)[0].repeated);
    let stale = client.resume(resume(&asking).error(id, "no")).await.unwrap();
    assert_eq!((calls(&stale), &stale.ignored_results[..]), (calls(&approved), &[id.clone()][..]));
    assert_eq!(client.resume(answer(&approved, "paid")).await.unwrap().outcome.text(), "paid");

    let asking = client.run(run).await.unwrap();
    let id = &calls(&asking)[0].invocation_id;
    for request in [resume(&asking).error(id, "no"), resume(&asking).approve(id)] {
        assert_eq!(client.resume(request).await.unwrap().outcome.text(), "not_sent");
    }
}

#[tokio::test]
async fn an_approved_call_stays_approved_on_every_host_and_takes_only_its_tools_result() {
    let servers = [Server::start(&[]).await, Server::start(&[]).await];
    let clients = join_all(servers.iter().map(Server::client)).await;
    let run = Run::new("text(await tools.pay().catch(error => error.delivery))").tool(Tool::declared("pay").ask());
    for (run_id, expected) in [("paid", "paid"), ("failed", "failed")] {
        let asking = clients[0].run(run.clone().run_id(run_id)).await.unwrap();
        let (id, by_name) = (&calls(&asking)[0].invocation_id, Resume::of_run(run_id));
        for host in [0, 0, 1, 0, 1] {
            clients[host].resume(by_name.clone().approve(id)).await.unwrap();
            assert_reason(
                clients[host].resume(by_name.clone().error(id, "no")).await,
                "INVALID_FIELD",
                "cannot decline",
            );
        }
        let last =
            if run_id == "paid" { answer(&asking, "paid") } else { by_name.failure(id, ToolFailure::new("no funds")) };
        assert_eq!(clients[0].resume(last).await.unwrap().outcome.text(), expected);
    }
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
    let first = client.run(run_of("text(await tools.t('one') + await tools.t('two'))")).await.unwrap();
    let paused = client.resume(answer(&first, 1)).await.unwrap();
    let good = paused.continuation.clone().unwrap();
    for _ in 0..2 {
        let unknown = resume(&paused).output(uuid::Uuid::nil(), &json!(1));
        assert_reason(client.resume(unknown).await, "UNKNOWN_ID", "results[0]");
    }
    assert_reason(client.resume(Resume::new(&good[..good.len() - 1])).await, "BAD_CONTINUATION", "damaged");
    for at in 0..good.len() {
        let mut changed = good.clone();
        changed[at] = if good[at] == b'A' { b'B' } else { b'A' };
        client.resume(Resume::new(changed)).await.unwrap_err();
    }
    assert_refused(client.resume(Resume::new([])).await.unwrap_err(), Code::INVALID_ARGUMENT);
    let files = Files::new();
    let elsewhere = Server::start(&["--ledger", &files.path("other")]).await;
    assert_reason(elsewhere.client().await.resume(resume(&paused)).await, "UNKNOWN_PAUSE", "another ledger");
    assert_eq!(client.resume(answer(&paused, 2)).await.unwrap().outcome.text(), "3");
}

#[tokio::test]
async fn a_pause_grants_no_limit() {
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
async fn a_pause_may_be_larger_than_a_message_but_not_than_its_limit() {
    let server = Server::start(&["--max-message-size=16MiB", "--max-memory=256MiB"]).await;
    let client = server.client().await;
    let source = "for (let n = 0; ; n++) text((await tools.t(n)).length)";
    let (mut progress, large, mut steps) = (client.run(run_of(source)).await.unwrap(), "x".repeat(12 << 20), 0);
    while progress.continuation.is_some() {
        progress = client.resume(answer(&progress, &*large)).await.unwrap();
        steps += 1;
    }
    let State::Failed(error) = progress.outcome.state else { panic!("{progress:?}") };
    assert_eq!((steps, error.kind), (6, CellErrorKind::ContinuationLimit));
    assert_has(&error, "journal limit of 64 MiB\nThese calls had been made");
    assert!(error.message.ends_with("tools.t(5): succeeded"), "{error}");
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
