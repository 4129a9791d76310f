//! The processes and peers that tests talk to.

pub mod certificates;
pub mod codex;
pub mod conversation;
pub mod fake;
pub mod jwt;
mod log;
pub mod mcp;
pub mod model;
mod server;
pub mod shop;
mod stream;
pub mod turns;
pub mod web;

use std::{fs, process::Stdio, time::Duration};

use cellhost::client::{Cell, Client, Code, Error, Execute, Outcome, Session, State};
use tempfile::TempDir;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    process::Command,
};

pub use self::{
    log::Log,
    server::{Server, is_alive},
    stream::Stream,
};

#[allow(clippy::all, dead_code, reason = "generated")]
pub mod v1 {
    include!(concat!(env!("OUT_DIR"), "/client/cellhost.v1.rs"));
}

#[allow(clippy::all, dead_code, reason = "generated")]
pub mod wire {
    include!(concat!(env!("OUT_DIR"), "/client/codex.code_mode.v1.rs"));
}

pub const BINARY: &str = env!("CARGO_BIN_EXE_cellhost");

/// Keeps a cell open without using the CPU.
pub const PARK: &str = "await new Promise(resolve => setTimeout(resolve, 1e9));";

/// Turns a hang into a failure. No test comes near it.
pub async fn soon<T>(work: impl Future<Output = T>) -> T {
    tokio::time::timeout(Duration::from_secs(180), work).await.expect("timed out")
}

/// For a change that announces itself in no other way, such as the end of another's child process.
pub async fn eventually(mut holds: impl AsyncFnMut() -> bool) {
    soon(async {
        while !holds().await {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    })
    .await;
}

thread_local! {
    /// Each test runs on a thread of its own, so the hosts of one test share their default ledger, and no others do.
    static STATE: Files = Files::new();
}

/// The default ledger of this test's hosts.
pub fn default_ledger() -> String {
    STATE.with(|state| state.path("cellhost/ledger.db"))
}

pub fn cellhost() -> Command {
    let mut command = Command::new(BINARY);
    with_own_state(&mut command).env("TZ", "UTC").env("LC_ALL", "C.UTF-8").kill_on_drop(true);
    command
}

/// Keeps any cellhost that the command starts out of the real home folder. What the test has set stays.
fn with_own_state(command: &mut Command) -> &mut Command {
    let is_set = |command: &Command, variable| command.as_std().get_envs().any(|(name, _)| name == variable);
    for variable in ["XDG_STATE_HOME", "CODEX_HOME"] {
        if !is_set(command, variable) {
            command.env(variable, STATE.with(|state| state.path("")));
        }
    }
    // The tests themselves may run on such a platform.
    for variable in ["KUBERNETES_SERVICE_HOST", "K_SERVICE", "AWS_LAMBDA_FUNCTION_NAME", "DYNO"] {
        if !is_set(command, variable) {
            command.env_remove(variable);
        }
    }
    command
}

/// Stops a server with SIGSTOP. It then has no lock on the ledger's file, which would stop the other hosts too.
pub async fn freeze_outside_a_write(server: &Server, ledger: &str) {
    use sqlx::Connection;
    let mut connection = sqlx::SqliteConnection::connect(ledger).await.unwrap();
    let _lock = connection.begin_with("BEGIN IMMEDIATE").await.unwrap();
    server.signal(server.pid, rustix::process::Signal::STOP);
    eventually(async || server.status_of(server.pid, "State").starts_with('T')).await;
}

/// The exit status, standard output and standard error of a command that is given `input`.
pub async fn finish(command: &mut Command, input: impl AsRef<[u8]>) -> (i32, String, String) {
    with_own_state(command);
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    // The command may exit without reading.
    _ = child.stdin.take().unwrap().write_all(input.as_ref()).await;
    let output = soon(child.wait_with_output()).await.unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    (output.status.code().unwrap(), text(output.stdout), text(output.stderr))
}

#[track_caller]
pub fn assert_has(text: impl ToString, part: &str) {
    let text = text.to_string();
    assert!(text.contains(part), "{part:?} is not in {text:.2000}");
}

/// What follows `start` in some JSON, up to the next quote.
#[track_caller]
pub fn quoted_after<'a>(json: &'a str, start: &str) -> &'a str {
    let (_, rest) = json.split_once(start).unwrap_or_else(|| panic!("{start:?} is not in {json}"));
    rest.split(['"', '\\']).next().unwrap()
}

/// A cell that has run `source` and now waits.
pub async fn parked(session: &Session, source: &str) -> Cell {
    let mut cell = session.execute(Execute::new(format!("{source}; yield_control(); {PARK}"))).await.unwrap();
    assert_eq!(cell.wait().await.unwrap().state, State::Yielded);
    cell
}

/// Runs a cell to its end.
pub async fn try_outcome(session: &Session, source: &str) -> Result<Outcome, Error> {
    soon(session.execute(Execute::new(source)).await?.finish()).await
}

/// What a cell prints or, if it fails, its error.
pub async fn said(session: &Session, source: &str) -> String {
    let outcome = try_outcome(session, source).await.unwrap();
    if let State::Failed(error) = outcome.state { error.message } else { outcome.text() }
}

/// Runs a cell in a new session, and returns its text.
pub async fn try_cell(client: &Client, source: &str) -> Result<String, Error> {
    Ok(try_outcome(&client.session().open().await?, source).await?.text())
}

/// In milliseconds.
#[allow(dead_code, reason = "only benchmarks use it")]
pub fn median(mut times: Vec<Duration>) -> f64 {
    times.sort_unstable();
    times[times.len() / 2].as_secs_f64() * 1e3
}

/// The whole response, or nothing if no server is there.
pub async fn http_get(url: &str, path: &str) -> String {
    let mut response = String::new();
    if let Ok(mut socket) = TcpStream::connect(url.trim_start_matches("http://")).await {
        _ = socket.write_all(format!("GET {path} HTTP/1.1\r\nHost: h\r\nConnection: close\r\n\r\n").as_bytes()).await;
        _ = socket.read_to_string(&mut response).await;
    }
    response
}

/// A scratch folder.
pub struct Files(TempDir);

impl Files {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn path(&self, name: &str) -> String {
        self.0.path().join(name).to_str().unwrap().into()
    }

    /// Replaces the file in one step, and returns its path.
    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> String {
        fs::write(self.path("draft"), content).unwrap();
        fs::rename(self.path("draft"), self.path(name)).unwrap();
        self.path(name)
    }
}

#[track_caller]
pub fn assert_refused(error: Error, code: Code) {
    assert!(matches!(&error, Error::Refused(refusal) if refusal.code == code), "{error:?}");
}

pub fn bearing<T>(token: &str, message: T) -> tonic::Request<T> {
    let mut request = tonic::Request::new(message);
    request.metadata_mut().insert("authorization", format!("Bearer {token}").parse().unwrap());
    request
}

pub fn run_request(source: &str) -> v1::RunRequest {
    v1::RunRequest { source: Some(source.into()), ..Default::default() }
}

pub fn free_port() -> u16 {
    std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}
