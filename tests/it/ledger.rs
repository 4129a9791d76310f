//! The ledger's file: where it is, how much it takes, and what happens when it is locked or missing.

use std::{fs, os::unix::fs::PermissionsExt, path::Path};

use cellhost::client::{CellErrorKind, Code, Run, State};
use sqlx::{Connection, Executor, SqliteConnection};

use crate::{
    approvals::ECHOES,
    mcp::{host_of, listing},
    runs::{answer, assert_reason, run_of},
    support::{
        Files, Server, assert_has, assert_refused, cellhost, default_ledger, eventually, finish, mcp::FakeMcp, said,
        soon,
    },
};

fn contents_of_files() -> Vec<u8> {
    ["", "-wal"].iter().flat_map(|ending| fs::read(default_ledger() + ending).unwrap_or_default()).collect()
}

/// Random text, which cannot be compressed.
fn noise(bytes: usize) -> String {
    (0..bytes / 32).map(|_| uuid::Uuid::new_v4().simple().to_string()).collect()
}

#[tokio::test]
async fn the_default_file_is_made_at_first_need_and_is_private() {
    let server = Server::start(&[]).await;
    let client = server.client().await;
    client.run(run_of("text(1)").session_id("unused")).await.unwrap();
    said(&server.session().await, "store('k', await tools.echo(1))").await;
    assert!(client.list_runs(None, None).await.unwrap().runs.is_empty() && !Path::new(&default_ledger()).exists());

    client.run(run_of("await tools.t()")).await.unwrap();
    let mode = |path: &Path| fs::metadata(path).unwrap().permissions().mode() & 0o777;
    let file = default_ledger();
    assert_eq!([mode(file.as_ref()), mode(Path::new(&file).parent().unwrap())], [0o600, 0o700]);
    assert_has(finish(cellhost().arg("doctor"), "").await.1, &format!("ledger       ready: {file}"));
}

#[tokio::test]
async fn without_a_ledger_only_pauses_and_named_stores_are_refused() {
    let (fake, files) = (FakeMcp::start().await, Files::new());
    let servers = listing(&files, &serde_json::json!({ "fake": fake.stdio() }));
    for (variable, value, cause) in [
        ("KUBERNETES_SERVICE_HOST", "10.0.0.1".into(), "KUBERNETES_SERVICE_HOST is set"),
        ("XDG_STATE_HOME", files.write("not a folder", ""), "its file cannot be opened"),
    ] {
        let mut command = cellhost();
        command.env(variable, value).args(["serve", "--listen=grpc://127.0.0.1:0", "--mcp-config", &servers]);
        let server = Server::spawn(&mut command).await;
        let client = server.client().await;
        assert_eq!(client.run(run_of("text(1)").session_id("s")).await.unwrap().outcome.text(), "1");
        assert_reason(client.run(run_of("await tools.t()")).await, "NO_LEDGER", cause);
        assert_reason(client.run(Run::new("").run_id("r")).await, "NO_LEDGER", "--ledger");
        for (source, end) in [
            ("load('k')", "--ledger"),
            ("store('k', 1)", "--ledger"),
            ("await tools.fake__echo(); await tools.t()", "- tools.fake__echo(): succeeded"),
        ] {
            let state = client.run(run_of(source).session_id("s").mcp_server("fake")).await.unwrap().outcome.state;
            assert!(matches!(&state, State::Failed(error) if error.message.ends_with(end)), "{state:?}");
        }
    }
}

#[tokio::test]
async fn a_host_keeps_a_result_while_the_file_is_locked_for_longer_than_its_lease() {
    let fake = FakeMcp::start().await;
    let (server, _rival) = (host_of(&fake, &["--ledger-lease=2s"]).await, host_of(&fake, &["--ledger-lease=2s"]).await);
    let client = server.client().await;
    let source = "await tools.fake__whoami(); await tools.fake__echo({ n: 1 }); text('kept')";
    // The server answers the write only once the file is locked.
    let (locked, is_locked) = std::sync::mpsc::sync_channel(1);
    let (arrived, mut has_arrived) = tokio::sync::mpsc::channel(1);
    let locker = {
        let file = default_ledger();
        std::thread::spawn(move || {
            tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
                has_arrived.recv().await;
                let mut connection = SqliteConnection::connect(&file).await.unwrap();
                connection.execute("BEGIN IMMEDIATE").await.unwrap();
                locked.send(()).unwrap();
                // The length of the lock is what is being tested.
                tokio::time::sleep(std::time::Duration::from_secs(6)).await;
                connection.close().await.unwrap();
            });
        })
    };
    fake.script(move |message| {
        if message["params"]["name"] == "echo" {
            arrived.try_send(()).unwrap();
            is_locked.recv().unwrap();
        }
        None
    });
    let outcome = soon(client.run(Run::new(source).mcp_server("fake").run_id("r"))).await.unwrap().outcome;
    assert_eq!((&*outcome.text(), fake.count(ECHOES)), ("kept", 1));
    locker.join().unwrap();
}

#[tokio::test]
async fn a_quota_refuses_new_work_and_still_records_results() {
    let files = Files::new();
    let server =
        Server::start(&["--max-ledger-size=1MiB", "--token-file", &files.write("tokens", "ann a\nbob b")]).await;
    let (ann, bob) = (server.client_with("a").await, server.client_with("b").await);
    let source = "const first = await tools.t(); text(await tools.t().catch(error => error.message), first.length)";
    let (early, filler) =
        (ann.run(run_of(source)).await.unwrap(), run_of("await tools.t(); await tools.t()").run_id("filler"));
    ann.resume(answer(&ann.run(filler).await.unwrap(), noise(2 << 20))).await.unwrap();

    for refused in [run_of("await tools.t()"), Run::new("").run_id("r")] {
        assert_reason(ann.run(refused).await, "LIMIT_EXCEEDED", "caller's ledger size limit of 1 MiB");
    }
    let state = ann.run(Run::new("store('k', 1)").session_id("s")).await.unwrap().outcome.state;
    assert!(matches!(&state, State::Failed(error) if error.kind == CellErrorKind::StoreLimit), "{state:?}");
    assert_has(
        ann.resume(answer(&early, "abc")).await.unwrap().outcome.text(),
        "was not called: the caller's ledger size",
    );
    bob.run(run_of("await tools.t()")).await.unwrap();
    ann.delete_run("filler").await.unwrap();
    ann.run(run_of("await tools.t()")).await.unwrap();
}

#[tokio::test]
async fn what_is_deleted_leaves_the_files() {
    let server = Server::start(&[]).await;
    let client = server.client().await;
    let secret = noise(64);
    let has_secret = || memchr::memmem::find(&contents_of_files(), secret.as_bytes()).is_some();
    let paused = client.run(run_of(&format!("await tools.t(); await tools.t('{secret}')")).run_id("r")).await.unwrap();
    client.resume(answer(&paused, noise(4 << 20))).await.unwrap();
    assert!(has_secret());
    client.delete_run("r").await.unwrap();
    eventually(async || !has_secret() && contents_of_files().len() < 1 << 20).await;

    client.run(Run::new(format!("store('k', '{secret}')")).session_id("s")).await.unwrap();
    assert!(has_secret());
    client.run(Run::new("store('k', 'replaced')").session_id("s")).await.unwrap();
    eventually(async || !has_secret()).await;
}

#[tokio::test]
async fn each_row_expires_by_the_settings_of_the_host_that_wrote_it() {
    let patient = Server::start(&[]).await;
    let hasty = Server::start(&["--continuation-lifetime=1ms", "--session-retention=1ms", "--run-retention=1ms"]).await;
    let (patient, hasty) = (patient.client().await, hasty.client().await);
    let source = "text(await tools.t())";
    let (kept, lost) = (patient.run(run_of(source)).await.unwrap(), hasty.run(run_of(source)).await.unwrap());
    patient.run(Run::new("store('k', 1)").session_id("kept")).await.unwrap();
    hasty.run(Run::new("store('k', 1)").session_id("lost").run_id("ended")).await.unwrap();
    eventually(async || patient.list_runs(None, None).await.unwrap().runs.len() == 1).await;

    assert_reason(patient.resume(answer(&lost, 1)).await, "UNKNOWN_PAUSE", "expired");
    assert_refused(patient.get_run("ended").await.unwrap_err(), Code::NOT_FOUND);
    let load = async |session| hasty.run(Run::new("load('k')").session_id(session)).await.unwrap().outcome.text();
    assert_has(load("lost").await, "has expired");
    assert_eq!([load("kept").await, hasty.resume(answer(&kept, 1)).await.unwrap().outcome.text()], ["1", "1"]);
}

#[tokio::test]
async fn a_host_runs_on_a_ledger_that_has_later_migrations() {
    finish(cellhost().arg("doctor"), "").await;
    let mut connection = SqliteConnection::connect(&default_ledger()).await.unwrap();
    let later = "ALTER TABLE cellhost_runs ADD COLUMN later TEXT; INSERT INTO cellhost_migrations VALUES (99, 'later', 1, x'', 0)";
    connection.execute(later).await.unwrap();
    let server = Server::start(&[]).await;
    let client = server.client().await;
    let paused = client.run(run_of("await tools.t()")).await.unwrap();
    assert_eq!(client.resume(answer(&paused, 1)).await.unwrap().outcome.text(), "1");
}

#[tokio::test]
async fn paused_runs_give_their_memory_back_to_a_cell_that_needs_it() {
    let server = Server::start(&["--max-memory=256MiB"]).await;
    let client = server.client().await;
    for _ in 0..3 {
        let paused =
            client.run(run_of("const data = await tools.t(); await tools.t(); text(data.length)")).await.unwrap();
        client.resume(answer(&paused, noise(6_000_000))).await.unwrap();
    }
    let large =
        "const kept = new Uint8Array(240 << 20).fill(1); await new Promise(r => setTimeout(r, 1500)); text(kept[0])";
    assert_eq!(said(&server.session().await, large).await, "1");
}
