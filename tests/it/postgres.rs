//! The ledger on a real PostgreSQL, and the URL that names it.

use std::{fs, os::unix::fs::PermissionsExt, process::Stdio};

use cellhost::client::{Client, Resume, Run};
use futures_util::future::join_all;
use sqlx::{Connection, Executor, PgConnection};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    process::{Child, Command},
    sync::watch,
};

use crate::{
    finished_calls::reuse_on_other_hosts_and_across_a_pause,
    imports::check_version_1_ledger,
    runs::{answer, calls, run_of},
    support::{Files, Server, assert_has, cellhost, certificates::Authority, eventually, finish, free_port, soon},
};

pub struct Postgres {
    pub url: String,
    port: String,
    files: Files,
    _process: Child,
}

impl Postgres {
    pub async fn start(authority: &Authority) -> Self {
        let files = Files::new();
        let port = free_port().to_string();
        // PostgreSQL refuses to run as root, and in a user namespace it is not.
        let unprivileged = |program| {
            let mut command = Command::new("unshare");
            command.args(["--user", "--map-user=1", "--map-group=1", program, "-D", &files.path("data")]);
            command.kill_on_drop(true);
            command
        };
        let (status, _, errors) =
            finish(unprivileged("initdb").args(["--username=u", "--auth=trust", "--no-sync"]), "").await;
        assert_eq!(status, 0, "{errors}");
        let (certificate, key) = authority.certify_server(&files);
        fs::set_permissions(&key, fs::Permissions::from_mode(0o600)).unwrap();
        let mut postgres = unprivileged("postgres");
        postgres.args(["-F", "-h", "127.0.0.1", "-k", "", "-p", &port, "--ssl=on"]);
        postgres.args([format!("--ssl-cert-file={certificate}"), format!("--ssl-key-file={key}")]);
        let _process = postgres.stderr(Stdio::null()).spawn().unwrap();
        let url = format!("postgres://u@127.0.0.1:{port}/postgres");
        eventually(async || PgConnection::connect(&url).await.is_ok()).await;
        Self { url, port, files, _process }
    }
}

/// The exit status, and all that was printed.
async fn doctor(url: &str, home: &Files) -> (i32, String) {
    let mut command = cellhost();
    command.env("HOME", home.path("")).env("CELLHOST_LOG", "trace").args(["doctor", "--ledger", url]);
    let (status, output, errors) = finish(&mut command, "").await;
    (status, output + &errors)
}

#[tokio::test]
async fn no_message_quotes_a_value_of_the_url() {
    let closing = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("postgres://u:SECRET@{}/db?sslpassword=SECRET&password=a&SECRET", closing.local_addr().unwrap());
    tokio::spawn(async move { while closing.accept().await.is_ok() {} });
    let (_, printed) = doctor(&url, &Files::new()).await;
    assert_has(&printed, "sslpassword is not supported");
    assert!(!printed.contains("SECRET"), "{printed}");
}

#[tokio::test]
#[ignore = "needs PostgreSQL's initdb and postgres"]
async fn a_root_certificate_is_checked_as_libpq_checks_it() {
    let authority = Authority::new();
    let Postgres { url, files, _process, .. } = Postgres::start(&authority).await;
    let (right, wrong) = (files.write("right.pem", authority.pem()), files.write("wrong.pem", Authority::new().pem()));
    for (query, connects) in [
        ("sslmode=require".to_owned(), true),
        (format!("sslmode=require&sslrootcert={right}"), true),
        (format!("sslmode=require&sslrootcert={wrong}"), false),
        (format!("sslrootcert={wrong}&sslmode=verify-full"), false),
        ("sslrootcert=system".to_owned(), false),
    ] {
        let (status, printed) = doctor(&format!("{url}?{query}"), &files).await;
        assert_eq!(status == 0, connects, "{query}: {printed}");
    }
}

async fn started() -> (Postgres, PgConnection) {
    let postgres = Postgres::start(&Authority::new()).await;
    let connection = PgConnection::connect(&postgres.url).await.unwrap();
    (postgres, connection)
}

/// Uses every table.
async fn pause_and_remember(client: &Client, session_id: &str) {
    let source = "store('k', (load('k') ?? 0) + await tools.t())";
    for _ in 0..2 {
        let paused = client.run(run_of(source).session_id(session_id)).await.unwrap();
        client.resume(answer(&paused, 1)).await.unwrap();
    }
    assert_eq!(client.run(Run::new("load('k')").session_id(session_id)).await.unwrap().outcome.text(), "2");
    client.delete_session(session_id).await.unwrap();
    assert!(client.list_runs(None, None).await.unwrap().runs.len() >= 2);
}

#[tokio::test]
#[ignore = "needs PostgreSQL's initdb and postgres"]
async fn finished_calls_are_reused_on_other_hosts() {
    let (postgres, _) = started().await;
    reuse_on_other_hosts_and_across_a_pause(&["--ledger", &postgres.url]).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL's initdb and postgres"]
async fn a_version_1_database_gives_its_runs_back() {
    let (postgres, mut connection) = started().await;
    connection.execute(include_str!("../fixtures/ledger-v1.postgres.sql")).await.unwrap();
    check_version_1_ledger(&postgres.url).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL's initdb and postgres"]
async fn a_role_that_cannot_create_tables_blocks_nobody_and_works_once_they_exist() {
    let (postgres, mut connection) = started().await;
    connection.execute("CREATE ROLE app LOGIN").await.unwrap();
    let limited = Server::start(&["--ledger", &postgres.url.replace("u@", "app@")]).await;
    let client = limited.client().await;
    assert_has(client.run(run_of("await tools.t()")).await.unwrap_err(), "the ledger is not available");

    assert_eq!(doctor(&postgres.url, &postgres.files).await.0, 0);
    connection.execute("GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA public TO app").await.unwrap();
    pause_and_remember(&client, "s").await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL's initdb and postgres"]
async fn stale_connections_cost_no_request() {
    let (postgres, mut connection) = started().await;
    let server = Server::start(&["--ledger", &postgres.url]).await;
    let client = server.client().await;
    let names = Vec::from_iter((0..16).map(|number| number.to_string()));
    for _ in 0..2 {
        join_all(names.iter().map(|name| pause_and_remember(&client, name))).await;
        let cut =
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = 'u' AND pid <> pg_backend_pid()";
        connection.execute(cut).await.unwrap();
    }
    pause_and_remember(&client, "s").await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL's initdb and postgres, and PgBouncer"]
async fn hosts_work_behind_pgbouncer() {
    let (postgres, _) = started().await;
    let port = free_port();
    let config = format!(
        "[databases]\npostgres = host=127.0.0.1 port={}\n[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}
unix_socket_dir =\nauth_type = trust\nauth_file = {}\npool_mode = transaction\ndefault_pool_size = 3",
        postgres.port,
        postgres.files.write("users", r#""u" """#),
    );
    let mut pooler = Command::new("unshare");
    pooler.args(["--user", "--map-user=1", "--map-group=1", "pgbouncer", &postgres.files.write("pooler.ini", config)]);
    let _pooler = pooler.stderr(Stdio::null()).kill_on_drop(true).spawn().unwrap();
    eventually(async || TcpStream::connect(("127.0.0.1", port)).await.is_ok()).await;

    let url = format!("postgres://u@127.0.0.1:{port}/postgres");
    let servers = join_all([0, 1].map(async |_| Server::start(&["--ledger", &url]).await)).await;
    let clients = join_all(servers.iter().map(Server::client)).await;
    let names = Vec::from_iter((0..12).map(|number| number.to_string()));
    join_all(clients.iter().cycle().zip(&names).map(|(client, name)| pause_and_remember(client, name))).await;
    crate::turn_hosts::check_turn_from_another_host(&["--ledger", &url]).await;
}

/// Passes bytes on to PostgreSQL. Once `freezes` is set, a host that adds a step falls silent, in mid-transaction.
async fn relay(listener: TcpListener, port: String, freezes: watch::Receiver<bool>, frozen: watch::Sender<bool>) {
    while let Ok((host, _)) = listener.accept().await {
        let (mut from_host, mut to_host) = host.into_split();
        let (mut from_database, mut to_database) =
            TcpStream::connect(format!("127.0.0.1:{port}")).await.unwrap().into_split();
        let (freezes, frozen) = (freezes.clone(), frozen.clone());
        tokio::spawn(async move { tokio::io::copy(&mut from_database, &mut to_host).await });
        tokio::spawn(async move {
            let mut bytes = vec![0; 1 << 16];
            while let Ok(count @ 1..) = from_host.read(&mut bytes).await {
                if *freezes.borrow() && memchr::memmem::find(&bytes[..count], b"INSERT INTO cellhost_steps").is_some() {
                    frozen.send_replace(true);
                    std::future::pending::<()>().await;
                }
                _ = to_database.write_all(&bytes[..count]).await;
            }
        });
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL's initdb and postgres"]
async fn a_host_that_freezes_in_a_commit_loses_its_run_and_holds_nobody_up() {
    let ((postgres, _), listener) = (started().await, TcpListener::bind("127.0.0.1:0").await.unwrap());
    let relayed = format!("postgres://u@{}/postgres?sslmode=disable", listener.local_addr().unwrap());
    let ((freeze, freezes), (frozen, mut is_frozen)) = (watch::channel(false), watch::channel(false));
    tokio::spawn(relay(listener, postgres.port.clone(), freezes, frozen));
    let first = Server::start(&["--ledger", &relayed, "--ledger-lease=3s"]).await;
    let second = Server::start(&["--ledger", &postgres.url, "--ledger-lease=3s"]).await;
    let (here, there) = (first.client().await, second.client().await);

    let paused = here.run(run_of("text(await tools.t())").run_id("r")).await.unwrap();
    let answer = Resume::of_run("r").output(&calls(&paused)[0].invocation_id, &"answered".into());
    freeze.send_replace(true);
    tokio::select! {
        result = here.resume(answer.clone()) => panic!("{result:?}"),
        _ = is_frozen.wait_for(|is_frozen| *is_frozen) => first.signal(first.pid, rustix::process::Signal::STOP),
    }
    let retries = join_all((0..20).map(|_| there.resume(answer.clone())));
    let (retries, ()) = soon(async { tokio::join!(retries, pause_and_remember(&there, "bystander")) }).await;
    assert!(retries.into_iter().all(|retry| retry.unwrap().outcome.text() == "answered"));
}

#[tokio::test]
#[ignore = "needs PostgreSQL's initdb and postgres"]
async fn a_retired_home_is_imported() {
    let postgres = Postgres::start(&Authority::new()).await;
    crate::codex_imports::check_import_into(&postgres.url).await;
}
