use std::{fs, process::Stdio};

use cellhost::client::{Client, Outcome, Session, Tool};
use rustix::process::{Pid, Signal, kill_process};
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    process::{Child, Command},
};
use tonic::transport::Channel;

use super::{
    Log, cellhost, eventually, soon, try_outcome,
    v1::{self, cell_service_client::CellServiceClient},
};

/// A `cellhost` process on a free port. It is killed on drop.
pub struct Server {
    pub url: String,
    pub process: Child,
    pub pid: Pid,
}

impl Server {
    pub async fn start(flags: &[&str]) -> Self {
        Self::spawn(cellhost().args(["serve", "--listen", "grpc://127.0.0.1:0"]).args(flags)).await
    }

    pub async fn spawn(command: &mut Command) -> Self {
        let mut process =
            super::with_own_state(command).env("CELLHOST_LOG", "error").stdout(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(process.stdout.take().unwrap()).lines();
        let url = soon(lines.next_line()).await.unwrap().expect("the server exited");
        Self { url, pid: Pid::from_raw(process.id().unwrap() as i32).unwrap(), process }
    }

    /// A server and its log, which is where it announces its other listeners.
    pub async fn start_logged(flags: &[&str]) -> (Self, Log) {
        Self::spawn_logged(&mut cellhost(), flags).await
    }

    pub async fn spawn_logged(command: &mut Command, flags: &[&str]) -> (Self, Log) {
        command.args(["serve", "--listen=grpc://127.0.0.1:0", "--log=debug", "--log-format=json"]).args(flags);
        let mut server = Self::spawn(command.stderr(Stdio::piped())).await;
        let log = Log::follow(server.process.stderr.take().unwrap());
        (server, log)
    }

    /// Sends SIGTERM and waits for a clean exit.
    pub async fn stop(mut self) {
        self.signal(self.pid, Signal::TERM);
        assert!(soon(self.process.wait()).await.unwrap().success());
    }

    /// Sends SIGKILL, and waits until the server's children have died with it.
    pub async fn kill(mut self) {
        let children = self.children("");
        self.process.kill().await.unwrap();
        eventually(async || !children.iter().copied().any(is_alive)).await;
    }

    pub fn address(&self) -> &str {
        self.url.split_once("://").unwrap().1
    }

    pub async fn channel(&self) -> Channel {
        Channel::from_shared(self.url.clone()).unwrap().connect().await.unwrap()
    }

    pub async fn client(&self) -> Client {
        Client::connect(&self.url).await.unwrap()
    }

    pub async fn client_with(&self, token: &str) -> Client {
        Client::builder(&self.url).bearer_token(token).connect().await.unwrap()
    }

    pub async fn service(&self) -> CellServiceClient<Channel> {
        CellServiceClient::new(self.channel().await).max_decoding_message_size(64 << 20)
    }

    pub async fn call_run(&self, request: v1::RunRequest) -> tonic::Result<v1::RunResponse> {
        soon(self.service().await.run(request)).await.map(tonic::Response::into_inner)
    }

    /// A size in the server's `/proc/PID/status`, such as `VmHWM`.
    pub fn mebibytes(&self, key: &str) -> usize {
        self.status_of(self.pid, key).trim_end_matches(" kB").parse::<usize>().unwrap() >> 10
    }

    /// A session whose tool `echo` returns its input, and whose tool `fail` fails with it.
    pub async fn session(&self) -> Session {
        let echo = Tool::new("echo", |call| async { Ok(call.input.unwrap_or_default()) });
        let fail = Tool::new("fail", |call| async move { Err(call.parse::<String>()?.into()) });
        self.client().await.session().tool(echo).tool(fail).open().await.unwrap()
    }

    /// Runs one cell in a session of its own.
    pub async fn run(&self, source: &str) -> Outcome {
        try_outcome(&self.session().await, source).await.unwrap()
    }

    /// The server's children whose names start with `name`, dead and unreaped ones included.
    pub fn children(&self, name: &str) -> Vec<Pid> {
        let pids = fs::read_dir("/proc")
            .unwrap()
            .filter_map(|entry| Pid::from_raw(entry.ok()?.file_name().to_str()?.parse().ok()?));
        let parent = self.pid.as_raw_nonzero().to_string();
        let is_child = |&pid: &Pid| status(pid, "PPid").as_ref() == Some(&parent);
        pids.filter(is_child).filter(|&pid| status(pid, "Name").is_some_and(|found| found.starts_with(name))).collect()
    }

    pub fn cells(&self) -> Vec<Pid> {
        self.children("cellhost-cell")
    }

    /// Signals only the server or a child of it. A child that has ended meanwhile needs no signal.
    pub fn signal(&self, pid: Pid, signal: Signal) {
        if pid == self.pid || status(pid, "PPid") == Some(self.pid.as_raw_nonzero().to_string()) {
            assert!(matches!(kill_process(pid, signal), Ok(()) | Err(rustix::io::Errno::SRCH)));
        }
    }

    pub fn status_of(&self, pid: Pid, key: &str) -> String {
        status(pid, key).unwrap_or_default()
    }
}

fn status(pid: Pid, key: &str) -> Option<String> {
    let status = fs::read_to_string(format!("/proc/{}/status", pid.as_raw_nonzero())).ok()?;
    status.lines().find_map(|line| Some(line.strip_prefix(key)?.strip_prefix(':')?.trim().into()))
}

pub fn is_alive(pid: Pid) -> bool {
    status(pid, "State").is_some_and(|state| !state.starts_with(['Z', 'X']))
}
