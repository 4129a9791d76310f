//! Runs that have a name.

use std::collections::BTreeMap;

use cellhost::client::{Client, Code, Progress, Resume, Run, RunState, State};
use serde_json::json;

use crate::{
    approvals::ECHOES,
    mcp::{host_of, listing},
    runs::{calls, run_of},
    support::{Files, Server, assert_has, assert_refused, cellhost, finish, http_get, mcp::FakeMcp},
};

#[tokio::test]
async fn every_request_is_safe_to_repeat_and_an_approval_outlives_its_host() {
    let (fake, files) = (FakeMcp::start().await, Files::new());
    let flags = [
        "--ledger",
        &files.path("ledger"),
        "--ask=writes",
        "--token-file",
        &files.write("tokens", "ann a\nbob b"),
        "--allow-mcp=*",
    ];
    let run = Run::new("text('one'); await tools.fake__echo({ n: 1 }); text('two')")
        .mcp_server("fake")
        .can_approve()
        .run_id("r");
    let paused = host_of(&fake, &flags).await.client_with("a").await.run(run.clone()).await.unwrap();

    let server = host_of(&fake, &flags).await;
    let (ann, bob) = (server.client_with("a").await, server.client_with("b").await);
    assert_eq!(calls(&ann.run(run.clone()).await.unwrap()), calls(&paused));
    assert_refused(ann.run(Run::new("other").run_id("r")).await.unwrap_err(), Code::ALREADY_EXISTS);
    assert_refused(
        ann.run(run.clone().store(BTreeMap::from([("k".into(), "1".into())]))).await.unwrap_err(),
        Code::ALREADY_EXISTS,
    );
    assert_refused(bob.get_run("r").await.unwrap_err(), Code::NOT_FOUND);
    let remote = ["--server", &server.url, "--bearer-file", &files.write("token", "a")];
    assert_has(finish(cellhost().args(["runs", "--state=pending"]).args(remote), "").await.1, r#"fake/echo {"n":1}"#);
    assert_eq!(finish(cellhost().args(["approve", "r"]).args(remote), "").await.1, "one\ntwo\n");

    let late = Resume::of_run("r").approve(&calls(&paused)[0].invocation_id);
    assert_eq!(ann.resume(late.clone()).await.unwrap().ignored_results, [&*calls(&paused)[0].invocation_id]);
    for again in [ann.resume(late).await, ann.run(run.clone()).await, ann.get_run("r").await] {
        assert_eq!(again.unwrap().outcome.text(), "one\ntwo");
    }
    assert_eq!((fake.count(ECHOES), ann.list_runs(None, None).await.unwrap().runs[0].state), (1, RunState::Completed));
    ann.delete_run("r").await.unwrap();
    assert_ne!(calls(&ann.run(run).await.unwrap()), calls(&paused));
}

#[tokio::test]
async fn with_the_database_down_no_durable_call_is_sent_and_all_else_goes_on() {
    let (fake, closing) = (FakeMcp::start().await, tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap());
    let url = format!("postgres://u@{}/db", closing.local_addr().unwrap());
    tokio::spawn(async move { while closing.accept().await.is_ok() {} });
    let server = host_of(&fake, &["--ledger", &url]).await;
    let (client, run) = (server.client().await, Run::new("await tools.fake__echo()").mcp_server("fake"));
    assert_refused(client.run(run.clone().run_id("r")).await.unwrap_err(), Code::UNAVAILABLE);
    assert_eq!((client.run(run).await.unwrap().outcome.state, fake.count(ECHOES)), (State::Completed, 1));
}

/// Sends the next request of a run, as a caller does that may have lost the previous response.
async fn step(client: &Client, id: &str, source: &str) -> Option<Progress> {
    let progress = client.run(run_of(source).mcp_server("fake").can_approve().run_id(id)).await.ok()?;
    let answer = |resume: Resume, call: &cellhost::client::PendingCall| match call.needs_approval {
        true => resume.approve(&call.invocation_id),
        false => resume.output(&call.invocation_id, &json!(0)),
    };
    client.resume(calls(&progress).iter().fold(Resume::of_run(id), answer)).await.ok()
}

#[tokio::test]
async fn a_run_that_alternates_between_replicas_stays_whole_and_each_keeps_its_process() {
    let (fake, files) = (FakeMcp::start().await, Files::new());
    let (ledger, servers) = (files.path("ledger"), listing(&files, &json!({ "fake": fake.stdio() })));
    let flags = ["--ledger", &ledger, "--mcp-config", &servers, "--ask=writes", "--metrics-listen=127.0.0.1:0"];
    let ((first, _), (second, mut log)) = (Server::start_logged(&flags).await, Server::start_logged(&flags).await);
    let replicas = [first, second];
    let source = "const seen = [];
        for (let n = 0; n < 5; n++) {
            seen.push([Date.now(), Math.random()].join()); text(seen[n]);
            await Promise.all([tools.fake__echo({ n }), tools.fake__whoami(), tools.t()]);
        }
        store('seen', seen.join('\\n'))";
    let mut turns = replicas.iter().cycle();
    let last = loop {
        let progress = step(&turns.next().unwrap().client().await, "r", source).await.unwrap();
        if progress.outcome.state.is_final() {
            break progress;
        }
    };
    assert_eq!((last.outcome.state.clone(), fake.count(ECHOES)), (State::Completed, 5));
    let whole = replicas[0].client().await.get_run("r").await.unwrap();
    assert_eq!(json!(whole.outcome.text()).to_string(), whole.store["seen"]);
    let metrics = http_get(&log.url_of("metrics").await, "/metrics").await;
    assert_has(metrics, "cellhost_resumes_total{process=\"replayed\"} 1\n");

    let failing = "await tools.fake__whoami(); await tools.fake__whoami(); await tools.t(); throw Error()";
    let paused = replicas[0].client().await.run(run_of(failing).mcp_server("fake").run_id("f")).await.unwrap();
    let answer = Resume::of_run("f").output(&calls(&paused)[0].invocation_id, &json!(0));
    let failure = format!("{:?}", replicas[1].client().await.resume(answer).await.unwrap().outcome.state);
    assert_eq!(failure.matches("): succeeded").count(), 3, "{failure}");
}
