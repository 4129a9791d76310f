//! The ways to reach an app-server, each as a stream and a sink of whole messages.

use std::{env, path::PathBuf, pin::Pin, process::Stdio, time::Duration};

use anyhow::Context;
use cellhost_frames::{MIB, text::ends};
use futures_util::{Sink, SinkExt, Stream, StreamExt, TryStreamExt, future::ready};
use rustix::process::{Pid, Signal, kill_process_group};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpStream, UnixStream},
    process::{Child, ChildStderr, Command},
    task::JoinHandle,
};
use tokio_tungstenite::tungstenite::{self, client::IntoClientRequest, protocol::WebSocketConfig};
use tokio_util::codec::{AnyDelimiterCodec, BytesCodec, FramedRead, FramedWrite, LinesCodec};
use tracing::debug;

use super::{git_guard, home};
use crate::plumbing::text_file;

pub const MESSAGE_BYTES: usize = 64 * MIB;
/// How much of the start of Codex's standard error is kept, to explain a failure to start.
const FIRST_WORDS_BYTES: usize = 8 << 10;

#[derive(Clone, Debug)]
pub enum Target {
    /// A Codex of our own, on its standard input and output.
    Spawn { program: PathBuf, code_mode_url: Option<String>, withholds_git: bool, hides_instructions: bool },
    /// `ws://HOST:PORT` or `unix://PATH`. The token is read at each connection.
    Attach { url: String, token_file: Option<PathBuf> },
}

pub struct Transport {
    pub incoming: Pin<Box<dyn Stream<Item = anyhow::Result<String>> + Send>>,
    pub outgoing: Pin<Box<dyn Sink<String, Error = anyhow::Error> + Send>>,
    pub process: Option<Process>,
    pub first_words: FirstWords,
}

/// The start of what a Codex of our own wrote to its standard error.
#[derive(Default)]
pub struct FirstWords(Option<JoinHandle<Vec<u8>>>);

impl FirstWords {
    /// Use this only for a Codex that exited before any turn, because later output may quote a prompt.
    pub async fn read(self) -> Option<String> {
        let written = tokio::time::timeout(Duration::from_secs(1), self.0?).await.ok()?.ok()?;
        let text = String::from_utf8_lossy(&written);
        let cause = text.split("Stack backtrace").next()?.trim();
        Some(ends(cause, 0, 600).1.into()).filter(|cause: &String| !cause.is_empty())
    }
}

/// Codex and whatever it has started in its process group, all killed on drop.
pub struct Process(Child);

impl Target {
    pub(super) async fn open(&self, logs_stderr: bool) -> anyhow::Result<Transport> {
        match self {
            Self::Spawn { program, code_mode_url, withholds_git, hides_instructions } => {
                let mut command = command(program, code_mode_url.as_deref());
                if *withholds_git {
                    git_guard::install(&mut command)?;
                }
                if *hides_instructions {
                    home::hide_instructions(&mut command)?;
                }
                spawn(command, logs_stderr).with_context(|| format!("starting {}", program.display()))
            }
            Self::Attach { url, token_file } => {
                attach(url, token_file.as_ref()).await.with_context(|| format!("connecting to {url}"))
            }
        }
    }
}

fn command(program: &PathBuf, code_mode_url: Option<&str>) -> Command {
    let mut command = Command::new(program);
    command
        .arg("app-server")
        // By default a thread keeps its memory and the lock on its file for a minute after it has been given up.
        .args(["-c", "thread_unload_delay_secs=0"])
        .args(code_mode_url.into_iter().flat_map(|url| ["--code-mode-host", url]))
        .process_group(0)
        .kill_on_drop(true);
    // Exempt loopback from any HTTP proxy, which would otherwise capture Codex's connection to this host's listener.
    let exempt = ["NO_PROXY", "no_proxy"].into_iter().filter_map(|name| env::var(name).ok());
    let exempt = exempt.chain(["127.0.0.1".into()]).collect::<Vec<_>>().join(",");
    command.env("NO_PROXY", &exempt).env("no_proxy", &exempt);
    for (name, _) in env::vars_os().filter(|(name, _)| name.to_string_lossy().starts_with("CELLHOST_")) {
        command.env_remove(name);
    }
    command
}

fn spawn(mut command: Command, logs_stderr: bool) -> anyhow::Result<Transport> {
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = cellhost_sandbox::spawn_dependent(command)?;
    let ((stdin, stdout), stderr) =
        child.stdin.take().zip(child.stdout.take()).zip(child.stderr.take()).context("no pipes")?;
    let lines = FramedRead::new(stdout, AnyDelimiterCodec::new_with_max_length(vec![b'\n'], Vec::new(), MESSAGE_BYTES));
    Ok(Transport {
        first_words: FirstWords(Some(tokio::spawn(drain(stderr, logs_stderr)))),
        incoming: Box::pin(lines.map_ok(|line| String::from_utf8_lossy(&line).into_owned()).err_into()),
        outgoing: Box::pin(SinkExt::<String>::sink_err_into(FramedWrite::new(stdin, LinesCodec::new()))),
        process: Some(Process(child)),
    })
}

/// Keeps reading standard error, because Codex would block on a full pipe. Returns the start of what Codex wrote.
async fn drain(stderr: ChildStderr, logs: bool) -> Vec<u8> {
    let (mut chunks, mut start) = (FramedRead::new(stderr, BytesCodec::new()), Vec::new());
    while let Some(Ok(chunk)) = chunks.next().await {
        start.extend(chunk.iter().take(FIRST_WORDS_BYTES - start.len()));
        if logs {
            debug!(text = ?String::from_utf8_lossy(&chunk), "Codex wrote to its standard error");
        }
    }
    start
}

async fn attach(url: &str, token_file: Option<&PathBuf>) -> anyhow::Result<Transport> {
    let socket_path = url.strip_prefix("unix://");
    let mut request = if socket_path.is_some() { "ws://localhost/" } else { url }.into_client_request()?;
    if let Some(file) = token_file {
        let header = format!("Bearer {}", text_file::read_token(file)?).parse()?;
        request.headers_mut().insert("authorization", header);
    }
    match socket_path {
        Some(path) => upgrade(request, UnixStream::connect(path).await?).await,
        None => {
            let socket = TcpStream::connect(request.uri().authority().context("the URL has no host")?.as_str()).await?;
            socket.set_nodelay(true)?;
            upgrade(request, socket).await
        }
    }
}

async fn upgrade(
    request: tungstenite::handshake::client::Request,
    socket: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
) -> anyhow::Result<Transport> {
    let limits = WebSocketConfig::default().max_message_size(Some(MESSAGE_BYTES)).max_frame_size(Some(MESSAGE_BYTES));
    let (outgoing, incoming) =
        tokio_tungstenite::client_async_with_config(request, socket, Some(limits)).await?.0.split();
    let text =
        |message| ready(Ok(if let tungstenite::Message::Text(text) = message { Some(text.to_string()) } else { None }));
    Ok(Transport {
        incoming: Box::pin(incoming.try_filter_map(text).err_into()),
        outgoing: Box::pin(outgoing.with(|line: String| ready(anyhow::Ok(line.into())))),
        process: None,
        first_words: FirstWords::default(),
    })
}

impl Process {
    /// The next Codex cannot write to a thread until this one is gone.
    pub async fn end(mut self) {
        self.kill_group();
        _ = self.0.wait().await;
    }

    fn kill_group(&self) {
        // The child has an id only until it is reaped, and until then its process group id cannot have been reused.
        if let Some(group) = self.0.id().and_then(|id| Pid::from_raw(id as i32)) {
            _ = kill_process_group(group, Signal::KILL);
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill_group();
    }
}
