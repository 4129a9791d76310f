//! Runs with a name go on without a request.

use std::time::Duration;

use cellhost::client::{CellErrorKind, Client, Code, Outcome, Run, RunState, State};
use rustix::process::Signal;

use crate::{
    approvals::ECHOES,
    mcp::host_of,
    support::{
        Files, Server, assert_has, assert_refused, cellhost, eventually, finish, is_alive, mcp::FakeMcp, run_request,
        v1,
    },
};

async fn state_of(client: &Client, run_id: &str) -> Option<RunState> {
    let runs = client.list_runs(None, None).await.unwrap().runs;
    runs.iter().find(|run| run.run_id == run_id).map(|run| run.state)
}

async fn until_ended(client: &Client, run_id: &str) -> Outcome {
    eventually(async || client.get_run(run_id).await.is_ok_and(|run| run.outcome.state.is_final())).await;
    client.get_run(run_id).await.unwrap().outcome
}

fn sleeping(millis: u64) -> String {
    format!(
        "await tools.fake__whoami(); await new Promise(r => setTimeout(r, {millis})); await tools.fake__echo(); text('done')"
    )
}

#[tokio::test]
async fn another_host_finishes_what_a_crash_or_a_shutdown_has_cut_off() {
    let (fake, files) = (FakeMcp::start().await, Files::new());
    let tokens = files.write("tokens", "ann a\nbob b");
    let flags = ["--ledger-lease=1s", "--shutdown-grace=1ms", "--token-file", &tokens, "--allow-mcp=*"];
    for (number, (token, signal)) in
        [("a", Signal::KILL), ("a", Signal::TERM), ("b", Signal::KILL)].into_iter().enumerate()
    {
        let mut host = host_of(&fake, &flags).await;
        let client = host.client_with(token).await;
        let running = client.run(Run::new(sleeping(2500)).mcp_server("fake").run_id(number.to_string()));
        let cutting = async {
            eventually(async || client.get_run(&number.to_string()).await.is_ok()).await;
            host.signal(host.pid, signal);
        };
        tokio::join!(running, cutting).0.unwrap_err();
        host.process.wait().await.unwrap();
    }

    // One host lacks the server, and the other no longer knows Bob.
    let without_servers = Server::start(&flags[..4]).await;
    let heir = host_of(&fake, &["--token-file", &files.write("fewer", "ann a"), "--allow-mcp=*"]).await;
    for run_id in ["0", "1"] {
        assert_eq!(until_ended(&heir.client_with("a").await, run_id).await.text(), "done");
    }
    assert_eq!(state_of(&without_servers.client_with("b").await, "2").await, Some(RunState::Running));
    assert_eq!(fake.count(ECHOES), 2);
}

#[tokio::test]
async fn a_host_that_shuts_down_leaves_new_writes_to_one_that_has_rules_too() {
    let fake = FakeMcp::start().await;
    let mut host = host_of(&fake, &["--deny=fake/die"]).await;
    let client = host.client().await;
    let stopping = async {
        fake.received(r#""name":"whoami""#, 1).await;
        host.signal(host.pid, Signal::TERM);
    };
    let running = client.run(Run::new(sleeping(3000)).mcp_server("fake").run_id("guarded"));
    assert_refused(tokio::join!(running, stopping).0.unwrap_err(), Code::UNAVAILABLE);
    assert!(host.process.wait().await.unwrap().success());

    // By the time that this host has woken a run of its own, it has passed the other over.
    let without_rules = host_of(&fake, &["--max-cell-wall-time=2s"]).await;
    let client = without_rules.client().await;
    client.run(Run::new("await new Promise(r => setTimeout(r, 5100))").run_id("own")).await.unwrap();
    until_ended(&client, "own").await;
    assert_eq!((state_of(&client, "guarded").await, fake.count(ECHOES)), (Some(RunState::Running), 0));

    let _heir = host_of(&fake, &["--deny=fake/grow"]).await;
    assert_eq!((&*until_ended(&client, "guarded").await.text(), fake.count(ECHOES)), ("done", 1));
}

#[tokio::test]
async fn a_long_wait_holds_no_process_and_its_timer_fires_after_a_restart() {
    let fake = FakeMcp::start().await;
    let first = host_of(&fake, &["--max-cell-wall-time=3s", "--kept-run-time=1s"]).await;
    let client = first.client().await;
    let waiting = client.run(Run::new(sleeping(6000)).mcp_server("fake").run_id("r")).await.unwrap().outcome;
    assert_eq!((waiting.state, waiting.next_timer.is_some()), (State::Pending(Vec::new()), true));
    const SPARES: usize = 2;
    eventually(async || first.cells().into_iter().filter(|&pid| is_alive(pid)).count() <= SPARES).await;
    drop(first);

    let second = host_of(&fake, &[]).await;
    let client = second.client().await;
    let within_wall_time = client.run(Run::new(sleeping(5500)).mcp_server("fake").run_id("waited for"));
    let (carried, waited_for) = tokio::join!(until_ended(&client, "r"), within_wall_time);
    assert_eq!([carried.text(), waited_for.unwrap().outcome.text()], ["done", "done"]);
    assert_eq!(fake.count(ECHOES), 2);
}

#[tokio::test]
async fn a_run_that_is_cut_off_again_and_again_is_given_up() {
    let (fake, files) = (FakeMcp::start().await, Files::new());
    let server = host_of(&fake, &["--admin-token-file", &files.write("admin", "secret")]).await;
    let (client, admin) = (server.client().await, server.client_with("secret").await);
    let run =
        Run::new("await tools.fake__echo(); await tools.fake__whoami(); for (;;);").mcp_server("fake").run_id("r");
    let killing = async {
        fake.received(r#""name":"whoami""#, 1).await;
        eventually(async || {
            let is_spinning = admin.list_cells().await.unwrap().iter().any(|cell| cell.cpu_time.as_millis() > 300);
            if is_spinning {
                server.cells().into_iter().for_each(|cell| server.signal(cell, Signal::KILL));
            }
            state_of(&client, "r").await == Some(RunState::Failed)
        })
        .await;
    };
    tokio::join!(client.run(run), killing).0.unwrap_err();
    let State::Failed(error) = until_ended(&client, "r").await.state else { panic!("it has completed") };
    assert_has(&error, "hosts took it over 3 times");
    assert_has(&error, "tools.fake__echo(): succeeded");
    assert_eq!(fake.count(ECHOES), 1);
}

#[tokio::test]
async fn the_operator_lists_every_callers_runs_and_a_kill_is_final() {
    let files = Files::new();
    let admin = files.write("admin", "secret");
    let server = Server::start(&["--token-file", &files.write("tokens", "ann a"), "--admin-token-file", &admin]).await;
    let client = server.client_with("a").await;
    client.run(Run::new("text('so far'); await new Promise(r => setTimeout(r, 1e6))").run_id("sleeper")).await.unwrap();
    client.run(crate::runs::run_of("await tools.t('private')").run_id("waiter")).await.unwrap();
    let as_admin = async |words: &[&str]| {
        let (status, output, errors) =
            finish(cellhost().args(words).args(["--server", &server.url, "--bearer-file", &admin]), "").await;
        assert_eq!(status, 0, "{errors}");
        output
    };
    let first_word = |table: &str, part| {
        table.lines().find(|line| line.contains(part)).unwrap().split(' ').next().unwrap().to_owned()
    };
    let runs = as_admin(&["runs", "--all"]).await;
    assert!(runs.contains("ann") && !runs.contains("private"), "{runs}");
    as_admin(&["kill", &first_word(&runs, "sleeper")]).await;
    let waiters_id = first_word(&runs, "waiter");
    as_admin(&["kill", &first_word(&as_admin(&["ps"]).await, &waiters_id)]).await;

    assert_eq!(client.get_run("sleeper").await.unwrap().outcome.text(), "so far");
    for run_id in ["sleeper", "waiter"] {
        let state = client.resume(cellhost::client::Resume::of_run(run_id)).await.unwrap().outcome.state;
        assert!(matches!(&state, State::Failed(error) if error.kind == CellErrorKind::Stopped), "{state:?}");
    }
}

#[tokio::test]
async fn a_deadline_that_passes_says_that_the_run_goes_on() {
    let server = Server::start(&[]).await;
    let run = v1::RunRequest {
        run_id: "r".into(),
        ..run_request("await new Promise(r => setTimeout(r, 4000)); text('done')")
    };
    let mut request = tonic::Request::new(run);
    request.set_timeout(Duration::from_secs(3));
    let status = server.service().await.run(request).await.unwrap_err();
    assert_eq!(status.code() as i32, Code::DEADLINE_EXCEEDED.number());
    assert_has(status.message(), "its run goes on");
    assert_eq!(until_ended(&server.client().await, "r").await.text(), "done");
}
