//! The processes and peers that tests talk to.

pub mod codex;
pub mod fake;
pub mod model;
mod server;
mod stream;
pub mod turns;

use std::{process::Stdio, time::Duration};

use tokio::{io::AsyncWriteExt, process::Command};

pub use self::{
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
    tokio::time::timeout(Duration::from_secs(60), work).await.expect("timed out")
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

pub fn cellhost() -> Command {
    let mut command = Command::new(BINARY);
    command.env("TZ", "UTC").env("LC_ALL", "C.UTF-8").kill_on_drop(true);
    command
}

/// The exit status, standard output and standard error of a command that is given `input`.
pub async fn finish(command: &mut Command, input: impl AsRef<[u8]>) -> (i32, String, String) {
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
    assert!(text.contains(part), "{part:?} is not in {text:.2000?}");
}
