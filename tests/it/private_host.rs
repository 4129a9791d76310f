//! `cellhost private-host`, which the packages start.

use std::{fs, os::unix::fs::PermissionsExt, process::Stdio};

use serde_json::json;
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    process::Command,
};

use crate::{
    mcp::open,
    support::{Files, Server, assert_has, cellhost, finish, mcp::FakeMcp, said, soon},
};

fn private_host(files: &Files) -> Command {
    let mut command = cellhost();
    command.args(["private-host", &std::process::id().to_string()]).env("TMPDIR", files.path(""));
    command
}

fn folders_in(files: &Files) -> Vec<fs::Metadata> {
    fs::read_dir(files.path("")).unwrap().map(|entry| entry.unwrap().metadata().unwrap()).collect()
}

#[tokio::test]
async fn it_takes_servers_and_rules_from_its_input_and_leaves_no_file() {
    let (fake, files) = (FakeMcp::start().await, Files::new());
    let rule = json!({ "tools": "fake/*", "when": "input.n > 1", "then": "deny" });
    let setup = json!({ "mcpServers": { "fake": fake.stdio() }, "rules": [rule] });
    let mut process = private_host(&files).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    // The input stays open, as it does if the parent has forked.
    let mut input = process.stdin.take().unwrap();
    input.write_all(format!("{setup}\n").as_bytes()).await.unwrap();
    let url = soon(BufReader::new(process.stdout.take().unwrap()).lines().next_line()).await.unwrap().unwrap();
    let pid = rustix::process::Pid::from_raw(process.id().unwrap() as i32).unwrap();
    let server = Server { url, process, pid };

    let modes = Vec::from_iter(folders_in(&files).iter().map(|folder| folder.permissions().mode() & 0o777));
    assert_eq!(modes, [0o700], "only the socket's folder is left, since the servers' definitions may hold secrets");
    let session = open(&server.client().await).await;
    let source = "(await Promise.allSettled([1, 2].map(n => tools.fake__echo({ n })))).map(each => each.status).join()";
    assert_eq!(said(&session, source).await, "fulfilled,rejected");
    drop(session);
    server.stop().await;
    assert!(folders_in(&files).is_empty());
}

#[tokio::test]
async fn a_start_that_fails_says_why_and_leaves_no_file() {
    let files = Files::new();
    for (flag, input, cause) in [("--log=warn", "{", "malformed"), ("--no-such-flag", "{}", "--no-such-flag")] {
        let (status, _, errors) = finish(private_host(&files).arg(flag), input).await;
        assert_ne!(status, 0);
        assert_has(errors, cause);
        assert!(folders_in(&files).is_empty());
    }
}
