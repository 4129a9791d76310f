//! `--tool NAME=COMMAND`: a tool that a shell command carries out.

use std::{process::Stdio, str::FromStr, sync::Arc};

use anyhow::{Context, bail, ensure};
use cellhost::client::{Tool, ToolCall};
use cellhost_frames::Limit;
use rustix::process::{Pid, Signal, kill_process_group};
use tokio::{io::AsyncWriteExt, process::Command, sync::Semaphore};
use tokio_util::task::TaskTracker;

use super::run::read_text;
use crate::plumbing::json;

/// A script may fan out to a thousand calls, and each command takes a process and two pipes.
const CONCURRENT_COMMANDS: usize = 64;

#[derive(Clone)]
pub struct CommandTool {
    name: String,
    command: String,
}

impl FromStr for CommandTool {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parts = text.split_once('=').filter(|(name, command)| !name.is_empty() && !command.is_empty());
        parts.map(|(name, command)| Self { name: name.into(), command: command.into() }).ok_or("expected NAME=COMMAND")
    }
}

impl CommandTool {
    /// `running` tracks each call until its command has exited.
    pub fn into_tool(self, output_bytes: usize, running: TaskTracker) -> Tool {
        let shared = Arc::new((self.clone(), Semaphore::new(CONCURRENT_COMMANDS)));
        Tool::with_json_text(self.name, move |call| {
            let shared = shared.clone();
            running.track_future(async move {
                let (tool, turns) = &*shared;
                let _turn = turns.acquire().await?;
                Ok(tool.call(call, output_bytes).await.map_err(|error| format!("{}: {error:#}", tool.name))?)
            })
        })
    }

    async fn call(&self, call: ToolCall, output_bytes: usize) -> anyhow::Result<String> {
        ensure!(!call.cancellation.is_cancelled(), "cancelled");
        let mut shell = Command::new("sh");
        shell.args(["-c", &self.command]).stdin(Stdio::piped()).stdout(Stdio::piped()).process_group(0);
        let mut child = shell.spawn().context("starting sh")?;
        let (mut stdin, stdout) = child.stdin.take().zip(child.stdout.take()).context("opening its pipes")?;
        let input = format!("{}\n", call.input_json.as_deref().unwrap_or("null"));
        // A command need not read its input.
        tokio::spawn(async move { stdin.write_all(input.as_bytes()).await.is_ok() });

        let finished = call.cancellation.run_until_cancelled(async {
            let output =
                read_text(stdout, Limit::MessageSize, output_bytes).await.context("reading the command's output")?;
            anyhow::Ok((output, child.wait().await?))
        });
        let (output, status) = match finished.await {
            Some(Ok(finished)) => finished,
            unfinished => {
                // The shell has not been reaped yet, so its process group id cannot have been reused.
                child.id().and_then(|id| Pid::from_raw(id as i32)).map(|group| kill_process_group(group, Signal::KILL));
                child.wait().await?;
                unfinished.transpose()?;
                bail!("cancelled");
            }
        };
        ensure!(status.success(), "the command failed with {status}");
        if output.trim().is_empty() {
            return Ok("null".into());
        }
        json::check(&output).context("the command's output is not JSON")?;
        Ok(output)
    }
}
