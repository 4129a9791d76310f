//! `cellhost ask`.

use std::{
    io::{self, Write},
    path::PathBuf,
    process::ExitCode,
};

use anyhow::bail;
use cellhost::client::{Prompt, TurnEvent, TurnStatus};
use cellhost_frames::{Limit, MIB};

use super::{
    remote::Remote,
    run::{INTERRUPTED, read_text},
};

#[derive(clap::Args)]
pub struct Args {
    /// What to ask, or - for standard input
    prompt: String,
    /// A key of your choice that names the conversation to continue or begin. Without it, nothing is remembered
    #[arg(long, value_name = "KEY")]
    conversation: Option<String>,
    /// The model. The default is the conversation's, or Codex's
    #[arg(long)]
    model: Option<String>,
    /// The agent's working folder on the server
    #[arg(long, value_name = "FOLDER")]
    cwd: Option<PathBuf>,
    /// Let the agent search the web
    #[arg(long)]
    web_search: bool,
    #[command(flatten)]
    remote: Remote,
}

pub async fn main(args: Args) -> anyhow::Result<ExitCode> {
    let text =
        if args.prompt == "-" { read_text(tokio::io::stdin(), Limit::Prompt, 4 * MIB).await? } else { args.prompt };
    let mut prompt =
        Prompt::new(text).conversation(args.conversation.unwrap_or_default()).model(args.model.unwrap_or_default());
    prompt = prompt.cwd(args.cwd.unwrap_or_default().to_string_lossy());
    if args.web_search {
        prompt = prompt.web_search(true);
    }
    let mut turn = args.remote.connect().await?.run_turn(prompt).await?;
    let (mut stdout, mut printing) = (io::stdout(), None);
    loop {
        let event = tokio::select! {
            event = turn.next() => event?,
            _ = tokio::signal::ctrl_c() => return Ok(ExitCode::from(INTERRUPTED)),
        };
        match event {
            TurnEvent::TextDelta { item_id, text, .. } => {
                let is_new_message = printing.replace(item_id.clone()).is_some_and(|previous| previous != item_id);
                write!(stdout, "{}{text}", if is_new_message { "\n\n" } else { "" })?;
                stdout.flush()?;
            }
            TurnEvent::Retrying(error) => eprintln!("retrying: {error}"),
            TurnEvent::Rerouted { to_model, .. } => eprintln!("the provider switched to {to_model}"),
            TurnEvent::Ended(result) => {
                if printing.is_some() || !result.text.is_empty() {
                    writeln!(stdout, "{}", if printing.is_some() { "" } else { &result.text })?;
                }
                return match result.status {
                    TurnStatus::Completed => Ok(ExitCode::SUCCESS),
                    TurnStatus::Failed(error) => Err(error.into()),
                    _ => bail!("the turn was interrupted"),
                };
            }
            _ => {}
        }
    }
}
